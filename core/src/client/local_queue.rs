//! Keeps most of a crowd of waiters inside the client, where waiting and giving up cost nothing.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

use crate::{Mode, Name};

/// How many of a client's claims may wait in the store for one name.
const MAX_WAITING_IN_STORE: usize = 32;

/// The names that a client's callers are trying to take.
#[derive(Default)]
pub(super) struct LocalQueues(Mutex<HashMap<Name, Arc<LocalQueue>>>);

/// The callers that are trying to take one name. Tokio's semaphores serve them in arrival order.
pub(super) struct LocalQueue {
    places_in_store: Semaphore,
    /// Held from leaving this queue until the store has answered, so that nobody is overtaken.
    joining: Semaphore,
    contact: Mutex<Contact>,
    /// Held by the one caller that asks, for them all, whether the store still answers.
    pub(super) probing: tokio::sync::Mutex<()>,
}

/// What was last heard from the store about one name.
#[derive(Clone, Copy, Default)]
pub(super) struct Contact {
    pub(super) answered_at: Option<Instant>,
    /// Whether that answer was "busy" or "wait".
    pub(super) was_busy: bool,
    /// When the first request since that answer began.
    pub(super) unanswered_since: Option<Instant>,
}

/// The right to wait in the store.
pub(super) struct WaitPermit<'a> {
    _place: SemaphorePermit<'a>,
    joining: Option<SemaphorePermit<'a>>,
}

impl LocalQueues {
    pub(super) fn get<'a>(&'a self, name: &'a Name) -> LocalQueueRef<'a> {
        let new = || LocalQueue {
            places_in_store: Semaphore::new(MAX_WAITING_IN_STORE),
            joining: Semaphore::new(MAX_WAITING_IN_STORE),
            contact: Mutex::default(),
            probing: tokio::sync::Mutex::default(),
        };
        let mut queues = self.0.lock();
        let queue = queues
            .entry(name.clone())
            .or_insert_with(|| Arc::new(new()));
        LocalQueueRef {
            queues: self,
            name,
            queue: Some(queue.clone()),
            arrived: Instant::now(),
        }
    }
}

impl LocalQueue {
    /// A permit, if nobody is ahead and the store has a place.
    pub(super) fn try_wait_permit(&self) -> Option<WaitPermit<'_>> {
        if self.joining.available_permits() < MAX_WAITING_IN_STORE {
            return None;
        }
        Some(WaitPermit {
            _place: self.places_in_store.try_acquire().ok()?,
            joining: None,
        })
    }

    pub(super) async fn wait_permit(&self, mode: Mode) -> WaitPermit<'_> {
        // As many join at once as could hold together, so an exclusive claim joins alone.
        let permits = MAX_WAITING_IN_STORE.div_ceil(mode.capacity()) as u32;
        let joining = self.joining.acquire_many(permits).await.ok();
        let place = self
            .places_in_store
            .acquire()
            .await
            .expect("it is never closed");
        WaitPermit {
            _place: place,
            joining,
        }
    }

    /// Whether a newcomer would have to wait here, behind others.
    pub(super) fn has_waiters(&self) -> bool {
        self.joining.available_permits() == 0
    }

    pub(super) fn contact(&self) -> Contact {
        *self.contact.lock()
    }

    pub(super) fn note_request(&self) {
        self.contact
            .lock()
            .unanswered_since
            .get_or_insert_with(Instant::now);
    }

    pub(super) fn note_answer(&self, was_busy: bool) {
        *self.contact.lock() = Contact {
            answered_at: Some(Instant::now()),
            was_busy,
            unanswered_since: None,
        };
    }
}

impl WaitPermit<'_> {
    /// Lets the next in the local queue follow.
    pub(super) fn note_joined(&mut self) {
        self.joining = None;
    }
}

/// One caller's use of a [`LocalQueue`]. The last to go removes it.
pub(super) struct LocalQueueRef<'a> {
    queues: &'a LocalQueues,
    name: &'a Name,
    queue: Option<Arc<LocalQueue>>,
    arrived: Instant,
}

impl LocalQueueRef<'_> {
    /// Since when this caller has seen requests go unanswered, or now if all were answered.
    pub(super) fn outage_began(&self) -> Instant {
        let unanswered_since = self.contact().unanswered_since;
        unanswered_since.map_or_else(Instant::now, |since| since.max(self.arrived))
    }
}

impl Deref for LocalQueueRef<'_> {
    type Target = LocalQueue;

    fn deref(&self) -> &LocalQueue {
        self.queue.as_ref().expect("it is taken only on drop")
    }
}

impl Drop for LocalQueueRef<'_> {
    fn drop(&mut self) {
        // Counted and dropped under the map's lock, so that exactly one caller is the last.
        let mut queues = self.queues.0.lock();
        if self
            .queue
            .take()
            .is_some_and(|queue| Arc::strong_count(&queue) == 2)
        {
            queues.remove(self.name);
            let needed = 4 * queues.len() + 64;
            queues.shrink_to(needed);
        }
    }
}

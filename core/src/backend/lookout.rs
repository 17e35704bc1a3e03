//! One poll for all of a client's waiters, for stores that announce nothing.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::{Acquired, Claim, ClaimId, Doorbells, Queue, Wake};
use crate::{Name, Result};

/// Large polls are spaced out by this much for each claim that they read, up to [`LONGEST_PAUSE`].
const PAUSE_PER_CLAIM: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

/// Reads queues for a [`Lookout`].
#[async_trait]
pub trait Scout: Send + Sync + 'static {
    /// The pause between polls while a waiter is next in a queue that has just moved.
    const BUSY_PAUSE: Duration;
    /// The pause between polls while nothing moves.
    const IDLE_PAUSE: Duration;

    /// Reads the queues of these locks, in any order and in bounded time.
    ///
    /// A queue may be cut short after its first waiter, and an empty one may be left out.
    async fn look(&self, names: Vec<Name>) -> Result<Vec<Queue>>;
}

/// Polls while any claim waits, and wakes those whose turn has come.
///
/// The poll runs in a task of its own, on the runtime of a waiter, and ends with the lookout.
pub struct Lookout<S> {
    shared: Arc<Shared<S>>,
    task: Mutex<JoinSet<()>>,
}

struct Shared<S> {
    scout: S,
    doorbells: Doorbells,
    polling: Mutex<bool>,
    newcomer: Notify,
}

impl<S: Scout> Lookout<S> {
    /// A lookout that reads through `scout` and rings `doorbells`.
    pub fn new(scout: S, doorbells: Doorbells) -> Self {
        let shared = Arc::new(Shared {
            scout,
            doorbells,
            polling: Mutex::new(false),
            newcomer: Notify::new(),
        });
        Self {
            shared,
            task: Mutex::default(),
        }
    }

    /// Passes on the answer to an `acquire`. If the claim has to wait, it is woken at its turn.
    pub fn watch(&self, claim: &Claim, answer: Acquired) -> Acquired {
        let Acquired::Queued(mut place) = answer else {
            return answer;
        };
        // The poll sees expiry too, so waiters need not each come back for it.
        place.recheck_in = None;
        let doorbell = self.shared.doorbells.install(claim);
        if std::mem::replace(&mut *self.shared.polling.lock(), true) {
            self.shared.newcomer.notify_one();
        } else {
            let mut task = self.task.lock();
            while task.try_join_next().is_some() {}
            task.spawn(Poll(Some(self.shared.clone())).run());
        }
        Acquired::Queued(place.woken_by(doorbell))
    }
}

impl<S> fmt::Debug for Lookout<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lookout").finish_non_exhaustive()
    }
}

impl Doorbells {
    /// Wakes the claims that hold in a queue that was just read.
    pub fn ring_holders(&self, queue: &Queue) {
        for holder in queue.split().0 {
            // A renewal may be on its way to a record that looks expired. Only a write settles it.
            let wake = if queue.met_expired() {
                Wake::Recheck
            } else {
                Wake::Granted(holder.token)
            };
            self.ring(holder.id, wake);
        }
    }
}

/// Holds the shared state for as long as it is the task that polls.
struct Poll<S>(Option<Arc<Shared<S>>>);

impl<S: Scout> Poll<S> {
    async fn run(mut self) {
        let Some(shared) = self.0.clone() else { return };
        let mut pace = Pace::new(S::BUSY_PAUSE, S::IDLE_PAUSE);
        loop {
            let now = Instant::now();
            sleep_until(now + pace.least_pause()).await;
            tokio::select! {
                () = sleep_until(now + pace.pause()) => {}
                () = shared.newcomer.notified() => {}
            }
            let Some(waiters) = self.waiters_or_end(&shared) else {
                return;
            };
            let names: BTreeSet<_> = waiters.iter().map(|claim| claim.name().clone()).collect();
            let queues = (shared.scout.look(names.into_iter().collect()).await)
                .inspect_err(|error| tracing::debug!(%error, "a poll for waiters failed"))
                .unwrap_or_default();
            (queues.iter()).for_each(|queue| shared.doorbells.ring_holders(queue));
            pace.observe(&queues, &waiters.iter().map(Claim::id).collect());
        }
    }

    /// Ends under the same lock that finds no waiter, so that a newcomer starts another poll.
    fn waiters_or_end(&mut self, shared: &Shared<S>) -> Option<Vec<Claim>> {
        let mut polling = shared.polling.lock();
        let waiters = shared.doorbells.claims();
        if waiters.is_empty() {
            *polling = false;
            self.0 = None;
            return None;
        }
        Some(waiters)
    }
}

impl<S> Drop for Poll<S> {
    fn drop(&mut self) {
        // Its runtime is gone. Waiters on other runtimes come back, and start another poll.
        if let Some(shared) = self.0.take() {
            *shared.polling.lock() = false;
            shared.doorbells.ring_all();
        }
    }
}

/// Polls sooner the nearer a waiter is to the front, and later the longer it has stood still.
struct Pace {
    busy: Duration,
    idle: Duration,
    /// Our foremost waiter, and how many wait ahead of it.
    foremost: Option<(u32, ClaimId)>,
    moved_at: Instant,
    claims_read: u32,
}

impl Pace {
    fn new(busy: Duration, idle: Duration) -> Self {
        Self {
            busy,
            idle,
            foremost: None,
            moved_at: Instant::now(),
            claims_read: 0,
        }
    }

    fn observe(&mut self, queues: &[Queue], ours: &HashSet<ClaimId>) {
        let first_of_ours = |queue: &Queue| {
            let waiting = queue.split().1.iter().map(|claim| claim.id);
            (0..).zip(waiting).find(|(_, id)| ours.contains(id))
        };
        let foremost = queues.iter().filter_map(first_of_ours).min();
        if std::mem::replace(&mut self.foremost, foremost) != foremost {
            self.moved_at = Instant::now();
        }
        let lengths = (queues.iter().map(Queue::split)).map(|(hold, wait)| hold.len() + wait.len());
        self.claims_read = lengths.sum::<usize>().try_into().unwrap_or(u32::MAX);
    }

    fn least_pause(&self) -> Duration {
        (PAUSE_PER_CLAIM * self.claims_read).clamp(self.busy, LONGEST_PAUSE.max(self.busy))
    }

    fn pause(&self) -> Duration {
        let ahead = self.foremost.map_or(0, |(ahead, _)| ahead);
        (self.busy * (ahead + 1) + self.moved_at.elapsed() / 8).min(self.idle)
    }
}

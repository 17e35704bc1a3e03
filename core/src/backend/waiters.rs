//! Routes a store's announcements to the claims that wait for them.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Claim, ClaimId, Queue, Wake};

/// The claims that wait on one client, so that they can be woken. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Waiters(Arc<Mutex<BTreeMap<ClaimId, Waiter>>>);

#[derive(Debug)]
struct Waiter {
    claim: Claim,
    wake: oneshot::Sender<Wake>,
}

impl Waiters {
    /// Adds a claim, in place of any earlier registration of it.
    ///
    /// Do this before sending `acquire`, so that no announcement is missed, and pass the result to
    /// [`Place::woken_by`](super::Place::woken_by).
    pub fn register(&self, claim: &Claim) -> Wakeup {
        let (wake, woken) = oneshot::channel();
        let (id, claim) = (claim.id(), claim.clone());
        self.0.lock().insert(id, Waiter { claim, wake });
        Wakeup {
            waiters: self.clone(),
            id,
            woken,
        }
    }

    /// Wakes a claim, if it waits here.
    pub fn wake(&self, id: ClaimId, wake: Wake) {
        let waiter = self.0.lock().remove(&id);
        if let Some(waiter) = waiter {
            _ = waiter.wake.send(wake);
        }
    }

    /// Wakes the claims that hold in a queue that was just read.
    pub fn wake_holders(&self, queue: &Queue) {
        for holder in queue.split().0 {
            // A renewal may be on its way to a record that looks expired. Only a write settles it.
            let wake = if queue.met_expired() {
                Wake::Recheck
            } else {
                Wake::Granted(holder.token)
            };
            self.wake(holder.id, wake);
        }
    }

    /// Sends every claim back to the store, for when announcements may have been missed.
    pub fn wake_all(&self) {
        let waiters = std::mem::take(&mut *self.0.lock());
        drop(waiters);
    }

    /// The claims that have not been woken, oldest first.
    pub fn claims(&self) -> Vec<Claim> {
        self.0
            .lock()
            .values()
            .map(|waiter| waiter.claim.clone())
            .collect()
    }

    /// Whether no claim waits here.
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

/// Ends when its claim is woken. Dropping it takes the claim out of its [`Waiters`].
#[derive(Debug)]
#[must_use = "the claim cannot be woken once this is dropped"]
pub struct Wakeup {
    waiters: Waiters,
    id: ClaimId,
    woken: oneshot::Receiver<Wake>,
}

impl Future for Wakeup {
    type Output = Wake;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Wake> {
        Pin::new(&mut self.woken)
            .poll(cx)
            .map(|wake| wake.unwrap_or(Wake::Recheck))
    }
}

impl Drop for Wakeup {
    fn drop(&mut self) {
        self.woken.close();
        let mut waiters = self.waiters.0.lock();
        // One that is still open belongs to a newer registration of the same claim.
        if (waiters.get(&self.id)).is_some_and(|waiter| waiter.wake.is_closed()) {
            waiters.remove(&self.id);
        }
    }
}

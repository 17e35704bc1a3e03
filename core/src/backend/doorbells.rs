//! Routes a store's announcements to the claims that wait for them.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Claim, ClaimId, Wake};

/// The doorbells of the claims that wait on one client. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Doorbells(Arc<Mutex<BTreeMap<ClaimId, Button>>>);

#[derive(Debug)]
struct Button {
    claim: Claim,
    ring: oneshot::Sender<Wake>,
}

impl Doorbells {
    /// Gives a claim a doorbell, in place of any it had.
    ///
    /// Do this before sending `acquire`, so that no announcement is missed, and pass the doorbell to
    /// [`Place::woken_by`](super::Place::woken_by).
    pub fn install(&self, claim: &Claim) -> Doorbell {
        let (ring, rung) = oneshot::channel();
        self.0.lock().insert(
            claim.id(),
            Button {
                claim: claim.clone(),
                ring,
            },
        );
        Doorbell {
            doorbells: self.clone(),
            id: claim.id(),
            rung,
        }
    }

    /// Wakes a claim, if it waits here.
    pub fn ring(&self, id: ClaimId, wake: Wake) {
        let button = self.0.lock().remove(&id);
        if let Some(button) = button {
            _ = button.ring.send(wake);
        }
    }

    /// Sends every claim back to the store, for when announcements may have been missed.
    pub fn ring_all(&self) {
        let buttons = std::mem::take(&mut *self.0.lock());
        drop(buttons);
    }

    /// The claims whose doorbells have not rung, oldest first.
    pub fn claims(&self) -> Vec<Claim> {
        self.0
            .lock()
            .values()
            .map(|button| button.claim.clone())
            .collect()
    }

    /// Whether no claim waits here.
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

/// Ends when its claim is woken. Dropping it takes it down.
#[derive(Debug)]
#[must_use = "a doorbell is taken down when dropped"]
pub struct Doorbell {
    doorbells: Doorbells,
    id: ClaimId,
    rung: oneshot::Receiver<Wake>,
}

impl Future for Doorbell {
    type Output = Wake;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Wake> {
        Pin::new(&mut self.rung)
            .poll(cx)
            .map(|wake| wake.unwrap_or(Wake::Recheck))
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        self.rung.close();
        let mut buttons = self.doorbells.0.lock();
        // A button that is still open belongs to a newer doorbell of the same claim.
        if buttons
            .get(&self.id)
            .is_some_and(|button| button.ring.is_closed())
        {
            buttons.remove(&self.id);
        }
    }
}

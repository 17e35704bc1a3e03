//! Keeps a lock until it is released or dropped.

use std::fmt;
use std::ops::Deref;

use futures_util::future::join_all;

use super::Hold;
use super::share::Share;
use crate::Result;

/// A held lock. It derefs to a [`Hold`], which has the token and the loss signal.
///
/// Dropping it releases the lock in the background, from any thread, and never blocks or panics.
#[must_use = "the lock is released when its guard is dropped"]
pub struct Guard {
    // Dropped before the hold, which may be all that keeps the watchdog running.
    shares: Vec<Share>,
    hold: Hold,
}

impl Guard {
    pub(super) fn new(shares: Vec<Share>, hold: Hold) -> Self {
        Self { shares, hold }
    }

    /// A view of this lock that can be moved to another task.
    pub fn hold(&self) -> Hold {
        self.hold.clone()
    }

    /// Releases the lock, and waits until the store has done so.
    ///
    /// The error is [`Lost`](crate::ErrorKind::Lost) if the lock was lost before this call, so that
    /// the work may have overlapped another holder's. If the store cannot be reached, or this is
    /// cancelled, the release goes on in the background.
    pub async fn release(mut self) -> Result<()> {
        self.hold.mark_released();
        let within = self.hold.timeout();
        join_all(self.shares.drain(..).map(|share| share.release(within)))
            .await
            .into_iter()
            .collect()
    }
}

impl Deref for Guard {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.hold
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.hold.mark_released();
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.hold).finish()
    }
}

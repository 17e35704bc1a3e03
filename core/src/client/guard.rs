//! Keeps a lock until it is released or dropped.

use std::fmt;
use std::ops::Deref;

use futures_util::future::join_all;

use super::hold::Hold;
use super::shared::ClaimRef;
use crate::{ErrorKind, Result};

/// A held lock. It derefs to a [`Hold`], which has the token and the loss signal.
///
/// Dropping it releases the lock in the background, from any thread, and never blocks or panics.
#[must_use = "the lock is released when its guard is dropped"]
pub struct Guard {
    claims: Vec<ClaimRef>,
    hold: Hold,
}

impl Guard {
    pub(super) fn new(claims: Vec<ClaimRef>, hold: Hold) -> Self {
        Self { claims, hold }
    }

    /// A view of this lock that can be moved to another task.
    pub fn hold(&self) -> Hold {
        self.hold.clone()
    }

    /// Gives a [`Hold`], which does not keep the lock. A guard itself cannot be cloned.
    ///
    /// ```compile_fail
    /// #![deny(deprecated)]
    /// fn share(guard: distlock_core::Guard) {
    ///     let _not_a_guard = guard.clone();
    /// }
    /// ```
    #[deprecated(note = "this gives a `Hold`, which does not keep the lock: \
        call `hold()` if that is meant, or share the guard in an `Arc`")]
    #[allow(
        clippy::should_implement_trait,
        reason = "it shadows `Hold::clone` in order to warn"
    )]
    pub fn clone(&self) -> Hold {
        self.hold()
    }

    /// Releases the lock, and waits until the store has done so.
    ///
    /// The error is [`Lost`](ErrorKind::Lost) if the lock was lost before this call, so that the
    /// work may have overlapped another holder's. If the store cannot be reached, or this is
    /// cancelled, the release goes on in the background.
    ///
    /// One loss cannot be told. If a connection breaks with the release on it, and the next try
    /// finds the lock gone, either the first try or a forced release removed it. That counts as a
    /// success, unless a minimum hold should have kept the lock in the store.
    pub async fn release(mut self) -> Result<()> {
        self.hold.mark_released();
        let within = self.hold.timeout();
        let releases = join_all(self.claims.drain(..).map(|claim| claim.release(within))).await;
        // Of several names, the loss of one matters more than a failure to release another.
        let errors = releases.into_iter().filter_map(Result::err);
        errors
            .min_by_key(|error| error.kind() != ErrorKind::Lost)
            .map_or(Ok(()), Err)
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

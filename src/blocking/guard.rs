//! Holding a lock on a plain thread.

use std::ops::Deref;
use std::time::Duration;

use super::{Driver, Owner};
use crate::{Error, Result, Ticket, Token};

/// A held lock, which is released in the background when dropped: see [`crate::Guard`].
#[derive(Debug)]
#[must_use = "the lock is released when its guard is dropped"]
pub struct Guard {
    guard: crate::Guard,
    hold: Hold,
}

impl Guard {
    pub(super) fn new(guard: crate::Guard, driver: Driver) -> Self {
        Self {
            hold: Hold {
                hold: guard.hold(),
                driver,
            },
            guard,
        }
    }

    /// A view of this lock that can be moved to another thread.
    pub fn hold(&self) -> Hold {
        self.hold.clone()
    }

    /// Gives a [`Hold`], which does not keep the lock. A guard itself cannot be cloned.
    #[deprecated(note = "this gives a `Hold`, which does not keep the lock: \
        call `hold()` if that is meant, or share the guard in an `Arc`")]
    #[allow(
        clippy::should_implement_trait,
        reason = "it shadows `Hold::clone` in order to warn"
    )]
    pub fn clone(&self) -> Hold {
        self.hold()
    }

    /// Releases the lock, and waits until the store has done so. Fails if the lock was lost before.
    pub fn release(self) -> Result<()> {
        self.hold.driver.block_on(self.guard.release())
    }

    /// Like [`release`](Self::release), but ignores the minimum hold.
    pub fn release_now(self) -> Result<()> {
        self.hold.driver.block_on(self.guard.release_now())
    }

    /// Gives a lock with a fixed lease over to a ticket, which outlives this process: see
    /// [`crate::Guard::into_ticket`].
    pub fn into_ticket(self) -> Result<Ticket> {
        self.hold.driver.block_on(self.guard.into_ticket())
    }
}

impl Deref for Guard {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.hold
    }
}

/// A view of a held lock: see [`crate::Hold`].
#[derive(Clone, Debug)]
pub struct Hold {
    hold: crate::Hold,
    driver: Driver,
}

impl Hold {
    /// The lock's name; of several, the first listed.
    pub fn name(&self) -> &str {
        self.hold.name()
    }

    /// The fencing token; of several locks, that of the first listed.
    pub fn token(&self) -> Token {
        self.hold.token()
    }

    /// Each name with its token, in the order listed.
    pub fn tokens(&self) -> impl Iterator<Item = (&str, Token)> {
        self.hold.tokens()
    }

    /// The label under which others see this holder.
    pub fn label(&self) -> &str {
        self.hold.label()
    }

    /// How many guards its owner has on the lock.
    pub fn hold_count(&self) -> u32 {
        self.hold.hold_count()
    }

    /// Whether the lock is held now. Once false, always false.
    pub fn is_held(&self) -> bool {
        self.hold.is_held()
    }

    /// Like [`is_held`](Self::is_held), with an error that says why not.
    pub fn check(&self) -> Result<()> {
        self.hold.check()
    }

    /// How long the lock is sure to stay held even if no renewal gets through.
    pub fn valid_for(&self) -> Duration {
        self.hold.valid_for()
    }

    /// Why the watchdog's latest renewal failed, if it did. The lock may still be held.
    pub fn renewal_error(&self) -> Option<Error> {
        self.hold.renewal_error()
    }

    /// Blocks until the lock is lost or released, and says why.
    pub fn lost(&self) -> Error {
        self.driver.block_on(self.hold.lost())
    }

    /// Blocks until at most `warning` is left.
    pub fn expiring(&self, warning: Duration) {
        self.driver.block_on(self.hold.expiring(warning));
    }

    /// Restarts the lease now.
    pub fn renew(&self) -> Result<()> {
        self.driver.block_on(self.hold.renew())
    }

    /// The owner of this hold, through which its locks can be taken again.
    pub fn owner(&self) -> Owner {
        Owner {
            owner: self.hold.owner(),
            driver: self.driver.clone(),
        }
    }
}

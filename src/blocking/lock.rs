//! Taking a lock from a plain thread.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use super::{Driver, Guard, Hold};
use crate::{CheckedRunError, ErrorKind, Result};

/// Someone who may take a lock again while holding it: see [`crate::Owner`].
#[derive(Clone, Debug)]
pub struct Owner {
    pub(super) owner: crate::Owner,
    pub(super) driver: Driver,
}

impl Owner {
    /// Names a lock to take as this owner.
    pub fn lock(&self, name: impl AsRef<str>) -> Lock {
        self.lock_all([name])
    }

    /// Names several locks to take as this owner, all or none.
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Lock {
        Lock {
            lock: self.owner.lock_all(names),
            driver: self.driver.clone(),
        }
    }
}

/// A lock that is yet to be taken: see [`crate::Lock`].
#[derive(Clone, Debug)]
#[must_use = "nothing is locked until acquire, try_acquire or run is called"]
pub struct Lock {
    pub(super) lock: crate::Lock,
    pub(super) driver: Driver,
}

impl Lock {
    /// Gives up after this long.
    pub fn wait(self, limit: Duration) -> Self {
        Self {
            lock: self.lock.wait(limit),
            ..self
        }
    }

    /// Sets the lease that the watchdog renews.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self {
            lock: self.lock.ttl(ttl),
            ..self
        }
    }

    /// Sets a fixed lease in place of the watchdog.
    pub fn lease(self, lease: Duration) -> Self {
        Self {
            lock: self.lock.lease(lease),
            ..self
        }
    }

    /// Holds together with other shared claims, as a reader.
    pub fn shared(self) -> Self {
        Self {
            lock: self.lock.shared(),
            ..self
        }
    }

    /// Takes one of this many permits.
    pub fn permits(self, permits: u32) -> Self {
        Self {
            lock: self.lock.permits(permits),
            ..self
        }
    }

    /// Keeps the lock taken this long after the grant.
    pub fn at_least(self, min_hold: Duration) -> Self {
        Self {
            lock: self.lock.at_least(min_hold),
            ..self
        }
    }

    /// Loses the lock this long after the grant.
    pub fn at_most(self, max_hold: Duration) -> Self {
        Self {
            lock: self.lock.at_most(max_hold),
            ..self
        }
    }

    /// Adds the label `group` to this lock's metrics: see [`crate::Lock::metrics_group`].
    pub fn metrics_group(self, group: &'static str) -> Self {
        Self {
            lock: self.lock.metrics_group(group),
            ..self
        }
    }

    /// Says who holds the lock.
    pub fn label(self, label: impl AsRef<str>) -> Self {
        Self {
            lock: self.lock.label(label),
            ..self
        }
    }

    /// Waits for the lock.
    pub fn acquire(self) -> Result<Guard> {
        let guard = self.driver.block_on(self.lock.acquire())?;
        Ok(Guard::new(guard, self.driver))
    }

    /// Takes the lock if that needs no waiting. An outage is an error, never `None`.
    pub fn try_acquire(self) -> Result<Option<Guard>> {
        let guard = self.driver.block_on(self.lock.try_acquire())?;
        Ok(guard.map(|guard| Guard::new(guard, self.driver)))
    }

    /// Waits for the lock, does the work, and releases the lock. `Ok` means that no loss was seen,
    /// from the grant to the release.
    ///
    /// A thread cannot be stopped from outside, so the work is never interrupted, and long work
    /// should call [`Hold::check`] as it goes. If the lock was lost meanwhile, the error has the
    /// work's value. A release that cannot reach the store is no error: it goes on in the background.
    pub fn run_checked<T>(self, work: impl FnOnce(&Hold) -> T) -> Result<T, CheckedRunError<T>> {
        let guard = self.acquire().map_err(CheckedRunError::NotAcquired)?;
        let value = work(&guard);
        checked(value, guard.release())
    }

    /// Like [`run_checked`](Self::run_checked), but only work that returns `Ok` keeps the minimum
    /// hold. If it returns `Err` or panics, the lock is freed at once.
    pub fn run_releasing_on_failure<T, E>(
        self,
        work: impl FnOnce(&Hold) -> Result<T, E>,
    ) -> Result<Result<T, E>, CheckedRunError<Result<T, E>>> {
        let guard = self.acquire().map_err(CheckedRunError::NotAcquired)?;
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&guard)));
        let released = match outcome {
            Ok(Ok(_)) => guard.release(),
            _ => guard.release_now(),
        };
        checked(
            outcome.unwrap_or_else(|panic| resume_unwind(panic)),
            released,
        )
    }

    /// Like [`run_checked`](Self::run_checked), but finished work gives `Ok` even if the lock was
    /// lost. An error means that the work never started.
    pub fn run<T>(self, work: impl FnOnce(&Hold) -> T) -> Result<T> {
        let guard = self.acquire()?;
        let value = work(&guard);
        // The client logs a loss, and finishes a failed release in the background.
        _ = guard.release();
        Ok(value)
    }
}

fn checked<T>(value: T, released: Result<()>) -> Result<T, CheckedRunError<T>> {
    match released {
        Err(error) if error.kind() == ErrorKind::Lost => {
            Err(CheckedRunError::Lost { value, error })
        }
        _ => Ok(value),
    }
}

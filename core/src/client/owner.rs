//! The identity that makes a lock reentrant.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::Lock;
use super::engine::Session;
use super::stake::Stake;
use crate::Name;

/// Someone who may take a lock again while holding it. Clones are the same owner.
///
/// Threads and tasks mean nothing to a lock: every acquisition is its own owner, unless it is made
/// through one of these. A re-entry keeps the token, raises the hold count and restarts the lease,
/// and the last release frees the lock. The lease, the label and the bounds on the hold stay those
/// of the first acquisition.
///
/// An exclusive holder may re-enter in any mode, and any other only in the mode it has.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> distlock_core::Result<()> {
/// # let locks = distlock_core::Client::new(distlock_core::MemoryStore::new())?;
/// let me = locks.owner();
/// let outer = me.lock("order/7").acquire().await?;
/// let inner = me.lock("order/7").acquire().await?;
/// assert_eq!((inner.token(), inner.hold_count()), (outer.token(), 2));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Owner {
    session: Arc<Session>,
    seats: Arc<Mutex<Seats>>,
}

/// The right to take or re-enter one name for an owner, with the claim it last had on that name.
pub(super) type Seat = OwnedMutexGuard<Weak<Stake>>;

#[derive(Default)]
struct Seats {
    by_name: HashMap<Name, Arc<tokio::sync::Mutex<Weak<Stake>>>>,
    sweep_at_size: usize,
}

impl Owner {
    pub(super) fn holding<'a>(
        session: Arc<Session>,
        stakes: impl IntoIterator<Item = &'a Arc<Stake>>,
    ) -> Self {
        let seat = |stake: &Arc<Stake>| {
            (
                stake.claim.name().clone(),
                Arc::new(Arc::downgrade(stake).into()),
            )
        };
        let seats = Seats {
            by_name: stakes.into_iter().map(seat).collect(),
            sweep_at_size: 0,
        };
        Self {
            session,
            seats: Arc::new(Mutex::new(seats)),
        }
    }

    /// Like [`Client::lock`](super::Client::lock), as this owner.
    pub fn lock(&self, name: impl AsRef<str>) -> Lock {
        self.lock_all([name])
    }

    /// Like [`Client::lock_all`](super::Client::lock_all), as this owner.
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Lock {
        Lock::new(self.session.clone(), Some(self.clone()), names)
    }

    pub(super) async fn seat(&self, name: &Name) -> Seat {
        let seat = {
            let mut seats = self.seats.lock();
            seats.sweep();
            seats.by_name.entry(name.clone()).or_default().clone()
        };
        seat.lock_owned().await
    }
}

impl Seats {
    /// Forgets names that are no longer held whenever the map has doubled.
    fn sweep(&mut self) {
        if self.by_name.len() >= self.sweep_at_size {
            self.by_name.retain(|_, seat| {
                Arc::get_mut(seat).is_none_or(|idle| idle.get_mut().strong_count() > 0)
            });
            self.sweep_at_size = 2 * self.by_name.len() + 16;
        }
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owner").finish_non_exhaustive()
    }
}

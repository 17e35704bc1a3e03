//! The identity that makes a lock reentrant.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::claims::Entry;
use super::shared::Shared;
use crate::Name;

/// Someone who may take a lock again while holding it. Clones are the same owner.
///
/// Threads and tasks mean nothing to a lock: every acquisition is its own owner, unless it is made
/// through one of these. A re-entry keeps the token, raises the hold count and restarts the lease,
/// and the last release frees the lock. The lease, the label and the bounds on the hold stay those
/// of the first acquisition.
///
/// An exclusive holder may re-enter in any mode, and any other only in the mode it has. Another
/// mode would wait for itself, and is refused as [`Invalid`](crate::ErrorKind::Invalid).
///
/// # Take a lock twice
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> distlock_core::Result<()> {
/// # let locks = distlock_core::Client::new(distlock_core::MemoryStore::new())?;
/// let me = locks.owner();
/// let outer = me.lock("order/7").acquire().await?;
/// let inner = me.lock("order/7").acquire().await?;
/// assert_eq!((inner.token(), inner.hold_count()), (outer.token(), 2));
///
/// inner.release().await?;
/// assert!(outer.is_held());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Owner {
    pub(super) shared: Arc<Shared>,
    slots: Arc<Mutex<Slots>>,
}

/// The right to take or re-enter one name for an owner, with the claim it last had on that name.
pub(super) type OwnerSlot = OwnedMutexGuard<Weak<Entry>>;

#[derive(Default)]
struct Slots {
    by_name: HashMap<Name, Arc<tokio::sync::Mutex<Weak<Entry>>>>,
    sweep_at_size: usize,
}

impl Owner {
    pub(super) fn holding<'a>(
        shared: Arc<Shared>,
        entries: impl IntoIterator<Item = &'a Arc<Entry>>,
    ) -> Self {
        let slot = |entry: &Arc<Entry>| {
            (
                entry.claim.name().clone(),
                Arc::new(Arc::downgrade(entry).into()),
            )
        };
        let slots = Slots {
            by_name: entries.into_iter().map(slot).collect(),
            sweep_at_size: 0,
        };
        Self {
            shared,
            slots: Arc::new(Mutex::new(slots)),
        }
    }

    pub(super) async fn slot(&self, name: &Name) -> OwnerSlot {
        let slot = {
            let mut slots = self.slots.lock();
            slots.sweep();
            slots.by_name.entry(name.clone()).or_default().clone()
        };
        slot.lock_owned().await
    }
}

impl Slots {
    /// Forgets names that are no longer held whenever the map has doubled.
    fn sweep(&mut self) {
        if self.by_name.len() >= self.sweep_at_size {
            self.by_name.retain(|_, slot| {
                Arc::get_mut(slot).is_none_or(|idle| idle.get_mut().strong_count() > 0)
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

//! The locks that this store has just released.
//!
//! A lock's own node should go when its last claim does: the servers collect only 10,000 empty
//! containers a minute, and a lock without a node is taken in one request. Deleting it in the
//! release would slow each hand-off, so it is noted here, and deleted a moment later.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use distlock_core::Name;
use parking_lot::Mutex;

/// What a claim saw of its lock.
#[derive(Clone, Copy, Default)]
pub(crate) struct LockInfo {
    /// Whether distlock made the lock's node, and so may delete it.
    pub(crate) own_node: bool,
    /// Whether the lock had other claims.
    pub(crate) contended: bool,
}

#[derive(Default)]
pub(crate) struct ReleasedLocks(Mutex<HashMap<Name, (LockInfo, Instant)>>);

impl ReleasedLocks {
    pub(crate) fn insert(&self, name: Name, lock_info: LockInfo) {
        self.0.lock().insert(name, (lock_info, Instant::now()));
    }

    /// For a new claim, which inserts the lock again when it is released.
    pub(crate) fn take(&self, name: &Name) -> Option<LockInfo> {
        self.0.lock().remove(name).map(|(lock_info, _)| lock_info)
    }

    /// Forgets those released at least `age` ago, and returns the ones whose nodes may be deleted.
    pub(crate) fn take_older(&self, age: Duration) -> Vec<Name> {
        let now = Instant::now();
        let mut locks = self.0.lock();
        let names = locks
            .extract_if(|_, (_, released)| now.saturating_duration_since(*released) >= age)
            .filter_map(|(name, (lock_info, _))| lock_info.own_node.then_some(name))
            .collect();
        let room = locks.len() * 2;
        locks.shrink_to(room);
        names
    }
}

//! The locks that this store has just left.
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
pub(crate) struct Sighting {
    /// Whether distlock made the lock's node, and so may delete it.
    pub(crate) own_node: bool,
    /// Whether the lock had other claims.
    pub(crate) crowded: bool,
}

#[derive(Default)]
pub(crate) struct Vacancies(Mutex<HashMap<Name, (Sighting, Instant)>>);

impl Vacancies {
    pub(crate) fn note(&self, name: Name, sighting: Sighting) {
        self.0.lock().insert(name, (sighting, Instant::now()));
    }

    /// For a new claim, which becomes the one to note the lock again.
    pub(crate) fn take(&self, name: &Name) -> Option<Sighting> {
        self.0.lock().remove(name).map(|(sighting, _)| sighting)
    }

    /// Forgets those left at least `age` ago, and returns the ones whose nodes may be deleted.
    pub(crate) fn take_older(&self, age: Duration) -> Vec<Name> {
        let now = Instant::now();
        let mut locks = self.0.lock();
        let names = locks
            .extract_if(|_, (_, left)| now.saturating_duration_since(*left) >= age)
            .filter_map(|(name, (sighting, _))| sighting.own_node.then_some(name))
            .collect();
        let room = locks.len() * 2;
        locks.shrink_to(room);
        names
    }
}

//! MySQL's named locks, which tell a waiter at once that the claim ahead of it has left.
//!
//! A client takes a `GET_LOCK` for each of its claims, and releases it once the claim's removal has
//! committed. Named locks decide nothing: a woken waiter reads the rows, and the poll covers for one
//! that is missing or late.

use std::collections::HashSet;

use distlock_core::backend::ClaimId;
use distlock_core::backend::sql::comma_separated;

/// Each costs the server memory, and on MariaDB a little time in every statement.
const MAX_HELD: usize = 1024;

/// The named locks that one connection holds.
#[derive(Default)]
pub(crate) struct NamedLocks {
    held: HashSet<ClaimId>,
    /// Every packet releases these, until one has succeeded.
    due: Vec<ClaimId>,
}

impl NamedLocks {
    pub(crate) fn holds(&self, id: ClaimId) -> bool {
        self.held.contains(&id)
    }

    /// The statement that takes a named lock for each claim that has none.
    pub(crate) fn take(&mut self, ids: impl Iterator<Item = ClaimId>) -> Option<String> {
        let new = ids.filter(|&id| self.held.len() < MAX_HELD && self.held.insert(id));
        call_all(new.map(|id| format!("GET_LOCK({}, 0)", name(id))))
    }

    /// Has the next packet release a claim's named lock, and says whether there is one.
    pub(crate) fn release_later(&mut self, id: ClaimId) -> bool {
        let was_held = self.held.remove(&id);
        self.due.extend(was_held.then_some(id));
        was_held
    }

    /// The statement that releases those that are due, and how many they are.
    pub(crate) fn release_due(&self) -> (Option<String>, usize) {
        let release = |&id| format!("RELEASE_LOCK({})", name(id));
        (call_all(self.due.iter().map(release)), self.due.len())
    }

    /// Call when the statement from [`release_due`](Self::release_due) has run.
    pub(crate) fn note_released(&mut self, count: usize) {
        self.due.drain(..count);
    }
}

/// The statement that waits until nobody holds a claim's named lock, or the time is up.
pub(crate) fn wait_for(id: ClaimId, seconds: u64) -> String {
    format!("DO GET_LOCK({0}, {seconds}), RELEASE_LOCK({0})", name(id))
}

fn call_all(calls: impl Iterator<Item = String>) -> Option<String> {
    let calls = comma_separated(calls);
    (!calls.is_empty()).then(|| format!("DO {calls}"))
}

/// At most 64 characters, which leaves no room for a longer prefix.
fn name(id: ClaimId) -> String {
    format!("'dlock:{id}'")
}

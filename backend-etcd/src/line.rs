//! What a client knows of the queue of a lock that it waits for.
//!
//! Claims join only at the back, so those ahead of a waiter can only become fewer. One snapshot and
//! the deletions since then therefore say when a waiter holds, with no further request.

use std::collections::{HashMap, VecDeque};

use distlock_core::backend::{Wake, holders};
use distlock_core::{Mode, Token};

use crate::layout::{Entry, Snapshot};

/// A shorter queue is cheap to read again, and a fresh snapshot saves a request at the hand-off.
const LONG_LINE: usize = 32;

/// Each blocker is a comparison, of which a batched transaction has room for few.
const MAX_BLOCKERS: usize = 8;

/// Only a newer snapshot lets deletions be forgotten, so this many call for one.
const MAX_DELETIONS: usize = 4096;

/// A claim's place in the queue.
#[derive(Clone, Debug)]
pub(crate) struct Spot {
    pub(crate) key: Vec<u8>,
    pub(crate) token: i64,
    mode: Mode,
}

impl From<&Entry> for Spot {
    fn from(entry: &Entry) -> Self {
        Self {
            key: entry.key.clone(),
            token: entry.token,
            mode: entry.mode(),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Line {
    /// In arrival order: every claim up to `read_at`, then this client's own later ones.
    spots: VecDeque<Spot>,
    /// The revision of the newest snapshot, or zero if `spots` cannot be trusted.
    read_at: i64,
    /// When keys were last deleted after `read_at`, for replies that the watch has overtaken.
    deletions: HashMap<Vec<u8>, i64>,
}

impl Line {
    pub(crate) fn read_at(&self) -> i64 {
        self.read_at
    }

    pub(crate) fn has(&self, key: &[u8]) -> bool {
        self.spots.iter().any(|spot| spot.key == key)
    }

    pub(crate) fn learn(&mut self, snapshot: &Snapshot) {
        if snapshot.revision <= self.read_at {
            return;
        }
        let trusted = self.read_at > 0;
        self.read_at = snapshot.revision;
        self.deletions.retain(|_, at| *at > snapshot.revision);
        let known = std::mem::take(&mut self.spots).into_iter();
        let later = known.filter(|spot| trusted && spot.token > snapshot.revision);
        self.spots = (snapshot.entries.iter().map(Spot::from))
            .filter(|spot| !self.deletions.contains_key(&spot.key))
            .chain(later)
            .collect();
    }

    /// Adds a claim of this client's that joined without reading the queue.
    pub(crate) fn join(&mut self, spot: Spot) {
        let deleted = self.deletions.get(&spot.key) > Some(&spot.token);
        if spot.token > self.read_at
            && !deleted
            && let Err(index) = (self.spots).binary_search_by_key(&spot.token, |other| other.token)
        {
            self.spots.insert(index, spot);
        }
    }

    pub(crate) fn delete(&mut self, key: &[u8], revision: i64) {
        if revision <= self.read_at {
            return;
        }
        self.deletions.insert(key.to_owned(), revision);
        let is_deleted = |spot: &Spot| spot.key == key && spot.token < revision;
        if let Some(index) = self.spots.iter().position(is_deleted) {
            self.spots.remove(index);
        }
    }

    /// For when deletions may be missed. The spots stay as a hint of which claims are stored.
    pub(crate) fn distrust(&mut self) {
        self.read_at = 0;
        self.deletions.clear();
    }

    /// The claims that no known claim keeps waiting. Unknown ones may be ahead of the newest.
    pub(crate) fn front(&self) -> impl Iterator<Item = (&[u8], Wake)> {
        let count = holders(self.spots.iter().map(|spot| spot.mode));
        self.spots.iter().take(count).map(|spot| {
            let wake = if spot.token <= self.read_at {
                Wake::Granted(Token::new(spot.token))
            } else {
                Wake::Recheck
            };
            (&spot.key[..], wake)
        })
    }

    /// A few claims that keep this one waiting for as long as they are all there, if checking on
    /// them is better than reading the queue.
    pub(crate) fn blockers(&self, key: &[u8], mode: Mode) -> Option<Vec<Spot>> {
        if self.read_at == 0 || self.spots.len() < LONG_LINE || self.deletions.len() > MAX_DELETIONS
        {
            return None;
        }
        let index = self.spots.iter().position(|spot| spot.key == key);
        // The nearest are the last to go.
        let ahead = self.spots.range(..index.unwrap_or(self.spots.len())).rev();
        let capacity = mode.capacity();
        if capacity <= MAX_BLOCKERS.min(ahead.len()) {
            return Some(ahead.take(capacity).cloned().collect());
        }
        let mut rivals = ahead.filter(|spot| spot.mode != mode);
        rivals.next().map(|rival| vec![rival.clone()])
    }
}

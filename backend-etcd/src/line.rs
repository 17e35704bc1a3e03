//! What a client knows of the queue of a lock that it waits for.
//!
//! Claims join only at the back, so those ahead of a waiter can only become fewer. One snapshot and
//! the deletions since then therefore say when a waiter holds, with no further request.

use std::collections::{HashMap, VecDeque};

use distlock_core::backend::{ClaimId, Wake, holders};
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
    id: Option<ClaimId>,
}

impl From<&Entry> for Spot {
    fn from(entry: &Entry) -> Self {
        Self {
            key: entry.key.clone(),
            token: entry.token,
            mode: entry.mode(),
            id: entry.claim_id(),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Line {
    /// In arrival order: every claim up to `read_at`, then this client's own later ones.
    spots: VecDeque<Spot>,
    /// The revision of the newest snapshot.
    read_at: i64,
    /// When keys were last deleted after `read_at`, for replies that the watch has overtaken.
    deletions: HashMap<Vec<u8>, i64>,
}

impl Line {
    pub(crate) fn read_at(&self) -> i64 {
        self.read_at
    }

    pub(crate) fn has(&self, token: i64) -> bool {
        self.find(token).is_ok()
    }

    /// Returns the claims that turn out to be gone.
    pub(crate) fn learn(&mut self, snapshot: &Snapshot) -> Vec<ClaimId> {
        if snapshot.revision <= self.read_at {
            return Vec::new();
        }
        self.read_at = snapshot.revision;
        self.deletions.retain(|_, at| *at > snapshot.revision);
        let later = self
            .spots
            .partition_point(|spot| spot.token <= snapshot.revision);
        let later = self.spots.split_off(later);
        let live = (snapshot.entries.iter().map(Spot::from))
            .filter(|spot| !self.deletions.contains_key(&spot.key));
        let before = std::mem::replace(&mut self.spots, live.chain(later).collect());
        let gone = before.iter().filter(|spot| !self.has(spot.token));
        gone.filter_map(|spot| spot.id).collect()
    }

    /// Adds a claim of this client's that joined without reading the queue.
    pub(crate) fn join(&mut self, spot: Spot) {
        let deleted = self.deletions.get(&spot.key) > Some(&spot.token);
        if spot.token > self.read_at
            && !deleted
            && let Err(index) = self.find(spot.token)
        {
            self.spots.insert(index, spot);
        }
    }

    /// Returns the claim that had the key.
    pub(crate) fn delete(&mut self, key: &[u8], revision: i64) -> Option<ClaimId> {
        if revision <= self.read_at {
            return None;
        }
        self.deletions.insert(key.to_owned(), revision);
        let is_deleted = |spot: &Spot| spot.key == key && spot.token < revision;
        let index = self.spots.iter().position(is_deleted)?;
        self.spots.remove(index)?.id
    }

    /// The claims that no known claim keeps waiting. Unknown ones may be ahead of the newest.
    pub(crate) fn front(&self) -> impl Iterator<Item = (ClaimId, Wake)> {
        let count = holders(self.spots.iter().map(|spot| spot.mode));
        self.spots.iter().take(count).filter_map(|spot| {
            let wake = if spot.token <= self.read_at {
                Wake::Granted(Token::new(spot.token))
            } else {
                Wake::Recheck
            };
            Some((spot.id?, wake))
        })
    }

    /// A few claims that keep this one waiting for as long as they are all there, if checking on
    /// them is better than reading the queue.
    pub(crate) fn blockers(&self, token: Option<i64>, mode: Mode) -> Option<Vec<Spot>> {
        if self.spots.len() < LONG_LINE || self.deletions.len() > MAX_DELETIONS {
            return None;
        }
        let (Ok(index) | Err(index)) = self.find(token.unwrap_or(i64::MAX));
        // The nearest are the last to go.
        let ahead = self.spots.range(..index).rev();
        let capacity = mode.capacity();
        if capacity <= MAX_BLOCKERS.min(ahead.len()) {
            return Some(ahead.take(capacity).cloned().collect());
        }
        let mut rivals = ahead.filter(|spot| spot.mode != mode);
        rivals.next().map(|rival| vec![rival.clone()])
    }

    fn find(&self, token: i64) -> Result<usize, usize> {
        self.spots.binary_search_by_key(&token, |spot| spot.token)
    }
}

//! What a client knows of the queue of a lock that it waits for.
//!
//! Claims join only at the back, so those ahead of a waiter can only become fewer. One snapshot and
//! the deletions since then therefore say when a waiter holds, with no further request.

use std::collections::{HashMap, HashSet, VecDeque};

use distlock_core::backend::{ClaimId, Wake, holders};
use distlock_core::{Mode, Token};

use crate::layout::{Entry, Snapshot};

/// A shorter queue is cheap to read again, and a fresh snapshot saves a request at the hand-off.
const LONG_QUEUE: usize = 32;

/// Each blocker takes one comparison, and a request in a batch has room for only a few.
const MAX_BLOCKERS: usize = 8;

/// Deletions are kept until the next snapshot. With more than this, the next acquire reads one.
const MAX_DELETIONS: usize = 4096;

/// A waiter is far back if this many exclusive claims are ahead of it.
pub(crate) const FAR: usize = 32;

/// A claim in the queue.
#[derive(Clone, Debug)]
pub(crate) struct KnownClaim {
    pub(crate) key: Vec<u8>,
    pub(crate) token: i64,
    mode: Mode,
    id: Option<ClaimId>,
}

impl From<&Entry> for KnownClaim {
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
pub(crate) struct KnownQueue {
    /// In arrival order: every claim up to `read_at`, then this client's own later ones.
    claims: VecDeque<KnownClaim>,
    /// The revision of the newest snapshot.
    read_at: i64,
    /// When keys were last deleted after `read_at`, since a deletion can arrive before an older reply.
    deletions: HashMap<Vec<u8>, i64>,
}

impl KnownQueue {
    pub(crate) fn read_at(&self) -> i64 {
        self.read_at
    }

    pub(crate) fn has(&self, token: i64) -> bool {
        self.find(token).is_ok()
    }

    /// Returns the claims that turn out to be gone.
    pub(crate) fn apply(&mut self, snapshot: &Snapshot) -> Vec<ClaimId> {
        if snapshot.revision <= self.read_at {
            return Vec::new();
        }
        self.read_at = snapshot.revision;
        self.deletions.retain(|_, at| *at > snapshot.revision);
        let later = self
            .claims
            .partition_point(|known| known.token <= snapshot.revision);
        let later = self.claims.split_off(later);
        let live = (snapshot.entries.iter().map(KnownClaim::from))
            .filter(|known| !self.deletions.contains_key(&known.key));
        let before = std::mem::replace(&mut self.claims, live.chain(later).collect());
        let gone = before.iter().filter(|known| !self.has(known.token));
        gone.filter_map(|known| known.id).collect()
    }

    /// Adds a claim of this client's that joined without reading the queue.
    pub(crate) fn add(&mut self, known: KnownClaim) {
        let deleted = self.deletions.get(&known.key) > Some(&known.token);
        if known.token > self.read_at
            && !deleted
            && let Err(index) = self.find(known.token)
        {
            self.claims.insert(index, known);
        }
    }

    /// Returns the claim that had the key.
    pub(crate) fn delete(&mut self, key: &[u8], revision: i64) -> Option<ClaimId> {
        if revision <= self.read_at {
            return None;
        }
        self.deletions.insert(key.to_owned(), revision);
        let is_deleted = |known: &KnownClaim| known.key == key && known.token < revision;
        let index = self.claims.iter().position(is_deleted)?;
        self.claims.remove(index)?.id
    }

    /// The claims that no known claim keeps waiting. Unknown ones may be ahead of the newest.
    pub(crate) fn front(&self) -> impl Iterator<Item = (ClaimId, Wake)> {
        let count = holders(self.claims.iter().map(|known| known.mode));
        self.claims.iter().take(count).filter_map(|known| {
            let wake = if known.token <= self.read_at {
                Wake::Granted(Token::new(known.token))
            } else {
                Wake::Recheck
            };
            Some((known.id?, wake))
        })
    }

    /// A few claims that keep this one waiting for as long as they are all there, if checking on
    /// them is better than reading the queue.
    pub(crate) fn blockers(&self, token: Option<i64>, mode: Mode) -> Option<Vec<KnownClaim>> {
        if self.claims.len() < LONG_QUEUE || self.deletions.len() > MAX_DELETIONS {
            return None;
        }
        let (Ok(index) | Err(index)) = self.find(token.unwrap_or(i64::MAX));
        // The nearest are the last to go.
        let ahead = self.claims.range(..index).rev();
        let capacity = mode.capacity();
        if capacity <= MAX_BLOCKERS.min(ahead.len()) {
            return Some(ahead.take(capacity).cloned().collect());
        }
        let mut conflicting = ahead.filter(|known| known.mode != mode);
        conflicting.next().map(|known| vec![known.clone()])
    }

    /// The exclusive claim that is [`FAR`] ahead of all these waiters, if so many more must leave
    /// before it that hearing of each would cost more than reading the queue again.
    pub(crate) fn far_ahead_of(&self, waiters: &HashSet<ClaimId>) -> Option<&KnownClaim> {
        let is_waiter = |known: &KnownClaim| known.id.is_some_and(|id| waiters.contains(&id));
        let ahead = self.claims.range(..self.claims.iter().position(is_waiter)?);
        let mut exclusive = ahead.rev().filter(|known| known.mode == Mode::Exclusive);
        let far_ahead = exclusive.nth(FAR - 1)?;
        (exclusive.count() >= (self.claims.len() / 4).max(2 * FAR)).then_some(far_ahead)
    }

    fn find(&self, token: i64) -> Result<usize, usize> {
        self.claims
            .binary_search_by_key(&token, |known| known.token)
    }
}

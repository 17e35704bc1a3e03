//! Lets claims reuse the keys of earlier claims.
//!
//! etcd keeps a deleted key in its index until history is compacted, and every read of a lock steps
//! over those. With a new key for each claim, a lock in heavy use would get slower and slower.
//!
//! A suffix is the last part of a key. It passes to another claim only when its key is known to be
//! deleted and every request on it was answered, so no late request can touch that other claim.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use distlock_core::backend::{Claim, ClaimId};
use parking_lot::Mutex;
use uuid::Uuid;

use crate::lease::SLACK;

/// Names are hashed to buckets of free suffixes, so that each lock keeps using the same few.
const BUCKETS: u64 = 256;
const MAX_FREE_PER_BUCKET: usize = 32;

const PRUNE_INTERVAL: Duration = Duration::from_secs(5);

/// The suffixes of one store and its watchdog.
#[derive(Default)]
pub(crate) struct Suffixes(Mutex<State>);

#[derive(Default)]
struct State {
    assigned: HashMap<ClaimId, Assigned>,
    /// By bucket, and by process id in case the process forks.
    free: HashMap<(u64, u32), Vec<Uuid>>,
    hasher: RandomState,
    pruned_at: Option<Instant>,
}

struct Assigned {
    suffix: Uuid,
    token: Option<i64>,
    unanswered: u32,
    /// Two requests were under way together, and may have run in either order.
    in_doubt: bool,
    /// By then its key has expired, unless there is another request.
    forget_at: Instant,
}

/// What an answer said of a claim's key.
pub(crate) enum Found {
    Nothing,
    Token(i64),
    Unchanged,
}

impl Suffixes {
    /// Call before each request on a claim. Gives its suffix, and the token it was last seen with.
    pub(crate) fn before_request(&self, claim: &Claim) -> (Uuid, Option<i64>) {
        let now = Instant::now();
        let mut state = self.0.lock();
        if !state.assigned.contains_key(&claim.id()) {
            state.assign(claim, now);
        }
        let assigned = state
            .assigned
            .get_mut(&claim.id())
            .expect("it has a suffix");
        assigned.in_doubt |= assigned.unanswered > 0;
        assigned.unanswered += 1;
        assigned.forget_at = now + 2 * (claim.granted_lease() + SLACK);
        (assigned.suffix, assigned.token)
    }

    /// Call once that request is answered.
    pub(crate) fn after_answer(&self, claim: &Claim, found: Found) {
        let mut state = self.0.lock();
        let Some(assigned) = state.assigned.get_mut(&claim.id()) else {
            return;
        };
        assigned.unanswered = assigned.unanswered.saturating_sub(1);
        match found {
            Found::Unchanged => {}
            Found::Token(token) => assigned.token = Some(token),
            Found::Nothing if assigned.in_doubt => assigned.token = None,
            Found::Nothing => {
                let suffix = assigned.suffix;
                state.assigned.remove(&claim.id());
                let bucket = state.bucket(claim);
                if bucket.len() < MAX_FREE_PER_BUCKET {
                    bucket.push(suffix);
                }
            }
        }
    }
}

impl State {
    fn assign(&mut self, claim: &Claim, now: Instant) {
        if self.pruned_at.is_none_or(|at| now - at > PRUNE_INTERVAL) {
            self.assigned.retain(|_, assigned| assigned.forget_at > now);
            self.assigned.shrink_to(2 * self.assigned.len());
            self.pruned_at = Some(now);
        }
        let assigned = Assigned {
            suffix: self.bucket(claim).pop().unwrap_or_else(Uuid::new_v4),
            token: None,
            unanswered: 0,
            in_doubt: false,
            forget_at: now,
        };
        self.assigned.insert(claim.id(), assigned);
    }

    fn bucket(&mut self, claim: &Claim) -> &mut Vec<Uuid> {
        let bucket = self.hasher.hash_one(claim.name()) % BUCKETS;
        self.free.entry((bucket, std::process::id())).or_default()
    }
}

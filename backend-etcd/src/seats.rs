//! Lets claims use the keys of earlier claims.
//!
//! etcd keeps a deleted key in its index until history is compacted, and every read of a lock steps
//! over those. With a new key for each claim, a lock in heavy use would get slower and slower.
//!
//! A seat is the last part of a key. It passes to another claim only when its key is known to be
//! deleted and every request on it was answered, so no late request can meet the newcomer.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use distlock_core::backend::{Claim, ClaimId};
use parking_lot::Mutex;
use uuid::Uuid;

use crate::lease::SLACK;

/// Names are hashed to rows of free seats, so that each lock keeps meeting the same few.
const ROWS: u64 = 256;
const SEATS_PER_ROW: usize = 32;

const SWEEP_EVERY: Duration = Duration::from_secs(5);

pub(crate) type Seat = Uuid;

/// The seats of one store and its watchdog.
#[derive(Default)]
pub(crate) struct Seats(Mutex<State>);

#[derive(Default)]
struct State {
    taken: HashMap<ClaimId, Taken>,
    /// By row, and by process id in case the process forks.
    free: HashMap<(u64, u32), Vec<Seat>>,
    hasher: RandomState,
    swept_at: Option<Instant>,
}

struct Taken {
    seat: Seat,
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
    NoNews,
}

impl Seats {
    /// Call before each request on a claim. Gives its seat, and the token it was last seen with.
    pub(crate) fn before_request(&self, claim: &Claim) -> (Seat, Option<i64>) {
        let now = Instant::now();
        let mut state = self.0.lock();
        if !state.taken.contains_key(&claim.id()) {
            state.seat(claim, now);
        }
        let taken = state.taken.get_mut(&claim.id()).expect("it has a seat");
        taken.in_doubt |= taken.unanswered > 0;
        taken.unanswered += 1;
        taken.forget_at = now + 2 * (claim.granted_lease() + SLACK);
        (taken.seat, taken.token)
    }

    /// Call once that request is answered.
    pub(crate) fn after_answer(&self, claim: &Claim, found: Found) {
        let mut state = self.0.lock();
        let Some(taken) = state.taken.get_mut(&claim.id()) else {
            return;
        };
        taken.unanswered = taken.unanswered.saturating_sub(1);
        match found {
            Found::NoNews => {}
            Found::Token(token) => taken.token = Some(token),
            Found::Nothing if taken.in_doubt => taken.token = None,
            Found::Nothing => {
                let seat = taken.seat;
                state.taken.remove(&claim.id());
                let row = state.row(claim);
                if row.len() < SEATS_PER_ROW {
                    row.push(seat);
                }
            }
        }
    }
}

impl State {
    fn seat(&mut self, claim: &Claim, now: Instant) {
        if self.swept_at.is_none_or(|at| now - at > SWEEP_EVERY) {
            self.taken.retain(|_, taken| taken.forget_at > now);
            self.taken.shrink_to(2 * self.taken.len());
            self.swept_at = Some(now);
        }
        let taken = Taken {
            seat: self.row(claim).pop().unwrap_or_else(Seat::new_v4),
            token: None,
            unanswered: 0,
            in_doubt: false,
            forget_at: now,
        };
        self.taken.insert(claim.id(), taken);
    }

    fn row(&mut self, claim: &Claim) -> &mut Vec<Seat> {
        let row = self.hasher.hash_one(claim.name()) % ROWS;
        self.free.entry((row, std::process::id())).or_default()
    }
}

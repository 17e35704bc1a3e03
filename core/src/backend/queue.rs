//! The lock model itself, for stores that keep claims as plain records.

use std::time::Duration;

use super::{
    Acquired, Claim, ClaimId, Grant, Place, Release, Released, Renewal, Renewed, Wake, holders,
};
use crate::{ClaimStatus, LockStatus, Mode, Name, Token};

/// A claim as a store keeps it. Times are on the store's clock, from any fixed moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueuedClaim {
    /// Its id.
    pub id: ClaimId,
    /// Its token, which is also its rank in the queue.
    pub token: Token,
    /// Whom it can hold with.
    pub mode: Mode,
    /// Who made it.
    pub label: String,
    /// Zero if it was released and stays for its minimum hold.
    pub hold_count: u32,
    /// When it joined the queue.
    pub queued_at: Duration,
    /// The first moment at which it is dead.
    pub expires_at: Duration,
}

impl QueuedClaim {
    /// A record with a hold count of one, no label, and a `queued_at` of zero.
    pub fn new(id: ClaimId, token: Token, mode: Mode, expires_at: Duration) -> Self {
        Self {
            id,
            token,
            mode,
            label: String::new(),
            hold_count: 1,
            queued_at: Duration::ZERO,
            expires_at,
        }
    }
}

/// One lock's live claims at one moment, and what each request does to them.
#[derive(Clone, Debug)]
pub struct Queue {
    claims: Vec<QueuedClaim>,
    now: Duration,
    left_some_out: bool,
}

impl Queue {
    /// Puts records in order, and leaves out those that have expired by `now`.
    ///
    /// Before acting on an answer, a store must make sure that those cannot be renewed any more.
    pub fn new(mut claims: Vec<QueuedClaim>, now: Duration) -> Self {
        let stored = claims.len();
        claims.retain(|claim| claim.expires_at > now);
        claims.sort_by_key(|claim| claim.token);
        Self {
            left_some_out: claims.len() < stored,
            claims,
            now,
        }
    }

    /// Whether [`new`](Self::new) met records that had expired.
    pub(crate) fn met_expired(&self) -> bool {
        self.left_some_out
    }

    /// The live claims in order: those that hold, and those that wait.
    pub fn split(&self) -> (&[QueuedClaim], &[QueuedClaim]) {
        self.claims.split_at(holders(self.modes()))
    }

    /// The claim whose release lets a waiter in, if claims leave in the order they came.
    pub fn last_in_the_way_of(&self, waiter: ClaimId) -> Option<ClaimId> {
        let (ahead, rest) = self.claims.split_at(self.index_of(waiter)?);
        let mode = rest[0].mode;
        let alongside = (ahead.iter().rev())
            .take(mode.capacity().saturating_sub(1))
            .take_while(|claim| claim.mode == mode);
        let in_the_way = ahead.iter().rev().nth(alongside.count());
        in_the_way.map(|claim| claim.id)
    }

    /// The records to store.
    pub fn into_claims(self) -> Vec<QueuedClaim> {
        self.claims
    }

    /// Does [`DistLock::acquire`](super::DistLock::acquire). `next_token` is called for a new claim.
    pub fn acquire(&mut self, claim: &Claim, next_token: impl FnOnce() -> Token) -> Acquired {
        let index = self.index_of(claim.id()).unwrap_or(self.claims.len());
        let holds = index < holders(self.modes().take(index).chain([claim.mode()]));
        let expires_at = self.now
            + if holds {
                claim.granted_lease()
            } else {
                claim.waiting_lease()
            };
        match self.claims.get_mut(index) {
            Some(known) if known.hold_count > 0 => {
                known.expires_at = known.expires_at.max(expires_at)
            }
            None if holds || claim.queues() => self.claims.push(QueuedClaim {
                label: claim.label().to_owned(),
                queued_at: self.now,
                ..QueuedClaim::new(claim.id(), next_token(), claim.mode(), expires_at)
            }),
            _ => {}
        }
        self.standing(claim.id())
    }

    /// The answer to an `acquire` that has already been applied to these records.
    pub fn standing(&self, id: ClaimId) -> Acquired {
        let Some(index) = self
            .index_of(id)
            .filter(|&index| self.claims[index].hold_count > 0)
        else {
            return Acquired::Busy;
        };
        let claim = &self.claims[index];
        let validity = self.time_left(claim);
        if index < holders(self.modes()) {
            return Acquired::Granted(Grant::new(claim.token, validity));
        }
        // The earliest deadline, not the latest: the others may have left by then.
        let recheck_in = self.claims[..index]
            .iter()
            .map(|ahead| self.time_left(ahead))
            .min();
        Acquired::Queued(Place {
            recheck_in,
            ..Place::new(claim.token, validity)
        })
    }

    /// Does [`DistLock::renew`](super::DistLock::renew).
    pub fn renew(&mut self, renewal: &Renewal) -> Renewed {
        let (id, lease) = (renewal.claim.id(), renewal.claim.lease());
        match self.claims.iter_mut().find(|claim| claim.id == id) {
            Some(claim) if claim.token == renewal.token && claim.hold_count > 0 => {
                claim.expires_at = claim.expires_at.max(self.now + lease);
                claim.hold_count = renewal.hold_count;
                Renewed::ValidFor(lease)
            }
            _ => Renewed::Gone,
        }
    }

    /// Does [`DistLock::release`](super::DistLock::release).
    pub fn release(&mut self, release: &Release) -> Released {
        if release.keep_for.is_zero() {
            return self.evict(release.claim.id());
        }
        let Some(index) = self.index_of(release.claim.id()) else {
            return Released::Gone;
        };
        let claim = &mut self.claims[index];
        if claim.hold_count > 0 {
            claim.hold_count = 0;
            claim.expires_at = self.now + release.keep_for;
        }
        Released::Removed
    }

    /// Does [`DistLock::evict`](super::DistLock::evict).
    pub fn evict(&mut self, id: ClaimId) -> Released {
        let Some(index) = self.index_of(id) else {
            return Released::Gone;
        };
        self.claims.remove(index);
        Released::Removed
    }

    /// Whom to wake after a release: the holders, in case they have not heard, and the first waiter
    /// if it is behind a minimum hold, whose deadline may be earlier than the one it was told.
    pub fn wakes(&self) -> impl Iterator<Item = (ClaimId, Wake)> {
        let (holding, waiting) = self.split();
        let behind_min_hold = waiting
            .first()
            .filter(|_| holding.iter().any(|claim| claim.hold_count == 0));
        let grants = holding
            .iter()
            .map(|claim| (claim.id, Wake::Granted(claim.token)));
        grants.chain(behind_min_hold.map(|claim| (claim.id, Wake::Recheck)))
    }

    /// Does [`DistLock::inspect`](super::DistLock::inspect).
    pub fn status(&self, name: Name) -> LockStatus {
        let describe = |claim: &QueuedClaim| ClaimStatus {
            label: Some(claim.label.clone()),
            hold_count: claim.hold_count,
            token: Some(claim.token),
            age: Some(self.now.saturating_sub(claim.queued_at)),
            time_left: Some(self.time_left(claim)),
            ..ClaimStatus::new(claim.id.to_string(), claim.mode)
        };
        LockStatus::new(name, self.claims.iter().map(describe).collect())
    }

    fn index_of(&self, id: ClaimId) -> Option<usize> {
        self.claims.iter().position(|claim| claim.id == id)
    }

    fn modes(&self) -> impl Iterator<Item = Mode> {
        self.claims.iter().map(|claim| claim.mode)
    }

    fn time_left(&self, claim: &QueuedClaim) -> Duration {
        claim.expires_at - self.now
    }
}

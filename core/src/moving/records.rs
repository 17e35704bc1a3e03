//! What a client remembers of its claims on two stores. It saves reads: a claim that is not here
//! is looked up in the stores.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::part::{Part, Tokens};
use crate::backend::{Claim, ClaimId};

/// More than any store adds to a lease.
const KEEP_PAST_LEASE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Record {
    /// The part that was last sent to the new store.
    pub(super) new_part: Option<Part>,
    /// Whether the marker appeared while the claim was being acquired.
    pub(super) has_changed_part: bool,
    /// Set once the claim has been granted.
    pub(super) tokens: Option<Tokens>,
    /// A release can succeed in one store, and be sent again because it failed in the other.
    pub(super) removed_from_old: bool,
    pub(super) removed_from_new: bool,
}

impl Record {
    pub(super) fn change_part(&mut self) {
        (self.new_part, self.tokens) = (Some(Part::NewAfterMarker), None);
        self.has_changed_part = true;
    }
}

#[derive(Default)]
pub(super) struct Records(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// Each with the time by which its claim has expired.
    records: HashMap<ClaimId, (Record, Instant)>,
    sweep_at_size: usize,
}

impl Records {
    /// Changes a claim's record, which is empty at first, and keeps it for another lease.
    pub(super) fn update(&self, claim: &Claim, change: impl FnOnce(&mut Record)) -> Record {
        let (mut table, now) = (self.0.lock(), Instant::now());
        // Not every claim is released. Sweeping when the table has doubled costs little per request.
        if table.records.len() >= table.sweep_at_size {
            table.records.retain(|_, (_, expired)| *expired > now);
            table.sweep_at_size = 2 * table.records.len() + 64;
        }
        let entry = table.records.entry(claim.id());
        let (record, expired) = entry.or_insert((Record::default(), now));
        *expired = (*expired).max(now + claim.granted_lease() + KEEP_PAST_LEASE);
        change(record);
        *record
    }

    /// Keeps the claim's record for another lease, and gives it.
    pub(super) fn keep(&self, claim: &Claim) -> Record {
        self.update(claim, |_| {})
    }

    pub(super) fn remove(&self, claim: &Claim) {
        self.0.lock().records.remove(&claim.id());
    }
}

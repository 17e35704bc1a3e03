//! Which server has which slot.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use crate::address::Address;
use crate::layout::Slot;

/// What is known of the servers at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Routes {
    /// In the order of their slots.
    shards: Vec<(RangeInclusive<Slot>, Address)>,
    /// A cluster's nodes, replicas included: any of them can say what has changed.
    pub(crate) members: BTreeSet<Address>,
    /// Sentinels raise this with each failover.
    pub(crate) epoch: u64,
}

impl Routes {
    pub(crate) fn to_primary(primary: Address, epoch: u64) -> Self {
        Self {
            shards: vec![(0..=Slot::MAX, primary)],
            members: BTreeSet::new(),
            epoch,
        }
    }

    pub(crate) fn to_shards(
        mut shards: Vec<(RangeInclusive<Slot>, Address)>,
        members: BTreeSet<Address>,
    ) -> Self {
        shards.sort_by_key(|(slots, _)| *slots.start());
        Self {
            shards,
            members,
            epoch: 0,
        }
    }

    pub(crate) fn primary_of(&self, slot: Slot) -> Option<&Address> {
        let at = (self.shards).partition_point(|(slots, _)| *slots.end() < slot);
        let (slots, primary) = self.shards.get(at)?;
        slots.contains(&slot).then_some(primary)
    }

    pub(crate) fn primaries(&self) -> BTreeSet<Address> {
        (self.shards.iter().map(|(_, primary)| primary.clone())).collect()
    }
}

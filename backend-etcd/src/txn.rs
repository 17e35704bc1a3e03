//! What each request does to a claim's key, as a transaction that can be part of a larger one.

use distlock_core::backend::{Claim, Renewal};
use etcd_client::CompareOp::{Equal, Greater, Less, NotEqual};
use etcd_client::{Compare, PutOptions, Txn, TxnOp};

use crate::layout::{value, value_head};
use crate::lease::Lease;
use crate::queue::KnownClaim;

/// Builds the transactions on one claim's key.
pub(crate) struct ClaimKey<'a> {
    pub(crate) claim: &'a Claim,
    pub(crate) key: Vec<u8>,
    /// What the keys of all its lock's claims start with.
    pub(crate) prefix: Vec<u8>,
    /// The token that it was last seen with, if it is thought to be stored.
    pub(crate) token: Option<i64>,
}

impl ClaimKey<'_> {
    /// Runs `create` if the claim is not stored, and otherwise [extends](Self::extend) it.
    pub(crate) fn create_or_extend(&self, create: TxnOp, lease: Lease) -> TxnOp {
        let absent = Compare::version(self.key.clone(), Equal, 0);
        branch([absent], [create], [self.extend(lease)])
    }

    /// Moves a stored claim to `lease`, unless it was released or already lives longer.
    pub(crate) fn extend(&self, lease: Lease) -> TxnOp {
        let options = PutOptions::new().with_lease(lease.id).with_ignore_value();
        branch(
            [self.is_in_use(), self.ends_before(lease)],
            [TxnOp::put(self.key.clone(), "", Some(options))],
            [],
        )
    }

    pub(crate) fn create(&self, lease: Lease) -> TxnOp {
        self.put(1, PutOptions::new().with_lease(lease.id))
    }

    /// Creates the claim if the lock has no other.
    pub(crate) fn create_if_free(&self, lease: Lease, otherwise: Option<TxnOp>) -> TxnOp {
        let free = Compare::version(self.prefix.clone(), Equal, 0).with_prefix();
        branch([free], [self.create(lease)], Vec::from_iter(otherwise))
    }

    /// Creates the claim if the lock's other claims all have its mode, and came before `revision`.
    pub(crate) fn create_among_peers(&self, lease: Lease, revision: i64) -> TxnOp {
        let head = value_head(self.claim.mode()).into_bytes();
        let past_head = [&head[..], &[u8::MAX]].concat();
        let all_are_peers = [
            Compare::value(self.prefix.clone(), Greater, head),
            Compare::value(self.prefix.clone(), Less, past_head),
            Compare::create_revision(self.prefix.clone(), Less, revision),
        ];
        branch(
            all_are_peers.map(Compare::with_prefix),
            [self.create(lease)],
            [],
        )
    }

    /// Runs `write` and then reads the claim's key, if every one of `blockers` is still there.
    pub(crate) fn behind(&self, blockers: &[KnownClaim], write: TxnOp) -> TxnOp {
        let is_there =
            |known: &KnownClaim| Compare::create_revision(known.key.clone(), Equal, known.token);
        branch(
            Vec::from_iter(blockers.iter().map(is_there)),
            [write, TxnOp::get(self.key.clone(), None)],
            [],
        )
    }

    /// Succeeds if the claim is still in use with its token.
    pub(crate) fn renew(&self, renewal: &Renewal, lease: Lease) -> TxnOp {
        let put = |options| [self.put(renewal.hold_count, options)];
        let write = branch(
            [self.ends_before(lease)],
            put(PutOptions::new().with_lease(lease.id)),
            put(PutOptions::new().with_ignore_lease()),
        );
        let same_token = Compare::create_revision(self.key.clone(), Equal, renewal.token.get());
        branch([same_token, self.is_in_use()], [write], [])
    }

    /// Leaves the claim, released, for as long as `lease`. Succeeds if it was stored.
    pub(crate) fn release_later(&self, lease: Lease) -> TxnOp {
        let mark = self.put(0, PutOptions::new().with_lease(lease.id));
        let stored = Compare::version(self.key.clone(), Greater, 0);
        branch([stored], [branch([self.is_in_use()], [mark], [])], [])
    }

    fn put(&self, holds: u32, options: PutOptions) -> TxnOp {
        TxnOp::put(self.key.clone(), value(self.claim, holds), Some(options))
    }

    /// Stored and not released: in etcd, any comparison of a missing key's value is false.
    fn is_in_use(&self) -> Compare {
        Compare::value(self.key.clone(), NotEqual, value(self.claim, 0))
    }

    fn ends_before(&self, lease: Lease) -> Compare {
        Compare::lease(self.key.clone(), Less, lease.id)
    }
}

fn branch(
    when: impl Into<Vec<Compare>>,
    then: impl Into<Vec<TxnOp>>,
    otherwise: impl Into<Vec<TxnOp>>,
) -> TxnOp {
    TxnOp::txn(Txn::new().when(when).and_then(then).or_else(otherwise))
}

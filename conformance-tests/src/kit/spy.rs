//! Watches what a client asks of its store, and can sever the two.

use std::collections::HashSet;
use std::future::pending;

use distlock_core::backend::{
    Acquired, Claim, ClaimId, Release, Released, Renewal, Renewed, Wrapper, async_trait,
};
use distlock_core::{DistLock, Result};
use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct Seen {
    pub(crate) acquires: usize,
    pub(crate) renewals: usize,
    pub(crate) releases: usize,
    /// Every claim that the store has told to wait.
    pub(crate) told_to_wait: HashSet<ClaimId>,
    /// While this is set, no request leaves.
    pub(crate) severed: bool,
}

pub(super) struct Spy {
    pub(super) seen: watch::Sender<Seen>,
}

impl Spy {
    async fn let_through(&self, count: impl FnOnce(&mut Seen)) {
        if self.seen.borrow().severed {
            return pending().await;
        }
        self.seen.send_modify(count);
    }
}

#[async_trait]
impl Wrapper for Spy {
    async fn acquire(&self, inner: &dyn DistLock, claim: &Claim) -> Result<Acquired> {
        self.let_through(|seen| seen.acquires += 1).await;
        let answer = inner.acquire(claim).await?;
        if claim.queues() && !matches!(answer, Acquired::Granted(_)) {
            self.seen
                .send_if_modified(|seen| seen.told_to_wait.insert(claim.id()));
        }
        Ok(answer)
    }

    async fn renew(&self, inner: &dyn DistLock, renewal: &Renewal) -> Result<Renewed> {
        self.let_through(|seen| seen.renewals += 1).await;
        inner.renew(renewal).await
    }

    async fn release(&self, inner: &dyn DistLock, release: &Release) -> Result<Released> {
        self.let_through(|seen| seen.releases += 1).await;
        inner.release(release).await
    }
}

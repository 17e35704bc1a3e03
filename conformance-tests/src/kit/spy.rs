//! Watches what a client asks of its store, and can sever the two.

use std::collections::HashSet;
use std::future::pending;
use std::sync::Arc;

use distlock_core::backend::{
    Acquired, Claim, ClaimId, Page, Release, Released, Renewal, Renewed, StoreIdentity, async_trait,
};
use distlock_core::{DistLock, Limits, LockStatus, Name, Result};
use tokio::runtime::Handle;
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
    pub(super) store: Arc<dyn DistLock>,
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
impl DistLock for Spy {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        self.let_through(|seen| seen.acquires += 1).await;
        let answer = self.store.acquire(claim).await?;
        if claim.queues() && !matches!(answer, Acquired::Granted(_)) {
            self.seen
                .send_if_modified(|seen| seen.told_to_wait.insert(claim.id()));
        }
        Ok(answer)
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        self.let_through(|seen| seen.renewals += 1).await;
        self.store.renew(renewal).await
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        self.let_through(|seen| seen.releases += 1).await;
        self.store.release(release).await
    }

    fn limits(&self) -> Limits {
        self.store.limits()
    }

    fn token_base(&self) -> i64 {
        self.store.token_base()
    }

    fn identity(&self) -> Option<StoreIdentity> {
        self.store.identity()
    }

    fn for_watchdog(&self, runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        let store = self.store.for_watchdog(runtime)?;
        Some(Arc::new(Self {
            store,
            seen: self.seen.clone(),
        }))
    }

    async fn ping(&self, name: &Name) -> Result<()> {
        self.store.ping(name).await
    }

    fn reconnect(&self) {
        self.store.reconnect();
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        self.store.inspect(name).await
    }

    async fn inspect_many(&self, names: &[Name]) -> Result<Vec<Result<LockStatus>>> {
        self.store.inspect_many(names).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        self.store.list(prefix, cursor).await
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        self.store.evict(name, claim_id).await
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        self.store.warnings().await
    }
}

//! A store that counts the requests made of it.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use async_trait::async_trait;
use distlock::backend::{Acquired, Claim, Release, Released, Renewal, Renewed};
use distlock::{DistLock, Limits, Name, Result};
use tokio::runtime::Handle;

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) acquires: u32,
    pub(super) renewals: u32,
    pub(super) releases: u32,
    /// When an acquire or a release last began or was answered. Renewals never stop.
    pub(super) last_busy: Option<Instant>,
}

pub(super) struct Counted {
    store: Arc<dyn DistLock>,
    counts: Arc<Mutex<Counts>>,
}

impl Counted {
    pub(super) fn new(store: Arc<dyn DistLock>) -> Self {
        Self {
            store,
            counts: Arc::default(),
        }
    }

    pub(super) fn counts(&self) -> Counts {
        self.update(|counts| *counts)
    }

    pub(super) fn reset(&self) {
        self.update(std::mem::take);
    }

    fn update<T>(&self, change: impl FnOnce(&mut Counts) -> T) -> T {
        change(&mut self.counts.lock().expect("no change panics"))
    }

    async fn busy_with<T>(&self, request: impl Future<Output = T>) -> T {
        let note = || self.update(|counts| counts.last_busy = Some(Instant::now()));
        note();
        let answer = request.await;
        note();
        answer
    }
}

#[async_trait]
impl DistLock for Counted {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        self.update(|counts| counts.acquires += 1);
        self.busy_with(self.store.acquire(claim)).await
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        self.update(|counts| counts.renewals += 1);
        self.store.renew(renewal).await
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        self.update(|counts| counts.releases += 1);
        self.busy_with(self.store.release(release)).await
    }

    fn limits(&self) -> Limits {
        self.store.limits()
    }

    fn token_base(&self) -> i64 {
        self.store.token_base()
    }

    fn for_watchdog(&self, runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        Some(Arc::new(Self {
            store: self.store.for_watchdog(runtime)?,
            counts: self.counts.clone(),
        }))
    }

    async fn ping(&self, name: &Name) -> Result<()> {
        self.store.ping(name).await
    }

    fn reconnect(&self) {
        self.store.reconnect();
    }
}

//! Counts the requests made of a store.

use std::sync::Mutex;
use std::time::Instant;

use async_trait::async_trait;
use distlock::backend::{Acquired, Claim, Release, Released, Renewal, Renewed, Wrapper};
use distlock::{DistLock, Result};

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) acquires: u32,
    pub(super) renewals: u32,
    pub(super) releases: u32,
    /// When an acquire or a release last began or was answered. Renewals never stop.
    pub(super) last_busy: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Counted(Mutex<Counts>);

impl Counted {
    pub(super) fn counts(&self) -> Counts {
        self.update(|counts| *counts)
    }

    pub(super) fn reset(&self) {
        self.update(std::mem::take);
    }

    fn update<T>(&self, change: impl FnOnce(&mut Counts) -> T) -> T {
        change(&mut self.0.lock().expect("no change panics"))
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
impl Wrapper for Counted {
    async fn acquire(&self, inner: &dyn DistLock, claim: &Claim) -> Result<Acquired> {
        self.update(|counts| counts.acquires += 1);
        self.busy_with(inner.acquire(claim)).await
    }

    async fn renew(&self, inner: &dyn DistLock, renewal: &Renewal) -> Result<Renewed> {
        self.update(|counts| counts.renewals += 1);
        inner.renew(renewal).await
    }

    async fn release(&self, inner: &dyn DistLock, release: &Release) -> Result<Released> {
        self.update(|counts| counts.releases += 1);
        self.busy_with(inner.release(release)).await
    }
}

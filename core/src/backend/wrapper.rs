//! A store that wraps another.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::runtime::Handle;

use super::{
    Acquired, Claim, DistLock, Limits, Marker, Page, Release, Released, Renewal, Renewed,
    StoreIdentity, Wake,
};
use crate::{LockStatus, Name, Result};

/// Changes or observes what passes between a client and a store. [`Wrapped`] makes a store of the two.
///
/// Each method stands for the [`DistLock`] method of the same name, and by default passes the call
/// on to `inner`. A wrapper holds no store of its own: `inner` is the callers' handle for their
/// requests, and the watchdog's handle for its requests. So one wrapper sees both.
///
/// # Count renewals
///
/// ```
/// use std::sync::atomic::{AtomicU64, Ordering};
///
/// use distlock_core::backend::{Renewal, Renewed, Wrapped, Wrapper, async_trait};
/// use distlock_core::{Client, DistLock, MemoryStore, Result};
///
/// #[derive(Default)]
/// struct CountRenewals(AtomicU64);
///
/// #[async_trait]
/// impl Wrapper for CountRenewals {
///     async fn renew(&self, inner: &dyn DistLock, renewal: &Renewal) -> Result<Renewed> {
///         self.0.fetch_add(1, Ordering::Relaxed);
///         inner.renew(renewal).await
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<()> {
/// let store = Wrapped::new(MemoryStore::new(), CountRenewals::default());
/// let guard = Client::new(store.clone())?.lock("report").acquire().await?;
/// guard.renew().await?;
/// assert_eq!(store.wrapper().0.load(Ordering::Relaxed), 1);
/// # Ok(()) }
/// ```
#[async_trait]
pub trait Wrapper: Send + Sync + 'static {
    /// Runs before each of the other async methods. An error fails that request, which is not sent.
    async fn before_request(&self) -> Result<()> {
        Ok(())
    }

    /// Sees why a waiting claim is woken, and gives what the client is told. [`Wake::Granted`]
    /// hands the claim its lock with no further request; [`Wake::Recheck`] has it call `acquire`.
    fn woken(&self, _claim: &Claim, wake: Wake) -> Wake {
        wake
    }

    /// See [`DistLock::acquire`].
    async fn acquire(&self, inner: &dyn DistLock, claim: &Claim) -> Result<Acquired> {
        inner.acquire(claim).await
    }

    /// See [`DistLock::renew`].
    async fn renew(&self, inner: &dyn DistLock, renewal: &Renewal) -> Result<Renewed> {
        inner.renew(renewal).await
    }

    /// See [`DistLock::release`].
    async fn release(&self, inner: &dyn DistLock, release: &Release) -> Result<Released> {
        inner.release(release).await
    }

    /// See [`DistLock::limits`].
    fn limits(&self, inner: &dyn DistLock) -> Limits {
        inner.limits()
    }

    /// See [`DistLock::token_base`].
    fn token_base(&self, inner: &dyn DistLock) -> i64 {
        inner.token_base()
    }

    /// See [`DistLock::identity`].
    fn identity(&self, inner: &dyn DistLock) -> Option<StoreIdentity> {
        inner.identity()
    }

    /// See [`DistLock::ping`].
    async fn ping(&self, inner: &dyn DistLock, name: &Name) -> Result<()> {
        inner.ping(name).await
    }

    /// See [`DistLock::reconnect`].
    fn reconnect(&self, inner: &dyn DistLock) {
        inner.reconnect();
    }

    /// See [`DistLock::inspect`].
    async fn inspect(&self, inner: &dyn DistLock, name: &Name) -> Result<LockStatus> {
        inner.inspect(name).await
    }

    /// See [`DistLock::inspect_many`]. The default calls [`inspect`](Self::inspect) for each name, so
    /// that an override of that applies to watches too. A wrapper that has none can save round trips
    /// by passing this on to `inner`.
    async fn inspect_many(
        &self,
        inner: &dyn DistLock,
        names: &[Name],
    ) -> Result<Vec<Result<LockStatus>>> {
        Ok(join_all(names.iter().map(|name| self.inspect(inner, name))).await)
    }

    /// See [`DistLock::list`].
    async fn list(&self, inner: &dyn DistLock, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        inner.list(prefix, cursor).await
    }

    /// See [`DistLock::evict`].
    async fn evict(&self, inner: &dyn DistLock, name: &Name, claim_id: &str) -> Result<Released> {
        inner.evict(name, claim_id).await
    }

    /// See [`DistLock::warnings`].
    async fn warnings(&self, inner: &dyn DistLock) -> Result<Vec<String>> {
        inner.warnings().await
    }

    /// See [`DistLock::marker`].
    async fn marker(&self, inner: &dyn DistLock) -> Result<Option<Marker>> {
        inner.marker().await
    }

    /// See [`DistLock::add_marker`].
    async fn add_marker(&self, inner: &dyn DistLock, marker: Marker) -> Result<()> {
        inner.add_marker(marker).await
    }

    /// See [`DistLock::remove_marker`].
    async fn remove_marker(&self, inner: &dyn DistLock) -> Result<()> {
        inner.remove_marker().await
    }
}

/// A store whose calls go through a [`Wrapper`]. Clones share the two.
pub struct Wrapped<W> {
    inner: Arc<dyn DistLock>,
    wrapper: Arc<W>,
}

impl<W: Wrapper> Wrapped<W> {
    /// Puts `wrapper` between `store` and its clients.
    pub fn new(store: impl DistLock, wrapper: W) -> Self {
        Self {
            inner: Arc::new(store),
            wrapper: Arc::new(wrapper),
        }
    }

    /// The wrapper, for whatever it has recorded.
    pub fn wrapper(&self) -> &W {
        &self.wrapper
    }

    /// The store inside. Calls on it bypass the wrapper.
    pub fn inner(&self) -> &dyn DistLock {
        &*self.inner
    }

    /// The same wrapper around another store.
    pub(crate) fn around(&self, inner: Arc<dyn DistLock>) -> Self {
        let wrapper = self.wrapper.clone();
        Self { inner, wrapper }
    }

    async fn admitted(&self) -> Result<&W> {
        match self.wrapper.before_request().await {
            Ok(()) => Ok(&self.wrapper),
            Err(error) => Err(error.with_unsent(true)),
        }
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl<W: Wrapper> DistLock for Wrapped<W> {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let mut acquired = self.admitted().await?.acquire(self.inner(), claim).await?;
        if let Acquired::Queued(place) = &mut acquired {
            let (wrapper, claim) = (self.wrapper.clone(), claim.clone());
            place.map_wake(move |wake| wrapper.woken(&claim, wake));
        }
        Ok(acquired)
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        self.admitted().await?.renew(self.inner(), renewal).await
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        self.admitted().await?.release(self.inner(), release).await
    }

    fn limits(&self) -> Limits {
        self.wrapper.limits(self.inner())
    }

    fn token_base(&self) -> i64 {
        self.wrapper.token_base(self.inner())
    }

    fn identity(&self) -> Option<StoreIdentity> {
        self.wrapper.identity(self.inner())
    }

    fn for_watchdog(&self, runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        Some(Arc::new(self.around(self.inner.for_watchdog(runtime)?)))
    }

    async fn ping(&self, name: &Name) -> Result<()> {
        self.admitted().await?.ping(self.inner(), name).await
    }

    fn reconnect(&self) {
        self.wrapper.reconnect(self.inner());
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        self.admitted().await?.inspect(self.inner(), name).await
    }

    async fn inspect_many(&self, names: &[Name]) -> Result<Vec<Result<LockStatus>>> {
        self.admitted()
            .await?
            .inspect_many(self.inner(), names)
            .await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        let wrapper = self.admitted().await?;
        wrapper.list(self.inner(), prefix, cursor).await
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        let wrapper = self.admitted().await?;
        wrapper.evict(self.inner(), name, claim_id).await
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        self.admitted().await?.warnings(self.inner()).await
    }

    async fn marker(&self) -> Result<Option<Marker>> {
        self.admitted().await?.marker(self.inner()).await
    }

    async fn add_marker(&self, marker: Marker) -> Result<()> {
        self.admitted()
            .await?
            .add_marker(self.inner(), marker)
            .await
    }

    async fn remove_marker(&self) -> Result<()> {
        self.admitted().await?.remove_marker(self.inner()).await
    }
}

impl<W> Clone for Wrapped<W> {
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            wrapper: self.wrapper.clone(),
        }
    }
}

impl<W: fmt::Debug> fmt::Debug for Wrapped<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wrapped")
            .field("wrapper", &self.wrapper)
            .finish_non_exhaustive()
    }
}

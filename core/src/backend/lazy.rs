//! A store that is opened by its first request.

use std::fmt;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use tokio::runtime::Handle;

use super::{
    Acquired, Claim, Credentials, Dialer, DistLock, Limits, Login, ManagedConnection, Marker, Page,
    Release, Released, Renewal, Renewed, StoreIdentity, StoreUrl, check_marker,
};
use crate::{LockStatus, Name, Result};

/// A store that is opened by its first request, so that a program can start before its servers.
///
/// Until that succeeds, each request tries again, and fails with the attempt's error. Requests that
/// come together share one attempt. Clones share the store.
#[derive(Clone)]
pub struct LazyStore(Arc<State>);

struct State {
    opened: OnceLock<Arc<dyn DistLock>>,
    attempts: ManagedConnection<Opener>,
    expected_limits: Limits,
    token_base: i64,
}

type Opening = BoxFuture<'static, Result<Arc<dyn DistLock>>>;

struct Opener {
    server: String,
    open: Box<dyn Fn() -> Opening + Send + Sync>,
}

#[async_trait]
impl Dialer for Opener {
    type Connection = Arc<dyn DistLock>;

    fn server(&self) -> String {
        self.server.clone()
    }

    async fn dial(&self, _: Credentials) -> Result<Self::Connection> {
        (self.open)().await
    }
}

impl LazyStore {
    /// Does not call `open` yet. Check `url` before this, so that a bad one fails at once. The token
    /// base is the URL's.
    ///
    /// `open` has [`DIAL_TIMEOUT`](super::DIAL_TIMEOUT) for each attempt. `limits` apply until the
    /// store is open, and its own from then on. The two must agree on [`Limits::sharded`].
    pub fn new<S: DistLock, F: Future<Output = Result<S>> + Send + 'static>(
        url: &StoreUrl,
        limits: Limits,
        open: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self {
        let opener = Opener {
            server: format!("the {}:// store", url.scheme()),
            open: Box::new(move || open().map_ok(|store| Arc::new(store) as _).boxed()),
        };
        Self::with_opener(opener, limits, url.scope().token_base())
    }

    /// Has the store count as open only once it has passed [`check_marker`].
    #[must_use]
    pub fn checking_marker(self) -> Self {
        let (limits, token_base) = (self.0.expected_limits, self.0.token_base);
        let server = self.0.attempts.dialer().server();
        let open = Box::new(move || {
            let opening = (self.0.attempts.dialer().open)();
            let check = |store| async move { check_marker(&store).await.map(|()| store) };
            opening.and_then(check).boxed()
        });
        Self::with_opener(Opener { server, open }, limits, token_base)
    }

    fn with_opener(opener: Opener, mut expected_limits: Limits, token_base: i64) -> Self {
        expected_limits.provisional = true;
        Self(Arc::new(State {
            opened: OnceLock::new(),
            attempts: ManagedConnection::new(opener, Login::default()),
            expected_limits,
            token_base,
        }))
    }

    fn opened(&self) -> Option<&Arc<dyn DistLock>> {
        self.0.opened.get()
    }

    async fn open(&self) -> Result<&Arc<dyn DistLock>> {
        if let Some(store) = self.opened() {
            return Ok(store);
        }
        // Boxed, to keep the futures of all later requests small.
        let store = Box::pin(self.0.attempts.connect()).await?;
        Ok(self.0.opened.get_or_init(|| (*store).clone()))
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl DistLock for LazyStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        self.open().await?.acquire(claim).await
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        self.open().await?.renew(renewal).await
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        self.open().await?.release(release).await
    }

    fn limits(&self) -> Limits {
        (self.opened()).map_or(self.0.expected_limits, |store| store.limits())
    }

    fn token_base(&self) -> i64 {
        self.0.token_base
    }

    fn identity(&self) -> Option<StoreIdentity> {
        self.opened()?.identity()
    }

    fn for_watchdog(&self, runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        let (callers, runtime) = (self.clone(), runtime.clone());
        let open = move || {
            let (callers, runtime) = (callers.clone(), runtime.clone());
            async move {
                let store = callers.open().await?;
                Ok(store.for_watchdog(&runtime).unwrap_or(store.clone()))
            }
            .boxed()
        };
        let opener = Opener {
            server: self.0.attempts.dialer().server(),
            open: Box::new(open),
        };
        let store = Self::with_opener(opener, self.limits(), self.token_base());
        Some(Arc::new(store))
    }

    async fn ping(&self, name: &Name) -> Result<()> {
        self.open().await?.ping(name).await
    }

    fn reconnect(&self) {
        match self.opened() {
            Some(store) => store.reconnect(),
            None => _ = self.0.attempts.reconnect(),
        }
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        self.open().await?.inspect(name).await
    }

    async fn inspect_many(&self, names: &[Name]) -> Result<Vec<Result<LockStatus>>> {
        self.open().await?.inspect_many(names).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        self.open().await?.list(prefix, cursor).await
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        self.open().await?.evict(name, claim_id).await
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        self.open().await?.warnings().await
    }

    async fn marker(&self) -> Result<Option<Marker>> {
        self.open().await?.marker().await
    }

    async fn add_marker(&self, marker: Marker) -> Result<()> {
        self.open().await?.add_marker(marker).await
    }

    async fn remove_marker(&self) -> Result<()> {
        self.open().await?.remove_marker().await
    }
}

impl fmt::Debug for LazyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LazyStore")
            .field("is_open", &self.opened().is_some())
            .finish_non_exhaustive()
    }
}

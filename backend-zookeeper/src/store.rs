//! The trait, and the thread behind it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{
    Acquired, Claim, LazyStore, Marker, Page, Release, Released, Renewal, Renewed, Scope, StoreUrl,
    Wake, async_trait,
};
use distlock_core::{DistLock, Error, Limits, LockStatus, Name, Result};
use futures_util::FutureExt;
use tokio::runtime::Builder;
use tokio::sync::oneshot;
use zookeeper_client::{Acls, Connector};

use crate::bounds::Bounds;
use crate::claims::Claims;
use crate::connection::Connection;
use crate::context::Context;
use crate::executor::Executor;
use crate::inspect::{Lister, evict, inspect};
use crate::layout::Layout;
use crate::marker;
use crate::options::Options;
use crate::pool::Pool;
use crate::released_locks::ReleasedLocks;
use crate::warnings::warnings;

/// Locks in ZooKeeper 3.6 or later, which Curator's `InterProcessMutex` can share.
///
/// A claim lives in one of the sessions of the store that made it, and only that store can renew or
/// release it. The sessions run on a thread of the store's own, so they outlast a runtime that is
/// blocked or shut down.
pub struct ZooKeeperStore {
    executor: Executor,
    claims: Arc<Claims>,
    lister: Arc<Lister>,
    scope: Scope,
    /// The thread stops when this is dropped.
    _alive: oneshot::Sender<()>,
}

impl ZooKeeperStore {
    /// Connects to `zookeeper://[user:password@]host[:port][,host[:port]...][/chroot]`.
    ///
    /// A [credentials callback](StoreUrl::with_credentials) runs on the store's thread.
    pub async fn connect(url: &StoreUrl) -> Result<Self> {
        Self::start(Options::from_url(url)?.into(), url.scope().clone()).await
    }

    /// Like [`connect`](Self::connect), but only checks the URL now, and connects on first use.
    pub fn connect_lazy(url: &StoreUrl) -> Result<LazyStore> {
        let (options, scope) = (Arc::new(Options::from_url(url)?), url.scope().clone());
        let open = move || Self::start(options.clone(), scope.clone());
        Ok(LazyStore::new(url, Bounds::PROVISIONAL.limits(), open))
    }

    /// Connects with the driver's own settings, such as TLS or SASL, and gives new nodes `acls`.
    ///
    /// `cluster` is the driver's connect string. The store opens sessions and chooses their
    /// timeouts, so `connector` must not name a session to resume.
    pub async fn from_connector(
        connector: Connector,
        cluster: &str,
        acls: Acls<'_>,
        scope: Scope,
    ) -> Result<Self> {
        Self::start(
            Options::from_cluster(connector, cluster, acls)?.into(),
            scope,
        )
        .await
    }

    async fn start(options: Arc<Options>, scope: Scope) -> Result<Self> {
        let layout = Layout::new(&options.chroot, &scope);
        let (alive, dropped) = oneshot::channel();
        let (report, started) = oneshot::channel();
        let thread = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime.block_on(async {
                let opened = open(options, layout).await;
                let started = |claims| (Executor::start(), claims);
                _ = report.send(opened.clone().map(started));
                if let Ok(claims) = opened {
                    claims.sweep_until(dropped).await;
                }
            }),
            Err(error) => _ = report.send(Err(no_thread(error))),
        };
        let builder = std::thread::Builder::new().name("distlock-zookeeper".into());
        builder.spawn(thread).map_err(no_thread)?;
        let (executor, claims) = started.await.map_err(no_thread)??;
        Ok(Self {
            executor,
            claims,
            lister: Arc::default(),
            scope,
            _alive: alive,
        })
    }

    /// Runs a request on the store's thread, to its end even if this call is cancelled.
    async fn run<T, F>(&self, request: impl FnOnce(Arc<Claims>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (sender, outcome) = oneshot::channel();
        let request = request(self.claims.clone());
        self.executor.spawn(request.map(|it| _ = sender.send(it)));
        outcome.await.map_err(no_thread)?
    }

    /// Like [`run`](Self::run), for a request that makes no claim and so can use any session.
    async fn exchange<T, F>(
        &self,
        request: impl FnOnce(Arc<Claims>, Arc<Connection>) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.run(|claims| async move {
            let work = |connection| request(claims.clone(), connection);
            claims.context.pool.exchange(work).await
        })
        .await
    }

    fn wake(&self, claim: &Claim) -> impl Future<Output = Wake> + use<> {
        let (claims, id) = (self.claims.clone(), claim.id());
        let (mut sender, woken) = oneshot::channel();
        self.executor.spawn(async move {
            tokio::select! {
                wake = claims.wait(id) => { _ = sender.send(wake); }
                () = sender.closed() => {}
            }
        });
        async { woken.await.unwrap_or(Wake::Recheck) }
    }
}

async fn open(options: Arc<Options>, layout: Layout) -> Result<Arc<Claims>> {
    Ok(Arc::new(Claims::new(Context {
        pool: Pool::open(options.clone()).await?,
        options,
        layout,
        released_locks: ReleasedLocks::default(),
    })))
}

fn no_thread(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::unavailable("the ZooKeeper store's thread has failed").with_source(cause)
}

fn refuse_min_hold(min_hold: Duration) -> Result<()> {
    if min_hold.is_zero() {
        return Ok(());
    }
    Err(Error::unsupported(
        "ZooKeeper has no minimum hold: a claim cannot outlive its process",
    ))
}

#[async_trait]
impl DistLock for ZooKeeperStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        refuse_min_hold(claim.min_hold())?;
        let sent = claim.clone();
        let acquired = self.run(|claims| async move { claims.acquire(&sent).await });
        Ok(match acquired.await? {
            Acquired::Queued(place) => Acquired::Queued(place.woken_by(self.wake(claim))),
            settled => settled,
        })
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        let renewal = renewal.clone();
        self.run(|claims| async move { claims.renew(&renewal).await })
            .await
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        refuse_min_hold(release.keep_for)?;
        let id = release.claim.id();
        self.run(|claims| async move { claims.release(id).await })
            .await
    }

    fn limits(&self) -> Limits {
        self.claims.context.pool.bounds.limits()
    }

    fn token_base(&self) -> i64 {
        self.scope.token_base()
    }

    async fn ping(&self, _name: &Name) -> Result<()> {
        self.run(|claims| async move { claims.context.pool.ping().await })
            .await
    }

    fn reconnect(&self) {
        // On the store's thread, so that no request starts on a connection while it is given up.
        let claims = self.claims.clone();
        self.executor
            .spawn(async move { claims.context.pool.reconnect() });
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        let mut locks = self.inspect_many(std::slice::from_ref(name)).await?;
        locks.remove(0)
    }

    async fn inspect_many(&self, names: &[Name]) -> Result<Vec<Result<LockStatus>>> {
        let names = names.to_vec();
        self.exchange(|claims, connection| async move {
            inspect(&claims.context, &connection, names).await
        })
        .await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        let (prefix, cursor) = (prefix.to_owned(), cursor.map(str::to_owned));
        let lister = self.lister.clone();
        self.exchange(|claims, connection| async move {
            lister
                .page(&claims.context, &connection, &prefix, cursor.as_deref())
                .await
        })
        .await
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        let (name, claim_id) = (name.clone(), claim_id.to_owned());
        self.exchange(|claims, connection| async move {
            evict(&claims.context, &connection, &name, &claim_id).await
        })
        .await
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        self.run(|claims| async move { Ok(warnings(&claims.context).await) })
            .await
    }

    async fn marker(&self) -> Result<Option<Marker>> {
        self.exchange(|claims, connection| async move {
            marker::read(&claims.context, &connection).await
        })
        .await
    }

    async fn add_marker(&self, marker: Marker) -> Result<()> {
        self.exchange(move |claims, connection| async move {
            marker::add(&claims.context, &connection, marker).await
        })
        .await
    }

    async fn remove_marker(&self) -> Result<()> {
        self.exchange(|claims, connection| async move {
            marker::remove(&claims.context, &connection).await
        })
        .await
    }
}

impl fmt::Debug for ZooKeeperStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = &self.claims.context.options;
        f.debug_struct("ZooKeeperStore")
            .field("servers", &options.servers)
            .field("chroot", &options.chroot)
            .field("scope", &self.scope)
            .finish_non_exhaustive()
    }
}

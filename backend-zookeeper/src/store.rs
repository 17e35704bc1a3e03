//! The trait, and the thread behind it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{
    Acquired, Claim, Page, Release, Released, Renewal, Renewed, Scope, StoreUrl, Wake, async_trait,
};
use distlock_core::{DistLock, Error, Limits, LockStatus, Name, Result};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use zookeeper_client::{Acls, Connector};

use crate::bounds::Bounds;
use crate::claims::Claims;
use crate::entry::Site;
use crate::inspect::{Lister, evict, inspect};
use crate::layout::Layout;
use crate::options::Options;
use crate::pool::Pool;
use crate::vacancies::Vacancies;

const CONNECT_TIMEOUT: Duration = Duration::from_millis(4500);

/// Locks in ZooKeeper 3.6 or later, which Curator's `InterProcessMutex` can share.
///
/// A claim lives in one of the sessions of the store that made it, and only that store can renew or
/// release it. The sessions run on a thread of the store's own, so they outlast a runtime that is
/// blocked or shut down.
pub struct ZooKeeperStore {
    runtime: Handle,
    claims: Arc<Claims>,
    lister: Arc<Lister>,
    scope: Scope,
    /// The thread winds up when this is dropped.
    _alive: oneshot::Sender<()>,
}

impl ZooKeeperStore {
    /// Connects to `zookeeper://[user:password@]host[:port][,host[:port]...][/chroot]`.
    pub async fn connect(url: &StoreUrl) -> Result<Self> {
        Self::start(Options::from_url(url)?, url.scope().clone()).await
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
        Self::start(Options::from_cluster(connector, cluster, acls)?, scope).await
    }

    async fn start(options: Options, scope: Scope) -> Result<Self> {
        let layout = Layout::new(&options.chroot, &scope);
        let (alive, dropped) = oneshot::channel();
        let (report, started) = oneshot::channel();
        let thread = move || match Builder::new_current_thread().enable_time().build() {
            Ok(runtime) => runtime.block_on(async {
                let opened = open(options, layout).await;
                _ = report.send(opened.clone().map(|claims| (Handle::current(), claims)));
                if let Ok(claims) = opened {
                    claims.keep_house(dropped).await;
                }
            }),
            Err(error) => _ = report.send(Err(no_thread(error))),
        };
        let builder = std::thread::Builder::new().name("distlock-zookeeper".into());
        builder.spawn(thread).map_err(no_thread)?;
        let (runtime, claims) = started.await.map_err(no_thread)??;
        Ok(Self {
            runtime,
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
        let task = self.runtime.spawn(request(self.claims.clone()));
        task.await.map_err(no_thread)?
    }

    fn wake(&self, claim: &Claim) -> impl Future<Output = Wake> + use<> {
        let (claims, id) = (self.claims.clone(), claim.id());
        let (mut ring, rung) = oneshot::channel();
        self.runtime.spawn(async move {
            tokio::select! {
                wake = claims.wait(id) => { _ = ring.send(wake); }
                () = ring.closed() => {}
            }
        });
        async { rung.await.unwrap_or(Wake::Recheck) }
    }
}

async fn open(options: Options, layout: Layout) -> Result<Arc<Claims>> {
    let options = Arc::new(options);
    let bounds = tokio::time::timeout(CONNECT_TIMEOUT, Bounds::probe(&options))
        .await
        .map_err(|_| Error::unavailable("no ZooKeeper server answered"))??;
    Ok(Arc::new(Claims::new(Site {
        layout,
        pool: Pool::new(options, bounds),
        vacancies: Vacancies::default(),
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
        self.claims.site.pool.bounds.limits()
    }

    fn token_base(&self) -> i64 {
        self.scope.token_base()
    }

    fn reconnect(&self) {
        self.claims.site.pool.hang_up();
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        let name = name.clone();
        self.run(|claims| async move { inspect(&claims.site, name).await })
            .await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        let (prefix, cursor) = (prefix.to_owned(), cursor.map(str::to_owned));
        let lister = self.lister.clone();
        self.run(
            |claims| async move { lister.page(&claims.site, &prefix, cursor.as_deref()).await },
        )
        .await
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        let (name, claim_id) = (name.clone(), claim_id.to_owned());
        self.run(|claims| async move { evict(&claims.site, &name, &claim_id).await })
            .await
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        let several = self
            .run(|claims| async move { Ok(claims.site.pool.options.servers.are_several().await) });
        let warning = match (self.claims.site.pool.bounds.ensemble, several.await?) {
            (true, false) => Some(
                "The URL names one address for an ensemble: unless it leads to every server, \
                 held locks are lost when that one fails.",
            ),
            (false, true) => Some(
                "The URL names several servers, but one of them runs standalone: \
                 servers that are not one ensemble can each grant the same lock.",
            ),
            _ => None,
        };
        Ok(warning.into_iter().map(str::to_owned).collect())
    }
}

impl fmt::Debug for ZooKeeperStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = &self.claims.site.pool.options;
        f.debug_struct("ZooKeeperStore")
            .field("servers", &options.servers)
            .field("chroot", &options.chroot)
            .field("scope", &self.scope)
            .finish_non_exhaustive()
    }
}

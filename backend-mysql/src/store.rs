//! The trait: acquire, renew and release.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{
    Acquired, Claim, Grant, LazyStore, Login, ManagedConnection, Marker, Page, Poller, Release,
    Released, Renewal, Renewed, Scope, StoreIdentity, StoreUrl, async_trait,
};
use distlock_core::{DistLock, Limits, LockStatus, Name, Result, Token};
use sqlx::mysql::MySqlConnectOptions;
use tokio::runtime::Handle;

use crate::batch::{Batches, Job, PacketCarrier, Step, select};
use crate::connection::MySqlDialer;
use crate::layout::{Change, Namespace, RowKey};
use crate::options::Options;
use crate::read::{Extent, View};
use crate::wake::Waker;
use crate::{inspect, marker, warnings};

/// How many expired rows one request deletes, to keep its statement small.
const MAX_EXPIRED: usize = 500;

/// Locks in the InnoDB tables of one MySQL or MariaDB database.
///
/// ```no_run
/// # use distlock_mysql::MySqlStore;
/// # async fn open() -> distlock_core::Result<()> {
/// let store = MySqlStore::connect(&"mysql://app:secret@localhost/shop".parse()?).await?;
/// # Ok(()) }
/// ```
pub struct MySqlStore {
    batches: Arc<Batches>,
    waker: Waker,
    poller: Arc<Poller<Waker>>,
    scope: Scope,
}

impl MySqlStore {
    /// Connects to a `mysql://` or `mariadb://` URL, and creates the tables if need be.
    pub async fn connect(url: &StoreUrl) -> Result<Self> {
        Self::open(Options::from_url(url)?, url.scope().clone()).await
    }

    /// Like [`connect`](Self::connect), but only checks the URL now, and connects on first use.
    pub fn connect_lazy(url: &StoreUrl) -> Result<LazyStore> {
        let (options, scope) = (Options::from_url(url)?, url.scope().clone());
        let open = move || Self::open(options.clone(), scope.clone());
        Ok(LazyStore::new(url, limits(), open))
    }

    /// Connects with the driver's options, and creates the tables if need be.
    ///
    /// The store opens at most `pool_size` connections, and one more for the watchdog. The options'
    /// TLS mode and their choice of the cleartext plugin are used as they are.
    pub async fn with_options(
        options: MySqlConnectOptions,
        pool_size: NonZeroU32,
        scope: Scope,
    ) -> Result<Self> {
        let options = Options {
            driver: options,
            tls: None,
            login: Login::default(),
            pool_size,
        };
        Self::open(options, scope).await
    }

    async fn open(options: Options, scope: Scope) -> Result<Self> {
        let dialer = MySqlDialer::new(options.driver, options.tls);
        let connection = ManagedConnection::new(dialer, options.login);
        connection.connect().await?;
        let batches = PacketCarrier::batches(connection, Namespace::new(scope.namespace()));
        let waker = Waker::new(&batches, options.pool_size.get() as usize - 1);
        Ok(Self {
            poller: Arc::new(Poller::new(waker.clone(), waker.waiters.clone())),
            batches,
            waker,
            scope,
        })
    }

    fn namespace(&self) -> &Namespace {
        &self.batches.carrier().namespace
    }

    async fn read(&self, step: Option<Step>, name: &Name, extent: Extent) -> Result<Arc<View>> {
        let reads = vec![(name.clone(), extent)];
        let mut done = self.batches.submit(Job { step, reads }).await?;
        done.views.remove(0)
    }

    /// Stores the claim, and reads the head of its queue.
    async fn add(&self, claim: &Claim, expired: Vec<RowKey>) -> Result<Arc<View>> {
        let step = Step::Add {
            claim: claim.clone(),
            expired,
        };
        self.read(Some(step), claim.name(), Extent::Head).await
    }

    /// Takes an acquire from its first answer to its end. Usually that needs no other request.
    async fn finish_acquire(&self, claim: &Claim, mut head: Arc<View>) -> Result<Acquired> {
        loop {
            let view = self.read_enough(claim, head).await?;
            let row = |&id| self.namespace().row(claim.name(), id);
            let expired: Vec<_> = view.expired.iter().take(MAX_EXPIRED).map(row).collect();
            match view.queue.standing(claim.id()) {
                _ if !expired.is_empty() => {}
                Acquired::Granted(Grant { token, .. })
                    if claim.queues() && claim.granted_lease() > claim.waiting_lease() =>
                {
                    let lease = claim.granted_lease();
                    if self.extend(claim, token, lease, None).await? {
                        return Ok(Acquired::Granted(Grant::new(token, lease)));
                    }
                }
                Acquired::Busy if !claim.queues() && would_hold(&view, claim) => {}
                Acquired::Busy => {
                    if let Some(connection) = self.batches.carrier().connection.current() {
                        connection.named_locks.lock().release_later(claim.id());
                    }
                    return Ok(Acquired::Busy);
                }
                answer => {
                    self.waker.listen_for(claim.name(), &view, claim.id());
                    return Ok(self.poller.watch(claim, answer));
                }
            }
            head = self.add(claim, expired).await?;
        }
    }

    /// Reads past the head of the queue, if that does not tell where the claim stands.
    async fn read_enough(&self, claim: &Claim, mut view: Arc<View>) -> Result<Arc<View>> {
        let (name, id) = (claim.name(), claim.id());
        if !view.partial || !matches!(view.queue.standing(id), Acquired::Busy) {
            return Ok(view);
        }
        if !view.may_hide_holders() {
            view = self.read(None, name, Extent::HeadAnd(id)).await?;
        }
        if view.may_hide_holders() {
            view = self.read(None, name, Extent::Whole).await?;
        }
        Ok(view)
    }

    async fn extend(
        &self,
        claim: &Claim,
        token: Token,
        lease: Duration,
        hold_count: Option<u32>,
    ) -> Result<bool> {
        let step = Step::Extend(self.namespace().extend(claim, token, lease, hold_count));
        Ok(self.batches.submit(step.into()).await?.matched)
    }

    async fn remove(&self, name: &Name, change: Change) -> Result<Released> {
        let (id, step) = (change.id, Some(Step::Remove(change)));
        let any_waiter = !self.waker.waiters.is_empty();
        let reads = Vec::from_iter(any_waiter.then(|| (name.clone(), Extent::Head)));
        let done = self.batches.submit(Job { step, reads }).await?;
        self.waker.release_named_lock(id);
        if let Some(Ok(view)) = done.views.first() {
            self.waker.wake_and_listen([(name, view)]);
        }
        Ok(if done.matched {
            Released::Removed
        } else {
            Released::Gone
        })
    }
}

/// Whether a claim that was not stored would hold now, as when an expired row was in its way.
fn would_hold(view: &View, claim: &Claim) -> bool {
    let answer = (view.queue.clone()).acquire(claim, || Token::new(i64::MAX));
    matches!(answer, Acquired::Granted(_))
}

fn limits() -> Limits {
    Limits::full(Duration::from_secs(1)).with_tickets()
}

#[async_trait]
impl DistLock for MySqlStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let head = self.add(claim, Vec::new()).await?;
        // The claim may be stored now, whatever becomes of a later request.
        (self.finish_acquire(claim, head).await).map_err(|error| error.with_unsent(false))
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        let (claim, hold_count) = (&renewal.claim, Some(renewal.hold_count));
        if claim.is_from_ticket() {
            // Another process may release the claim, and could not release a named lock of ours.
            self.waker.release_named_lock(claim.id());
        }
        let extended = self.extend(claim, renewal.token, claim.lease(), hold_count);
        Ok(if extended.await? {
            Renewed::ValidFor(claim.lease())
        } else {
            Renewed::Gone
        })
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        let change = self.namespace().release(release);
        self.remove(release.claim.name(), change).await
    }

    fn limits(&self) -> Limits {
        limits()
    }

    fn token_base(&self) -> i64 {
        self.scope.token_base()
    }

    fn identity(&self) -> Option<StoreIdentity> {
        let address = self.batches.carrier().connection.dialer().address();
        let namespace = self.scope.namespace();
        Some(StoreIdentity::new("MySQL", namespace, [address]))
    }

    fn for_watchdog(&self, _runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        let connection = self.batches.carrier().connection.fork();
        Some(Arc::new(Self {
            batches: PacketCarrier::batches(connection, self.namespace().clone()),
            waker: self.waker.clone(),
            poller: self.poller.clone(),
            scope: self.scope.clone(),
        }))
    }

    async fn ping(&self, _name: &Name) -> Result<()> {
        select(&self.batches, "DO 0").await.map(drop)
    }

    fn reconnect(&self) {
        if self.batches.carrier().connection.reconnect() {
            self.waker.close_idle_connections();
        }
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        let mut locks = inspect::describe(&self.batches, vec![name.clone()]).await?;
        locks.remove(0)
    }

    async fn inspect_many(&self, names: &[Name]) -> Result<Vec<Result<LockStatus>>> {
        inspect::describe(&self.batches, names.to_vec()).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        inspect::list(&self.batches, prefix, cursor).await
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        let Ok(id) = claim_id.parse() else {
            return Ok(Released::Gone);
        };
        self.remove(name, self.namespace().delete(name, id)).await
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        warnings::warnings(&self.batches).await
    }

    async fn marker(&self) -> Result<Option<Marker>> {
        marker::read(&self.batches).await
    }

    async fn add_marker(&self, marker: Marker) -> Result<()> {
        marker::add(&self.batches, marker).await
    }

    async fn remove_marker(&self) -> Result<()> {
        marker::remove(&self.batches).await
    }
}

impl fmt::Debug for MySqlStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MySqlStore")
            .field("scope", &self.scope)
            .finish_non_exhaustive()
    }
}

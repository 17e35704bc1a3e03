//! The trait.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{
    Acquired, Claim, ClaimId, Grant, Page, Poller, Release, Released, Renewal, Renewed, Scope,
    StoreIdentity, StoreUrl, async_trait,
};
use distlock_core::{DistLock, Limits, LockStatus, Name, Result, Token};
use sqlx::mysql::MySqlConnectOptions;
use tokio::runtime::Handle;

use crate::batch::{Courier, Job, Line, Step};
use crate::connection::Server;
use crate::layout::{Namespace, RowKey};
use crate::read::{Extent, View};
use crate::wake::Waker;
use crate::{inspect, options};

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
    line: Arc<Line>,
    waker: Waker,
    poller: Arc<Poller<Waker>>,
    scope: Scope,
}

impl MySqlStore {
    /// Connects to a `mysql://` or `mariadb://` URL, and creates the tables if need be.
    pub async fn connect(url: &StoreUrl) -> Result<Self> {
        let (options, pool_size) = options::from_url(url)?;
        Self::with_options(options, pool_size, url.scope().clone()).await
    }

    /// Connects with the driver's options, and creates the tables if need be.
    ///
    /// The store opens at most `pool_size` connections, and one more for the watchdog. The options'
    /// TLS mode is used as it is.
    pub async fn with_options(
        options: MySqlConnectOptions,
        pool_size: NonZeroU32,
        scope: Scope,
    ) -> Result<Self> {
        let server = Arc::new(Server::new(options));
        let line = Courier::line(server, Namespace::new(scope.namespace()));
        line.submit(Job::default()).await?;
        let waker = Waker::new(line.clone(), pool_size.get() as usize - 1);
        Ok(Self {
            poller: Arc::new(Poller::new(waker.clone(), waker.waiters.clone())),
            line,
            waker,
            scope,
        })
    }

    fn namespace(&self) -> &Namespace {
        &self.line.carrier().namespace
    }

    async fn read(&self, step: Option<Step>, name: &Name, extent: Extent) -> Result<Arc<View>> {
        let reads = vec![(name.clone(), extent)];
        let mut done = self.line.submit(Job { step, reads }).await?;
        done.views.remove(0)
    }

    /// Stores the claim, and reads enough of its queue to tell where it stands.
    async fn add(&self, claim: &Claim, expired: Vec<RowKey>) -> Result<Arc<View>> {
        let (name, id) = (claim.name(), claim.id());
        let step = Step::Add {
            claim: claim.clone(),
            expired,
        };
        let mut view = self.read(Some(step), name, Extent::Head).await?;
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
        let step = Some(Step::Change {
            row: (claim.name().clone(), claim.id()),
            sql: self.namespace().extend(claim, token, lease, hold_count),
        });
        let reads = Vec::new();
        Ok(self.line.submit(Job { step, reads }).await?.matched)
    }

    async fn remove(&self, name: &Name, id: ClaimId, sql: String) -> Result<Released> {
        let row = (name.clone(), id);
        let step = Some(Step::Remove { row, sql });
        let any_waiter = !self.waker.waiters.is_empty();
        let reads = Vec::from_iter(any_waiter.then(|| (name.clone(), Extent::Head)));
        let done = self.line.submit(Job { step, reads }).await?;
        self.waker.ring_bell_of(id);
        if let Some(Ok(view)) = done.views.first() {
            self.waker.notice([(name, view)]);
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

#[async_trait]
impl DistLock for MySqlStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let mut expired = Vec::new();
        loop {
            let view = self.add(claim, std::mem::take(&mut expired)).await?;
            let row = |&id| self.namespace().row(claim.name(), id);
            expired.extend(view.expired.iter().take(MAX_EXPIRED).map(row));
            if !expired.is_empty() {
                continue;
            }
            match view.queue.standing(claim.id()) {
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
                    self.line.carrier().bells.ring_later(claim.id());
                    return Ok(Acquired::Busy);
                }
                answer => {
                    (self.waker).listen_for_turn(claim.name(), &view, claim.id());
                    return Ok(self.poller.watch(claim, answer));
                }
            }
        }
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        let (claim, hold_count) = (&renewal.claim, Some(renewal.hold_count));
        if claim.is_from_ticket() {
            // Another process may release the claim, and could not let go of a bell that we hold.
            self.waker.ring_bell_of(claim.id());
        }
        let extended = self.extend(claim, renewal.token, claim.lease(), hold_count);
        Ok(if extended.await? {
            Renewed::ValidFor(claim.lease())
        } else {
            Renewed::Gone
        })
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        let (claim, sql) = (&release.claim, self.namespace().release(release));
        self.remove(claim.name(), claim.id(), sql).await
    }

    fn limits(&self) -> Limits {
        Limits::full(Duration::from_secs(1)).with_tickets()
    }

    fn token_base(&self) -> i64 {
        self.scope.token_base()
    }

    fn identity(&self) -> Option<StoreIdentity> {
        let address = self.line.carrier().server.address();
        Some(StoreIdentity::new(
            "MySQL",
            self.scope.namespace(),
            [address],
        ))
    }

    fn for_watchdog(&self, _runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        let server = self.line.carrier().server.clone();
        Some(Arc::new(Self {
            line: Courier::line(server, self.namespace().clone()),
            waker: self.waker.clone(),
            poller: self.poller.clone(),
            scope: self.scope.clone(),
        }))
    }

    fn reconnect(&self) {
        if self.line.carrier().progress.is_stalled() {
            self.line.abort();
            self.line.carrier().hang_up();
            self.waker.hang_up();
        }
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        let mut locks = inspect::describe(&self.line, vec![name.clone()]).await?;
        locks.remove(0)
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        inspect::list(&self.line, prefix, cursor).await
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        let Ok(id) = claim_id.parse() else {
            return Ok(Released::Gone);
        };
        let sql = self.namespace().delete(name, id);
        self.remove(name, id, sql).await
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        inspect::warnings(&self.line).await
    }
}

impl fmt::Debug for MySqlStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MySqlStore")
            .field("scope", &self.scope)
            .finish_non_exhaustive()
    }
}

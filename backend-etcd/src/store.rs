//! [`EtcdStore`], and its side of the [`DistLock`] trait.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::backend::{
    Acquired, Claim, Page, Priority, Progress, Redial, Release, Released, Renewal, Renewed, Scope,
    StoreIdentity, StoreUrl, async_trait,
};
use distlock_core::{DistLock, Error, ErrorKind, Limits, LockStatus, Name, Result};
use etcd_client::{ConnectOptions, TxnOp, TxnOpResponse};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::acquire::Attempt;
use crate::batch::Write;
use crate::connection::{Connection, Members};
use crate::error::{bad_reply, is_stale_login};
use crate::layout::Layout;
use crate::lease::{LEAST_LEASE, Leases, SLACK, Term};
use crate::options::Options;
use crate::seats::{Found, Seats};
use crate::txn::ClaimKey;
use crate::wake::Waits;
use crate::{inspect, ticket};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// The lease of most claims. One is granted on connecting, so that the first claim need not wait.
const USUAL_LEASE: Duration = Duration::from_secs(30);

/// Locks in etcd 3.4 or later, shared with `etcdctl lock` and Go's `concurrency.Mutex`.
///
/// `distlock::connect` makes one from a URL. To configure the driver yourself:
///
/// ```no_run
/// use distlock_core::{Client, backend::Scope};
/// use distlock_etcd::EtcdStore;
/// use etcd_client::ConnectOptions;
///
/// # async fn example(password: &str) -> distlock_core::Result<()> {
/// let options = ConnectOptions::new().with_user("billing", password);
/// let scope = Scope::default().with_namespace("billing")?;
/// let store = EtcdStore::with_options(["etcd1:2379", "etcd2:2379"], options, scope).await?;
/// let locks = Client::new(store)?;
/// # Ok(()) }
/// ```
pub struct EtcdStore {
    members: Members,
    connection: Redial<Connection>,
    progress: Progress,
    given_up: Notify,
    leases: Leases,
    seats: Arc<Seats>,
    waits: Waits,
    layout: Layout,
    scope: Scope,
}

impl EtcdStore {
    /// Connects to the cluster that an `etcd://` or `etcds://` URL names.
    ///
    /// Fails if no member can serve, or the login is refused. Cancelling it leaves nothing behind.
    pub async fn connect(url: &StoreUrl) -> Result<Self> {
        Self::open(Options::from_url(url)?, url.scope().clone()).await
    }

    /// Like [`connect`](Self::connect), with the endpoints and options that the driver takes.
    ///
    /// The driver's options to require a leader and to refresh expired logins are always set.
    pub async fn with_options(
        endpoints: impl IntoIterator<Item = impl Into<String>>,
        options: ConnectOptions,
        scope: Scope,
    ) -> Result<Self> {
        let options = Options {
            endpoints: endpoints.into_iter().map(Into::into).collect(),
            driver: options,
            key_prefix: String::new(),
        };
        Self::open(options, scope).await
    }

    async fn open(options: Options, scope: Scope) -> Result<Self> {
        let layout = Layout::new(&options.key_prefix, scope.namespace());
        let members = Members::new(options.endpoints, options.driver);
        let store = Self::new(members, layout, scope);
        let dial = store.connection.get(|| store.members.dial());
        let connection = timeout(CONNECT_TIMEOUT, dial).await.map_err(|_| {
            Error::unavailable(format!("no etcd member answered in {CONNECT_TIMEOUT:?}"))
        })??;
        store.leases.grant_ahead(&connection, USUAL_LEASE);
        Ok(store)
    }

    fn new(members: Members, layout: Layout, scope: Scope) -> Self {
        Self {
            members,
            connection: Redial::default(),
            progress: Progress::default(),
            given_up: Notify::new(),
            leases: Leases::default(),
            seats: Arc::default(),
            waits: Waits::default(),
            layout,
            scope,
        }
    }

    /// Runs `work` until it ends or the connection is given up. A member that fails it is left.
    async fn exchange<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl Fn(Arc<Connection>) -> F,
    ) -> Result<T> {
        let given_up = self.given_up.notified();
        let dial = || {
            self.progress.allow_for_dialing();
            Box::pin(self.members.redial())
        };
        let exchange = self.progress.track(async {
            loop {
                let connection = self
                    .connection
                    .get(dial)
                    .await
                    .map_err(|error| error.with_unsent(true))?;
                match work(connection.clone()).await {
                    Err(error) if is_stale_login(&error) => self.connection.discard(&connection),
                    Err(error) if error.kind() == ErrorKind::Unavailable => {
                        self.connection.discard(&connection);
                        self.leases.forget();
                        return Err(error);
                    }
                    outcome => return outcome,
                }
            }
        });
        tokio::select! {
            biased;
            outcome = exchange => outcome,
            () = given_up => Err(Error::unavailable("the connection was given up")),
        }
    }

    /// The key for one request, whose answer must be told to [`Self::after_answer`].
    fn key_of<'a>(&self, claim: &'a Claim) -> ClaimKey<'a> {
        let (seat, token) = self.seats.before_request(claim);
        ClaimKey {
            claim,
            key: self.layout.key(claim.name(), seat),
            prefix: self.layout.prefix(claim.name()),
            token,
        }
    }

    fn after_answer(&self, claim: &Claim, found: Found) {
        if matches!(found, Found::Nothing) {
            self.leases.vacate(claim.id());
        }
        self.seats.after_answer(claim, found);
    }
}

/// Changes a claim that is stored, and says whether it was found.
async fn change(
    connection: &Connection,
    op: TxnOp,
    own: ClaimKey<'_>,
    priority: Priority,
) -> Result<bool> {
    let write = Write {
        key: own.key,
        op,
        may_create: false,
        priority,
    };
    match connection.write(own.prefix, write).await? {
        TxnOpResponse::Txn(txn) => Ok(txn.succeeded()),
        TxnOpResponse::Delete(deletion) => Ok(deletion.deleted() > 0),
        _ => Err(bad_reply()),
    }
}

#[async_trait]
impl DistLock for EtcdStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let start = Instant::now();
        self.exchange(|connection| async move {
            let attempt = Attempt {
                connection: &connection,
                leases: &self.leases,
                waits: &self.waits,
                own: self.key_of(claim),
                start,
            };
            let acquired = attempt.run().await?;
            let found = match &acquired {
                Acquired::Granted(grant) => Found::Token(grant.token.get()),
                Acquired::Queued(place) => Found::Token(place.token.get()),
                // It may be there still, for its minimum hold.
                _ if attempt.own.token.is_some() => Found::NoNews,
                _ => Found::Nothing,
            };
            self.after_answer(claim, found);
            Ok(acquired)
        })
        .await
        // It takes several exchanges, and one before the failed one may have stored the claim.
        .map_err(|error| error.with_unsent(false))
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        let (start, claim) = (Instant::now(), &renewal.claim);
        self.exchange(|connection| async move {
            if claim.is_from_ticket() {
                return ticket::renew(&connection, &self.layout, renewal).await;
            }
            let term = Term::renewing(claim, claim.lease());
            let lease = self
                .leases
                .get(&connection, claim.id(), term, start)
                .await?;
            let own = self.key_of(claim);
            let found = change(
                &connection,
                own.renew(renewal, lease),
                own,
                Priority::Renewal,
            )
            .await?;
            self.after_answer(claim, Found::NoNews);
            Ok(match found {
                true => Renewed::ValidFor(lease.left_at(start)),
                false => Renewed::Gone,
            })
        })
        .await
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        let start = Instant::now();
        self.exchange(|connection| async move {
            if release.claim.is_from_ticket() {
                return ticket::release(&connection, &self.layout, release).await;
            }
            let own = self.key_of(&release.claim);
            let op = if release.keep_for.is_zero() {
                TxnOp::delete(own.key.clone(), None)
            } else {
                let term = Term::whole(release.keep_for);
                let lease = self.leases.get(&connection, own.claim.id(), term, start);
                own.release_later(lease.await?)
            };
            let was_stored = change(&connection, op, own, Priority::Release).await?;
            let found = match was_stored && !release.keep_for.is_zero() {
                true => Found::NoNews,
                false => Found::Nothing,
            };
            self.after_answer(&release.claim, found);
            Ok(match was_stored {
                true => Released::Removed,
                false => Released::Gone,
            })
        })
        .await
    }

    fn limits(&self) -> Limits {
        let mut limits = Limits::full(SLACK).with_tickets();
        limits.least_lease = LEAST_LEASE;
        limits
    }

    fn token_base(&self) -> i64 {
        self.scope.token_base()
    }

    fn identity(&self) -> Option<StoreIdentity> {
        let root = self.layout.root();
        let addresses = (self.members.addresses()).map(|member| format!("{member} {root}"));
        Some(StoreIdentity::new(
            "etcd",
            self.scope.namespace(),
            addresses,
        ))
    }

    fn for_watchdog(&self, _runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        let twin = Self {
            seats: self.seats.clone(),
            ..Self::new(self.members.fork(), self.layout.clone(), self.scope.clone())
        };
        Some(Arc::new(twin))
    }

    fn reconnect(&self) {
        if self.progress.is_stalled() {
            self.progress.give_up();
            self.connection.reset();
            self.given_up.notify_waiters();
        }
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        self.exchange(|connection| async move {
            let statuses = inspect::statuses(&connection, &self.layout, vec![name.clone()]);
            statuses.await?.pop().ok_or_else(bad_reply)
        })
        .await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        self.exchange(|connection| async move {
            inspect::list(&connection, &self.layout, prefix, cursor).await
        })
        .await
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        self.exchange(|connection| async move {
            inspect::evict(&connection, &self.layout.prefix(name), claim_id).await
        })
        .await
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        self.exchange(|connection| async move { inspect::warnings(&connection).await })
            .await
    }
}

impl fmt::Debug for EtcdStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EtcdStore")
            .field("scope", &self.scope)
            .finish_non_exhaustive()
    }
}

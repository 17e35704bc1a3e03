//! [`EtcdStore`], and its side of the [`DistLock`] trait.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use distlock_core::backend::{
    Acquired, Claim, LazyStore, Login, ManagedConnection, Marker, Page, Priority, Release,
    Released, Renewal, Renewed, Scope, StoreIdentity, StoreUrl, async_trait,
};
use distlock_core::{DistLock, ErrorKind, Limits, LockStatus, Name, Result};
use etcd_client::{ConnectOptions, TxnOp, TxnOpResponse};
use futures_util::TryFutureExt;
use tokio::runtime::Handle;

use crate::acquire::Attempt;
use crate::batch::Write;
use crate::connection::{self, Connection, EtcdDialer, Settings};
use crate::error::bad_reply;
use crate::layout::Layout;
use crate::lease::{LEAST_LEASE, Leases, Lifetime, SLACK};
use crate::options::Options;
use crate::suffixes::{Found, Suffixes};
use crate::txn::ClaimKey;
use crate::wake::WatchedLocks;
use crate::{channel, inspect, marker, ticket, warnings, watch};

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
    connection: ManagedConnection<EtcdDialer>,
    login: Login,
    leases: Leases,
    suffixes: Arc<Suffixes>,
    watched: WatchedLocks,
    layout: Layout,
    scope: Scope,
}

impl EtcdStore {
    /// Connects to the cluster that an `etcd://` or `etcds://` URL names.
    ///
    /// Fails if no member can serve, or the login is refused. Cancelling it leaves nothing behind.
    pub async fn connect(url: &StoreUrl) -> Result<Self> {
        Self::open_at(checked_options(url)?, url.scope().clone()).await
    }

    /// Like [`connect`](Self::connect), but only checks the URL now, and connects on first use.
    pub fn connect_lazy(url: &StoreUrl) -> Result<LazyStore> {
        let (options, scope) = (checked_options(url)?, url.scope().clone());
        let open = move || Self::open_at(options.clone(), scope.clone());
        Ok(LazyStore::new(url, limits(), open))
    }

    async fn open_at(options: Options, scope: Scope) -> Result<Self> {
        let dialer = EtcdDialer::new(options.endpoints, Settings::Url { tls: options.tls });
        let layout = Layout::new(&options.key_prefix, scope.namespace());
        let store = Self::new(dialer, options.login, layout, scope);
        store.open().await
    }

    /// Like [`connect`](Self::connect), with the endpoints and options that the driver takes.
    ///
    /// The store always requires a leader, and logs in again when a login expires. The password and
    /// the certificates stay as given, and of a name's addresses the driver takes the first that
    /// accepts a connection.
    pub async fn with_options(
        endpoints: impl IntoIterator<Item = impl Into<String>>,
        options: ConnectOptions,
        scope: Scope,
    ) -> Result<Self> {
        let endpoints = endpoints.into_iter().map(Into::into).collect();
        let dialer = EtcdDialer::new(endpoints, Settings::Driver(Box::new(options)));
        let layout = Layout::new("", scope.namespace());
        let store = Self::new(dialer, Login::default(), layout, scope);
        store.open().await
    }

    fn new(dialer: EtcdDialer, login: Login, layout: Layout, scope: Scope) -> Self {
        Self {
            connection: ManagedConnection::new(dialer, login.clone()),
            login,
            leases: Leases::default(),
            suffixes: Arc::default(),
            watched: WatchedLocks::default(),
            layout,
            scope,
        }
    }

    async fn open(self) -> Result<Self> {
        let connection = self.connection.connect().await?;
        self.leases.grant_ahead(&connection, USUAL_LEASE);
        Ok(self)
    }

    async fn exchange<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl Fn(Arc<Connection>) -> F,
    ) -> Result<T> {
        connection::exchange(&self.connection, |connection| {
            work(connection).inspect_err(|error| {
                if error.kind() == ErrorKind::Unavailable {
                    self.leases.forget();
                }
            })
        })
        .await
    }

    /// The key for one request, whose answer must be told to [`Self::after_answer`].
    fn key_of<'a>(&self, claim: &'a Claim) -> ClaimKey<'a> {
        let (suffix, token) = self.suffixes.before_request(claim);
        ClaimKey {
            claim,
            key: self.layout.key(claim.name(), suffix),
            prefix: self.layout.prefix(claim.name()),
            token,
        }
    }

    fn after_answer(&self, claim: &Claim, found: Found) {
        if matches!(found, Found::Nothing) {
            self.leases.remove_claim(claim.id());
        }
        self.suffixes.after_answer(claim, found);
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

fn checked_options(url: &StoreUrl) -> Result<Options> {
    let options = Options::from_url(url)?;
    options.tls.iter().try_for_each(channel::check_identity)?;
    Ok(options)
}

fn limits() -> Limits {
    let mut limits = Limits::full(SLACK).with_tickets();
    limits.least_lease = LEAST_LEASE;
    limits
}

#[async_trait]
impl DistLock for EtcdStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let (start, has_begun) = (Instant::now(), &AtomicBool::new(false));
        self.exchange(|connection| async move {
            has_begun.store(true, Ordering::Relaxed);
            let attempt = Attempt {
                connection: &connection,
                leases: &self.leases,
                watched: &self.watched,
                own: self.key_of(claim),
                start,
            };
            let acquired = attempt.run().await?;
            let found = match &acquired {
                Acquired::Granted(grant) => Found::Token(grant.token.get()),
                Acquired::Queued(place) => Found::Token(place.token.get()),
                // It may be there still, for its minimum hold.
                _ if attempt.own.token.is_some() => Found::Unchanged,
                _ => Found::Nothing,
            };
            self.after_answer(claim, found);
            Ok(acquired)
        })
        .await
        .map_err(|error| match has_begun.load(Ordering::Relaxed) {
            // A request before the dial that failed may have stored the claim.
            true => error.with_unsent(false),
            false => error,
        })
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        let (start, claim) = (Instant::now(), &renewal.claim);
        self.exchange(|connection| async move {
            if claim.is_from_ticket() {
                // Boxed, to keep the futures of all other renewals small.
                return Box::pin(ticket::renew(&connection, &self.layout, renewal)).await;
            }
            let lifetime = Lifetime::renewing(claim, claim.lease());
            let lease = self
                .leases
                .get(&connection, claim.id(), lifetime, start)
                .await?;
            let own = self.key_of(claim);
            let found = change(
                &connection,
                own.renew(renewal, lease),
                own,
                Priority::Renewal,
            )
            .await?;
            self.after_answer(claim, Found::Unchanged);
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
                return Box::pin(ticket::release(&connection, &self.layout, release)).await;
            }
            let own = self.key_of(&release.claim);
            let op = if release.keep_for.is_zero() {
                TxnOp::delete(own.key.clone(), None)
            } else {
                let lifetime = Lifetime::whole(release.keep_for);
                let lease = self
                    .leases
                    .get(&connection, own.claim.id(), lifetime, start);
                own.release_later(lease.await?)
            };
            let was_stored = change(&connection, op, own, Priority::Release).await?;
            let found = match was_stored && !release.keep_for.is_zero() {
                true => Found::Unchanged,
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
        limits()
    }

    fn token_base(&self) -> i64 {
        self.scope.token_base()
    }

    fn identity(&self) -> Option<StoreIdentity> {
        let root = self.layout.root();
        let addresses = self
            .connection
            .dialer()
            .addresses()
            .map(|member| format!("{member} {root}"));
        Some(StoreIdentity::new(
            "etcd",
            self.scope.namespace(),
            addresses,
        ))
    }

    fn for_watchdog(&self, _runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        // A dialer of its own, so that each connection moves on from the member that failed it.
        let (dialer, login) = (self.connection.dialer().fork(), self.login.clone());
        Some(Arc::new(Self {
            suffixes: self.suffixes.clone(),
            ..Self::new(dialer, login, self.layout.clone(), self.scope.clone())
        }))
    }

    async fn ping(&self, name: &Name) -> Result<()> {
        if self.connection.current().is_none() {
            // A dial ends with a round trip of its own.
            return self.connection.connect().await.map(drop);
        }
        let key = &self.layout.prefix(name);
        self.exchange(|connection| async move { watch::probe(&connection.client, key).await })
            .await
    }

    fn reconnect(&self) {
        self.connection.reconnect();
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        self.exchange(|connection| async move {
            let statuses = inspect::statuses(&connection, &self.layout, vec![name.clone()]);
            statuses.await?.pop().ok_or_else(bad_reply)
        })
        .await
    }

    async fn inspect_many(&self, names: &[Name]) -> Result<Vec<Result<LockStatus>>> {
        self.exchange(|connection| async move {
            inspect::without_leases(&connection, &self.layout, names).await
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
        self.exchange(|connection| async move { warnings::warnings(&connection).await })
            .await
    }

    async fn marker(&self) -> Result<Option<Marker>> {
        self.exchange(|connection| async move { marker::read(&connection, &self.layout).await })
            .await
    }

    async fn add_marker(&self, marker: Marker) -> Result<()> {
        self.exchange(
            |connection| async move { marker::add(&connection, &self.layout, marker).await },
        )
        .await
    }

    async fn remove_marker(&self) -> Result<()> {
        self.exchange(|connection| async move { marker::remove(&connection, &self.layout).await })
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

//! The trait: acquire, renew and release.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{
    Acquired, Claim, Grant, LazyStore, Login, ManagedConnection, Marker, Page, Place, Poller,
    Release, Released, Renewal, Renewed, Scope, StoreIdentity, StoreUrl, async_trait,
};
use distlock_core::{DistLock, Limits, LockStatus, Name, Result};
use futures_util::FutureExt;
use sqlx::postgres::PgConnectOptions;
use tokio::runtime::Handle;

use crate::batch::{Batches, Recipients, TransactionCarrier, select, write};
use crate::connection::PostgresDialer;
use crate::error::not_understood;
use crate::layout::{Namespace, Outcome, Schema, Write};
use crate::options::Options;
use crate::wake::Waker;
use crate::{inspect, marker, warnings};

pub(crate) const KIND: &str = "PostgreSQL";

/// The longest between the tries of a waiter that only a fence keeps out.
const RETRY_BEHIND_A_FENCE: Duration = Duration::from_millis(250);

/// Locks in the tables of one PostgreSQL database, reached directly or through a pooler.
///
/// ```no_run
/// # use distlock_postgres::PostgresStore;
/// # async fn open() -> distlock_core::Result<()> {
/// let store = PostgresStore::connect(&"postgres://app:secret@localhost/shop".parse()?).await?;
/// # Ok(()) }
/// ```
pub struct PostgresStore {
    batches: Arc<Batches>,
    waker: Waker,
    poller: Arc<Poller<Waker>>,
    scope: Scope,
}

impl PostgresStore {
    /// Connects to a `postgres://` or `postgresql://` URL, and creates the tables if need be.
    pub async fn connect(url: &StoreUrl) -> Result<Self> {
        Self::open(Options::from_url(url)?, url.scope().clone()).await
    }

    /// Like [`connect`](Self::connect), but only checks the URL now, and connects on first use.
    pub fn connect_lazy(url: &StoreUrl) -> Result<LazyStore> {
        let (options, scope) = (Options::from_url(url)?, url.scope().clone());
        let open = move || Self::open(options.clone(), scope.clone());
        Ok(LazyStore::new(url, limits(), open))
    }

    /// Connects with the driver's options, and creates the tables in `schema` if need be.
    ///
    /// The options' TLS mode is used as it is.
    pub async fn with_options(
        options: PgConnectOptions,
        schema: &str,
        scope: Scope,
    ) -> Result<Self> {
        let options = Options {
            servers: vec![options],
            tls: None,
            login: Login::default(),
            schema: Schema::new(schema)?,
        };
        Self::open(options, scope).await
    }

    async fn open(options: Options, scope: Scope) -> Result<Self> {
        let dialer = PostgresDialer::new(options.servers, options.tls, options.schema);
        let connection = ManagedConnection::new(dialer, options.login.clone());
        connection.connect().await?;
        let (namespace, recipients) = (Namespace::new(scope.namespace()), Recipients::default());
        let waiting = recipients.waiting.clone();
        let batches = TransactionCarrier::batches(connection, namespace, recipients);
        let waker = Waker::new(batches.clone(), options.login);
        Ok(Self {
            poller: Arc::new(Poller::new(waker.clone(), waiting)),
            batches,
            waker,
            scope,
        })
    }

    async fn remove(&self, request: Write) -> Result<Released> {
        Ok(match write(&self.batches, request).await? {
            Outcome::Done => Released::Removed,
            _ => Released::Gone,
        })
    }
}

fn limits() -> Limits {
    Limits::full(Duration::from_secs(1)).with_tickets()
}

#[async_trait]
impl DistLock for PostgresStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let recipients = &self.batches.carrier().recipients;
        let mut early_wake = recipients.asking.register(claim);
        let queued = |token| Place::new(token, claim.waiting_lease());
        Ok(
            match write(&self.batches, Write::Acquire(claim.clone())).await? {
                Outcome::Granted(token) => {
                    Acquired::Granted(Grant::new(token, claim.granted_lease()))
                }
                Outcome::Queued(token) => {
                    let answer = self.poller.watch(claim, Acquired::Queued(queued(token)));
                    self.waker.note_queued(claim.id());
                    if let Some(wake) = (&mut early_wake).now_or_never() {
                        recipients.waiting.wake(claim.id(), wake);
                    }
                    answer
                }
                // Nothing announces the end of a fence, and a poll cannot see one.
                Outcome::Fenced(token) => {
                    Acquired::Queued(queued(token).recheck_in(RETRY_BEHIND_A_FENCE))
                }
                Outcome::Busy => Acquired::Busy,
                _ => return Err(not_understood()),
            },
        )
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        Ok(
            match write(&self.batches, Write::Renew(renewal.clone())).await? {
                Outcome::Done => Renewed::ValidFor(renewal.claim.lease()),
                _ => Renewed::Gone,
            },
        )
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        self.remove(Write::Release(release.clone())).await
    }

    fn limits(&self) -> Limits {
        limits()
    }

    fn token_base(&self) -> i64 {
        self.scope.token_base()
    }

    fn identity(&self) -> Option<StoreIdentity> {
        let dialer = self.batches.carrier().connection.dialer();
        let schema = dialer.schema.name();
        let addresses = dialer
            .addresses()
            .map(|address| format!("{address}/{schema}"));
        Some(StoreIdentity::new(KIND, self.scope.namespace(), addresses).with_schema(schema))
    }

    fn for_watchdog(&self, _runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        let carrier = self.batches.carrier();
        let (namespace, recipients) = (carrier.namespace.clone(), carrier.recipients.clone());
        Some(Arc::new(Self {
            batches: TransactionCarrier::batches(carrier.connection.fork(), namespace, recipients),
            waker: self.waker.clone(),
            poller: self.poller.clone(),
            scope: self.scope.clone(),
        }))
    }

    async fn ping(&self, _name: &Name) -> Result<()> {
        select(&self.batches, "SELECT").await.map(drop)
    }

    fn reconnect(&self) {
        if self.batches.carrier().connection.reconnect() {
            self.waker.stop_listening();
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
        match claim_id.parse() {
            Ok(id) => self.remove(Write::Evict(name.clone(), id)).await,
            Err(_) => Ok(Released::Gone),
        }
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

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore")
            .field("scope", &self.scope)
            .finish_non_exhaustive()
    }
}

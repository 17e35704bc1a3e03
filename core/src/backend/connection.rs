//! One connection to a server: opened on first use, shared, and replaced when it fails.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::progress::Progress;
use super::{Credentials, Login};
use crate::{Error, ErrorKind, Result};

/// The longest that a dial may take. It is below the client's default timeout, so that a caller
/// hears why the dial failed before its own time runs out.
pub const DIAL_TIMEOUT: Duration = Duration::from_millis(4500);

/// Opens connections for a [`ManagedConnection`]. This is the part that a backend writes.
#[async_trait]
pub trait Dialer: Send + Sync + 'static {
    /// An open connection. Dropping it closes it.
    type Connection: Send + Sync + 'static;

    /// What is dialled, for errors: `Redis at cache:6379`. It must hold no password.
    fn server(&self) -> String;

    /// Connects, logs in, and checks that the server is fit for locks.
    ///
    /// It needs no time limit of its own, and may be cancelled. Read certificate files here, so
    /// that each login uses the latest.
    async fn dial(&self, credentials: Credentials) -> Result<Self::Connection>;

    /// Whether a connection can still be used, for drivers that know without asking the server.
    fn is_open(&self, _connection: &Self::Connection) -> bool {
        true
    }

    /// Whether a connection is to be replaced after an exchange on it failed with `error`.
    fn is_broken_by(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::Unavailable
    }
}

/// A connection that dials, dials again and notices silence, so that a backend need not.
///
/// Send every request through [`exchange`](Self::exchange), and call [`reconnect`](Self::reconnect)
/// from [`DistLock::reconnect`](super::DistLock::reconnect). Callers share one connection, and one
/// attempt to open it. Each attempt fetches the credentials again.
///
/// ```
/// use distlock_core::backend::{Credentials, Dialer, Login, ManagedConnection, async_trait};
/// # use distlock_core::Result;
/// # struct Driver;
/// # impl Driver {
/// #     async fn open(_: &str, _: Option<&str>) -> Result<Self> { Ok(Self) }
/// #     async fn get(&self, _: &str) -> Result<u64> { Ok(7) }
/// # }
///
/// struct Cache(String);
///
/// #[async_trait]
/// impl Dialer for Cache {
///     type Connection = Driver;
///
///     fn server(&self) -> String {
///         format!("the cache at {}", self.0)
///     }
///
///     async fn dial(&self, credentials: Credentials) -> Result<Driver> {
///         Driver::open(&self.0, credentials.expose_password()).await
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<()> {
/// let connection = ManagedConnection::new(Cache("localhost:11211".into()), Login::default());
/// let value = connection.exchange(|driver| async move { driver.get("key").await }).await?;
/// # assert_eq!(value, 7);
/// # Ok(()) }
/// ```
pub struct ManagedConnection<D: Dialer> {
    dialer: Arc<D>,
    login: Login,
    latest: Mutex<Option<Dial<D::Connection>>>,
    progress: Progress,
    given_up: Notify,
}

/// An attempt to connect. It has a task of its own, so that it outlasts an impatient caller.
struct Dial<C> {
    outcome: DialOutcome<C>,
    _task: JoinSet<()>,
}

/// `None` until the dial ends. The sender is dropped without a value if the task is.
type DialOutcome<C> = watch::Receiver<Option<Result<Arc<C>>>>;

impl<C> Dial<C> {
    fn connection(&self) -> Option<Arc<C>> {
        self.outcome.borrow().as_ref()?.as_ref().ok().cloned()
    }

    fn is_under_way(&self) -> bool {
        self.outcome.has_changed().is_ok() && self.outcome.borrow().is_none()
    }
}

impl<D: Dialer> ManagedConnection<D> {
    /// Opens nothing yet.
    pub fn new(dialer: impl Into<Arc<D>>, login: Login) -> Self {
        Self {
            dialer: dialer.into(),
            login,
            latest: Mutex::default(),
            progress: Progress::default(),
            given_up: Notify::new(),
        }
    }

    /// Another connection to the same server, opened on first use, as
    /// [`DistLock::for_watchdog`](super::DistLock::for_watchdog) needs.
    pub fn fork(&self) -> Self {
        Self::new(self.dialer.clone(), self.login.clone())
    }

    /// The dialer that it was made with.
    pub fn dialer(&self) -> &D {
        &self.dialer
    }

    /// The connection, if one is open now.
    pub fn current(&self) -> Option<Arc<D::Connection>> {
        let connection = self.latest.lock().as_ref()?.connection()?;
        self.dialer.is_open(&connection).then_some(connection)
    }

    /// Opens the connection unless it is open. Fails within [`DIAL_TIMEOUT`].
    pub async fn connect(&self) -> Result<Arc<D::Connection>> {
        self.exchange(|connection| async { Ok(connection) }).await
    }

    /// Runs `work` on the connection, which is opened first if need be.
    ///
    /// An error names the [server](Dialer::server). If the dial failed, it is marked as
    /// [unsent](Error::with_unsent). If it [broke](Dialer::is_broken_by) the connection, the next
    /// exchange dials again. `work` is dropped if the connection is given up meanwhile.
    pub async fn exchange<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce(Arc<D::Connection>) -> F,
    ) -> Result<T> {
        let given_up = self.given_up.notified();
        // Pinned, or each future that it is passed to would have room for another copy.
        let exchange = pin!(async {
            let connection = match self.current() {
                Some(connection) => connection,
                None => (Box::pin(self.dial()).await).map_err(|error| error.with_unsent(true))?,
            };
            work(connection.clone()).await.inspect_err(|error| {
                if self.dialer.is_broken_by(error) {
                    self.discard(&connection);
                }
            })
        });
        let outcome = tokio::select! {
            biased;
            // First, so that nothing more is sent, and a dial that was cut short is not taken for
            // an answer: the next dial must be given longer.
            () = given_up => Err(Error::no_answer()),
            outcome = self.progress.track(exchange) => outcome,
        };
        outcome.map_err(|error| error.with_server(self.dialer.server()))
    }

    /// Has the next exchange dial again, unless a newer connection has replaced this one already.
    /// Exchanges under way go on.
    pub fn discard(&self, failed: &Arc<D::Connection>) {
        let is_failed = |dial: &mut Dial<_>| {
            dial.connection()
                .is_some_and(|open| Arc::ptr_eq(&open, failed))
        };
        let _dropped_outside_the_mutex = self.latest.lock().take_if(is_failed);
    }

    /// [Disconnects](Self::disconnect) if an exchange is under way and none has been answered
    /// lately, and says whether it did. A connection that is merely slow, or idle, is kept.
    pub fn reconnect(&self) -> bool {
        let is_stalled = self.progress.is_stalled();
        if is_stalled {
            self.disconnect();
        }
        is_stalled
    }

    /// Gives up the connection, or the attempt to open it. Exchanges under way fail as unavailable.
    pub fn disconnect(&self) {
        let _dropped_last = self.latest.lock().take();
        self.progress.give_up();
        self.given_up.notify_waiters();
    }

    /// Joins the dial under way, or starts one.
    async fn dial(&self) -> Result<Arc<D::Connection>> {
        let (mut outcome, replaced) = {
            let mut latest = self.latest.lock();
            // In this order, so that a dial that succeeds between the two checks is kept.
            let is_useful = |dial: &mut Dial<_>| {
                dial.is_under_way()
                    || (dial.connection()).is_some_and(|it| self.dialer.is_open(&it))
            };
            let replaced = latest.take_if(|dial| !is_useful(dial));
            let dial = latest.get_or_insert_with(|| self.start_dial());
            (dial.outcome.clone(), replaced)
        };
        drop(replaced);
        let ended = outcome.wait_for(Option::is_some).await;
        (ended.ok().and_then(|outcome| outcome.clone()))
            .unwrap_or_else(|| Err(Error::unavailable("the attempt to connect was given up")))
    }

    fn start_dial(&self) -> Dial<D::Connection> {
        self.progress.allow_for_dialing();
        let (dialer, login) = (self.dialer.clone(), self.login.clone());
        let (report, outcome) = watch::channel(None);
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut has_credentials = false;
            let dial = async {
                let credentials = login.credentials().await?;
                has_credentials = true;
                dialer.dial(credentials).await
            };
            let dialled = match timeout(DIAL_TIMEOUT, dial).await {
                Ok(dialled) => dialled.map(Arc::new),
                Err(_) if has_credentials => Err(Error::no_answer()),
                Err(_) => Err(Error::unavailable(
                    "the credentials callback did not return in time",
                )),
            };
            match &dialled {
                Ok(_) => tracing::debug!(server = dialer.server(), "connected"),
                Err(error) => {
                    tracing::debug!(server = dialer.server(), "cannot connect: {error:#}")
                }
            }
            report.send_replace(Some(dialled));
        });
        Dial {
            outcome,
            _task: task,
        }
    }
}

impl<D: Dialer> fmt::Debug for ManagedConnection<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ManagedConnection")
            .field("server", &self.dialer.server())
            .field("is_open", &self.current().is_some())
            .finish_non_exhaustive()
    }
}

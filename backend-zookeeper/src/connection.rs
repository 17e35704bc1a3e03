//! One TCP connection to a server, and the dialer that opens or resumes a session on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use distlock_core::backend::{Batcher, Credentials, Dialer, async_trait};
use distlock_core::{Error, Result};
use parking_lot::Mutex;
use zookeeper_client::{Client, Connector, Error as ZkError, SessionInfo};

use crate::batch::{Write, Writer, Written};
use crate::diagnosis::{diagnose, server_full};
use crate::digest::Identity;
use crate::driver_task::DriverTask;
use crate::error::{ZkResult, found, is_refusal, translate};
use crate::heartbeat::Heartbeat;
use crate::options::Options;

/// Other clients may keep taking the room that a full server has for a moment.
const HANDSHAKES_PER_DIAL: usize = 5;

/// How long a failed dial may look for its cause. A session that waits to be resumed has claims at
/// stake, so it is better to dial again soon.
const DIAGNOSIS_TIME: Duration = Duration::from_secs(3);
const DIAGNOSIS_TIME_WHEN_RESUMING: Duration = Duration::from_millis(250);

/// Dropping it leaves the session open on the servers, unless [`Self::end_session_on_drop`] was called.
pub(crate) struct Connection {
    pub(crate) client: Client,
    pub(crate) task: DriverTask,
    pub(crate) heartbeat: Heartbeat,
    pub(crate) identities: Vec<Identity>,
    writes: Batcher<Writer>,
    ends_session: AtomicBool,
}

impl Connection {
    /// Awaits a request made on [`client`](Self::client).
    ///
    /// An unknown outcome closes the connection: once the session is resumed on another, the
    /// request can no longer take effect.
    pub(crate) async fn ask<T>(&self, request: impl Future<Output = ZkResult<T>>) -> ZkResult<T> {
        match request.await {
            // This is how the driver reports a request that its task did not live to answer.
            Err(ZkError::UnexpectedError(_)) if !self.is_open() => Err(ZkError::ConnectionLoss),
            Err(error) if !is_refusal(&error) => {
                self.task.stop();
                Err(error)
            }
            outcome => outcome,
        }
    }

    /// Makes a write, in one transaction with others that wait at the same moment.
    pub(crate) async fn write(&self, write: Write) -> ZkResult<Written> {
        let submitted = self.writes.submit(write);
        self.ask(async { submitted.await.unwrap_or(Err(ZkError::ConnectionLoss)) })
            .await
    }

    /// A node's children. A missing node has none.
    pub(crate) async fn children(&self, path: &str) -> Result<Vec<String>> {
        match self.ask(self.client.list_children(path)).await {
            Err(ZkError::NoNode) => Ok(Vec::new()),
            listing => listing.map_err(translate),
        }
    }

    /// Servers accept any digest login: a wrong one shows only where an ACL needs it. This fails
    /// if the node exists and may not be read. The root is not checked.
    pub(crate) async fn check_access(&self, path: &str) -> Result<()> {
        if matches!(path, "" | "/") {
            return Ok(());
        }
        found(self.ask(self.client.get_data(path)).await).map(drop)
    }

    /// Waits until this server has applied all that the leader had accepted.
    pub(crate) async fn catch_up(&self) -> Result<()> {
        // Unlike `sync`, a transaction needs a quorum. It is ordered with the others even if refused.
        match self.write(Write::Nothing).await {
            Err(error) if !is_refusal(&error) || error == ZkError::Throttled => {
                Err(translate(error))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.task.stopped_at().is_none()
    }

    /// Lets the driver close the session, which deletes its nodes, once this is dropped.
    pub(crate) fn end_session_on_drop(&self) {
        self.ends_session.store(true, Relaxed);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !*self.ends_session.get_mut() {
            self.task.stop();
        }
    }
}

/// Opens a session at its first dial, and resumes it at each later one.
pub(crate) struct SessionDialer {
    pub(crate) options: Arc<Options>,
    connector: Connector,
    report_delay: Duration,
    latest: Mutex<Option<LatestConnection>>,
    expired: AtomicBool,
}

struct LatestConnection {
    session: SessionInfo,
    session_timeout: Duration,
    task: DriverTask,
}

impl SessionDialer {
    /// `connector` has the session's timeout, and `report_delay` paces its [`Heartbeat`].
    pub(crate) fn new(options: Arc<Options>, connector: Connector, report_delay: Duration) -> Self {
        Self {
            options,
            connector,
            report_delay,
            latest: Mutex::default(),
            expired: AtomicBool::new(false),
        }
    }

    /// Whether the session's nodes are gone, or about to go. Once true, it stays so.
    pub(crate) fn is_expired(&self) -> bool {
        // After so long no claim of the session is valid, and it expires unless it is resumed.
        let timed_out = self.latest.lock().as_ref().is_some_and(|latest| {
            (latest.task.stopped_at()).is_some_and(|at| at.elapsed() > latest.session_timeout)
        });
        self.expired.fetch_or(timed_out, Relaxed) || timed_out
    }

    async fn handshake(&self, mut connector: Connector) -> Result<(Client, DriverTask, Instant)> {
        let mut diagnosis_time = DIAGNOSIS_TIME;
        if let Some(latest) = &*self.latest.lock() {
            connector = connector.with_session(latest.session.clone());
            diagnosis_time = DIAGNOSIS_TIME_WHEN_RESUMING;
        }
        let servers = self.options.servers.resolve().await;
        for _ in 0..HANDSHAKES_PER_DIAL {
            let began = Instant::now();
            match DriverTask::connect(connector.clone(), &servers.connect_string()).await {
                Ok((client, task)) => return Ok((client, task, began)),
                Err(ZkError::NoHosts) => {}
                Err(error) => {
                    self.expired
                        .fetch_or(error == ZkError::SessionExpired, Relaxed);
                    return Err(translate(error));
                }
            }
            if let Some(cause) = diagnose(&servers.addresses(), diagnosis_time).await {
                return Err(cause);
            }
        }
        Err(server_full())
    }
}

#[async_trait]
impl Dialer for SessionDialer {
    type Connection = Connection;

    fn server(&self) -> String {
        format!("ZooKeeper at {}", self.options.servers)
    }

    async fn dial(&self, credentials: Credentials) -> Result<Connection> {
        let identities = self.options.identities.update(&credentials)?;
        let connector = (identities.iter()).fold(self.connector.clone(), |connector, identity| {
            connector.with_auth("digest", identity.expose())
        });
        let (client, task, began) = self.handshake(connector).await?;
        *self.latest.lock() = Some(LatestConnection {
            session: client.session().clone(),
            session_timeout: client.session_timeout(),
            task: task.clone(),
        });
        Ok(Connection {
            writes: Writer::batcher(client.clone(), self.options.clone()),
            heartbeat: Heartbeat::start(&client, began, self.report_delay),
            client,
            task,
            identities,
            ends_session: AtomicBool::new(false),
        })
    }

    fn is_open(&self, connection: &Connection) -> bool {
        connection.is_open()
    }

    /// [`Connection::ask`] has closed it already, if need be.
    fn is_broken_by(&self, _: &Error) -> bool {
        false
    }
}

//! A connection to one member that can serve, and how it is dialled.
//!
//! We choose the member, because the driver would spread requests over all, dead or alive.

use std::sync::Arc;

use distlock_core::backend::{
    Batcher, Credentials, Dialer, ManagedConnection, RoundRobin, TlsOptions, async_trait,
};
use distlock_core::{Error, ErrorKind, Result};
use etcd_client::{Client, ConnectOptions, GetOptions, TxnOpResponse};
use parking_lot::Mutex;
use tokio::net::lookup_host;
use tokio::task::JoinSet;

use crate::batch::{MAX_BATCH, Request, Transactions, Write};
use crate::channel;
use crate::error::{
    bad_reply, explain_early_close, from_driver, is_expired_login, is_missing_right, needs_new_dial,
};
use crate::layout::Snapshot;
use crate::login::LoggedInClient;
use crate::options::incomplete_login;
use crate::watch::WatchStream;

/// Transactions under way at once: one can be written to disk while the next gathers.
const LANES: usize = 2;

/// Where the settings of a connection come from.
#[derive(Clone)]
pub(crate) enum Settings {
    Url {
        tls: Option<TlsOptions>,
    },
    /// The application's own, which only the driver can read.
    Driver(Box<ConnectOptions>),
}

pub(crate) struct EtcdDialer {
    hosts: Vec<Host>,
    next_host: RoundRobin,
    settings: Settings,
}

struct Host {
    endpoint: String,
    next_address: RoundRobin,
}

impl EtcdDialer {
    pub(crate) fn new(endpoints: Vec<String>, settings: Settings) -> Self {
        let host = |endpoint| Host {
            endpoint,
            next_address: RoundRobin::default(),
        };
        Self {
            hosts: endpoints.into_iter().map(host).collect(),
            next_host: RoundRobin::default(),
            settings,
        }
    }

    /// For another connection, which starts with the member that answered last.
    pub(crate) fn fork(&self) -> Self {
        let fork = |host: &Host| Host {
            endpoint: host.endpoint.clone(),
            next_address: host.next_address.fork(),
        };
        Self {
            hosts: self.hosts.iter().map(fork).collect(),
            next_host: self.next_host.fork(),
            settings: self.settings.clone(),
        }
    }

    /// Each `host:port`, without the scheme or the login that the driver's endpoints may have.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = &str> {
        self.hosts.iter().filter_map(|host| {
            let address = host.endpoint.trim_end_matches('/');
            address.rsplit(['/', '@']).next()
        })
    }

    async fn dial_host(&self, host: &Host, credentials: &Credentials) -> Result<Client> {
        // Without a leader, a member then refuses requests and ends its watches.
        let require_leader = |options: ConnectOptions| options.with_require_leader(true);
        let tls = match &self.settings {
            Settings::Url { tls } => tls.as_ref(),
            Settings::Driver(options) => {
                let options = require_leader((**options).clone());
                let client = Client::connect([&host.endpoint], Some(options)).await;
                return confirm_majority(client.map_err(from_driver)?).await;
            }
        };
        let options = &require_leader(login_options(credentials)?);
        let addresses = lookup_host(&host.endpoint).await;
        let addresses = addresses.map_err(|cause| Error::network(&cause).with_source(cause))?;
        let addresses = Vec::from_iter(addresses);
        let connect = |&address| async move {
            let opened = channel::open(&host.endpoint, address, tls, options.clone());
            let outcome = match opened.await {
                // A login is confirmed by a majority too.
                Ok(client) if credentials.user().is_none() => confirm_majority(client).await,
                outcome => outcome,
            };
            tracing::debug!(%address, error = outcome.as_ref().err().map(display), "dialled etcd");
            outcome.map_err(|error| explain_early_close(error, tls.is_some()))
        };
        host.next_address.first_to_answer(&addresses, connect).await
    }
}

#[async_trait]
impl Dialer for EtcdDialer {
    type Connection = Connection;

    fn server(&self) -> String {
        format!("etcd at {}", Vec::from_iter(self.addresses()).join(","))
    }

    async fn dial(&self, credentials: Credentials) -> Result<Connection> {
        let connect = |host| self.dial_host(host, &credentials);
        let client = self.next_host.first_to_answer(&self.hosts, connect).await?;
        Ok(Connection::new(client))
    }
}

fn login_options(credentials: &Credentials) -> Result<ConnectOptions> {
    match (credentials.user(), credentials.expose_password()) {
        (Some(user), Some(password)) => Ok(ConnectOptions::new().with_user(user, password)),
        (None, None) => Ok(ConnectOptions::new()),
        _ => Err(incomplete_login()),
    }
}

/// A member confirms a read with a majority before it looks at the reader's login and rights.
async fn confirm_majority(mut client: Client) -> Result<Client> {
    let any_read = GetOptions::new().with_count_only();
    let answer = client.get("distlock", Some(any_read)).await;
    match answer.map_err(from_driver) {
        Err(error) if !is_missing_right(&error) && !is_expired_login(&error) => Err(error),
        _ => Ok(client),
    }
}

/// Runs `work`, and once more on a new connection if it [needs one](needs_new_dial). So a caller is
/// denied only after the password and the certificates were read afresh.
pub(crate) async fn exchange<T, F: Future<Output = Result<T>>>(
    managed: &ManagedConnection<EtcdDialer>,
    work: impl Fn(Arc<Connection>) -> F,
) -> Result<T> {
    let work = &work;
    let first_try = managed.exchange(|connection| async move {
        match work(connection.clone()).await {
            Err(error) if needs_new_dial(&error) => {
                managed.discard(&connection);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    });
    match first_try.await? {
        Some(answer) => Ok(answer),
        None => Box::pin(managed.exchange(work)).await,
    }
}

/// Dropping it ends its tasks and watches.
pub(crate) struct Connection {
    pub(crate) client: Arc<LoggedInClient>,
    pub(crate) watches: WatchStream,
    batcher: Batcher<Transactions>,
    tasks: Mutex<JoinSet<()>>,
}

impl Connection {
    fn new(driver: Client) -> Self {
        let client = Arc::new(LoggedInClient::new(driver));
        Self {
            tasks: Mutex::default(),
            watches: WatchStream::new(client.clone()),
            batcher: Batcher::new(Transactions(client.clone()), LANES, MAX_BATCH),
            client,
        }
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task);
    }

    /// Writes to one key of the lock whose keys start with `prefix`.
    pub(crate) async fn write(&self, prefix: Vec<u8>, write: Write) -> Result<TxnOpResponse> {
        let request = Request {
            prefix,
            write: Some(write),
            reads: false,
        };
        let reply = self.batcher.submit(request).await??;
        reply.written.ok_or_else(bad_reply)
    }

    /// Reads many locks beside the batches, so that no write waits for it.
    pub(crate) async fn read_many(
        &self,
        prefixes: &[Vec<u8>],
    ) -> Result<Vec<Result<Arc<Snapshot>>>> {
        let snapshots = self.batcher.carrier().read_many(prefixes).await;
        // A right that is missing for only some of the locks calls for no new login or connection.
        let any_read = snapshots.iter().any(Result::is_ok);
        let concerns_all = |error: &&Error| {
            error.kind() == ErrorKind::Unavailable
                || is_expired_login(error)
                || (needs_new_dial(error) && !any_read)
        };
        let failure = snapshots
            .iter()
            .find_map(|it| it.as_ref().err().filter(concerns_all));
        failure.cloned().map_or(Ok(snapshots), Err)
    }

    /// Reads all of a lock's claims, after a write to one if that is given.
    pub(crate) async fn read(
        &self,
        prefix: Vec<u8>,
        after: Option<Write>,
    ) -> Result<Arc<Snapshot>> {
        let request = Request {
            prefix,
            write: after,
            reads: true,
        };
        let reply = self.batcher.submit(request).await??;
        reply.snapshot.ok_or_else(bad_reply)
    }
}

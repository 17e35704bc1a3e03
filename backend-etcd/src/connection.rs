//! A connection to one member that can serve, and how such a member is found.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use distlock_core::backend::Batcher;
use distlock_core::{Error, ErrorKind, Result};
use etcd_client::{Client, ConnectOptions, GetOptions, TxnOpResponse};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tonic::Code;

use crate::batch::{MAX_BATCH, Request, Transactions, Write};
use crate::error::{bad_reply, from_driver, is_stale_login};
use crate::layout::Snapshot;
use crate::watch::Watches;

/// How long one member gets to answer before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(150);

/// Transactions under way at once: one can be written to disk while the next gathers.
const LANES: usize = 2;

/// The members of a cluster. The driver would spread requests over all of them, dead or alive.
pub(crate) struct Members {
    endpoints: Arc<[String]>,
    options: ConnectOptions,
    /// Moves on with every dial, because a dial follows a failure of the member used last.
    try_first: AtomicUsize,
}

impl Members {
    pub(crate) fn new(endpoints: Vec<String>, options: ConnectOptions) -> Self {
        Self {
            endpoints: endpoints.into(),
            // Without a leader, a member then refuses requests and ends its watches.
            options: options
                .with_require_leader(true)
                .with_auto_token_refresh(true),
            try_first: AtomicUsize::new(0),
        }
    }

    /// Each `host:port`.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = &str> {
        (self.endpoints.iter()).map(|url| url.split_once("://").map_or(&url[..], |(_, rest)| rest))
    }

    /// The same members for another connection, starting with the one that answered last.
    pub(crate) fn fork(&self) -> Self {
        Self {
            endpoints: self.endpoints.clone(),
            options: self.options.clone(),
            try_first: (self.try_first.load(Ordering::Relaxed).saturating_sub(1)).into(),
        }
    }

    /// Like [`dial`](Self::dial), but with one member the first request is test enough.
    pub(crate) async fn redial(&self) -> Result<Connection> {
        match &self.endpoints[..] {
            [only] => self.log_in(only).await.map(Connection::new),
            _ => self.dial().await,
        }
    }

    /// Connects to the first member that shows it is in touch with a majority.
    pub(crate) async fn dial(&self) -> Result<Connection> {
        let first = self.try_first.fetch_add(1, Ordering::Relaxed);
        let mut untried = first..first + self.endpoints.len();
        let mut attempts = FuturesUnordered::new();
        let mut failure = Error::invalid("no etcd endpoint was given");
        loop {
            if let Some(turn) = untried.next() {
                let endpoint = &self.endpoints[turn % self.endpoints.len()];
                attempts.push(async move { (turn, endpoint, self.reach(endpoint).await) });
            }
            let attempt = tokio::select! {
                attempt = attempts.next() => attempt,
                () = sleep(HEAD_START), if !untried.is_empty() => continue,
            };
            match attempt {
                Some((turn, endpoint, Ok(client))) => {
                    tracing::debug!(endpoint, "connected to etcd");
                    self.try_first.store(turn + 1, Ordering::Relaxed);
                    return Ok(Connection::new(client));
                }
                Some((_, endpoint, Err(error))) if error.kind() == ErrorKind::Unavailable => {
                    tracing::debug!(endpoint, %error, "could not connect to etcd");
                    failure = error;
                }
                Some((_, _, Err(error))) => return Err(error),
                None => return Err(failure),
            }
        }
    }

    async fn log_in(&self, endpoint: &str) -> Result<Client> {
        let client = Client::connect([endpoint], Some(self.options.clone()));
        client.await.map_err(from_driver)
    }

    async fn reach(&self, endpoint: &str) -> Result<Client> {
        let mut client = self.log_in(endpoint).await?;
        // A member confirms a read with a majority before it looks at the reader's rights.
        let any_read = GetOptions::new().with_count_only();
        match client.get("distlock", Some(any_read)).await {
            Ok(_) => Ok(client),
            Err(etcd_client::Error::GRpcStatus(status))
                if status.code() == Code::PermissionDenied =>
            {
                Ok(client)
            }
            Err(error) => match from_driver(error) {
                stale if is_stale_login(&stale) => Box::pin(self.reach(endpoint)).await,
                error => Err(error),
            },
        }
    }
}

/// Dropping it ends its tasks and watches.
pub(crate) struct Connection {
    pub(crate) client: Client,
    pub(crate) watches: Watches,
    batcher: Batcher<Transactions>,
    tasks: Mutex<JoinSet<()>>,
}

impl Connection {
    fn new(client: Client) -> Self {
        let kv = client.kv_client().max_decoding_message_size(usize::MAX);
        Self {
            tasks: Mutex::default(),
            watches: Watches::new(client.clone()),
            batcher: Batcher::new(Transactions(kv), LANES, MAX_BATCH),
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

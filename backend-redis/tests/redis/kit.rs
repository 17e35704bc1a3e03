//! What the cases share.

use std::fmt::Debug;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use distlock_core::backend::{Acquired, Claim, Endpoint, StoreUrl};
use distlock_core::{Client, ErrorKind, Mode, Name, Token};
use distlock_testbed::Testbed;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, FromRedisValue};
use tokio::net::{TcpStream, UnixListener};
use tokio::time::{Instant, sleep};

/// A lease so long that nothing in a case can be due to its expiry, or to a waiter's refresh.
pub(crate) const LONG: Duration = Duration::from_secs(30);

/// Ample for what should be prompt, and well short of a third of `LONG`.
pub(crate) const SOON: Duration = Duration::from_secs(6);

/// Time for a failover.
pub(crate) const FAILOVER: Duration = Duration::from_secs(30);

/// The store's page, from which the cases take their rights.
pub(crate) const PAGE: &str = include_str!("../../../docs/stores/redis.md");

/// A plain connection to one server, with every right.
#[derive(Clone)]
pub(crate) struct Admin {
    pub(crate) client: redis::Client,
    connection: MultiplexedConnection,
}

impl Admin {
    pub(crate) async fn at(endpoint: &Endpoint) -> Result<Self> {
        let login_and_host = endpoint.expose_url().split('/').nth(2).context("a host")?;
        let client = redis::Client::open(format!("redis://{login_and_host}"))?;
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(SOON))
            .set_response_timeout(Some(SOON));
        let connection = (client.get_multiplexed_async_connection_with_config(&config)).await?;
        Ok(Self { client, connection })
    }

    /// To the server that has this key.
    pub(crate) async fn for_key(testbed: &Testbed, key: &str) -> Result<Self> {
        for endpoint in endpoints(testbed).await? {
            let admin = Self::at(&endpoint).await?;
            if admin.run::<bool>(&["EXISTS", key]).await.is_ok() {
                return Ok(admin);
            }
        }
        bail!("no server has {key:?}")
    }

    pub(crate) async fn run<T: FromRedisValue>(&self, words: &[&str]) -> Result<T> {
        let mut command = redis::Cmd::new();
        Ok((command.arg(words).query_async(&mut self.connection.clone())).await?)
    }

    pub(crate) async fn exec(&self, words: &[&str]) -> Result<()> {
        self.run(words).await
    }

    pub(crate) async fn setting(&self, name: &str) -> Result<String> {
        let (_name, value): (String, String) = self.run(&["CONFIG", "GET", name]).await?;
        Ok(value)
    }
}

pub(crate) async fn endpoints(testbed: &Testbed) -> Result<Vec<Endpoint>> {
    Ok(StoreUrl::parse(&testbed.bare_url().await?)?.endpoints()?)
}

/// The URL of a Unix socket in `folder` that leads to the server.
pub(crate) async fn forwarding_socket(folder: &Path, testbed: &Testbed) -> Result<String> {
    let path = folder.join("redis.sock");
    let (socket, server) = (UnixListener::bind(&path)?, testbed.endpoints().await?[0]);
    tokio::spawn(async move {
        while let Ok((mut near, _)) = socket.accept().await {
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut near, &mut TcpStream::connect(server).await?)
                    .await
            });
        }
    });
    Ok(format!("redis+unix://{}", path.display()))
}

pub(crate) fn key(namespace: &str, name: &str) -> String {
    format!("{namespace}\x1f{name}")
}

pub(crate) fn claim(name: &str, mode: Mode, lease: Duration) -> Result<Claim> {
    Ok(Claim::new(Name::new(name)?, mode, lease, "a label".into()))
}

pub(crate) fn granted(answer: Acquired) -> Result<Token> {
    match answer {
        Acquired::Granted(grant) => Ok(grant.token),
        other => bail!("not granted: {other:?}"),
    }
}

/// Checks the kind of an error, and returns its text and its sources'.
#[track_caller]
pub(crate) fn fails_as<T, E: Into<anyhow::Error> + Debug>(
    kind: ErrorKind,
    outcome: Result<T, E>,
) -> String {
    let Err(error) = outcome else {
        panic!("succeeded, and should have failed as {kind}")
    };
    let error: distlock_core::Error = error.into().downcast().expect("one of our errors");
    assert_eq!(error.kind(), kind, "{error:#}");
    format!("{error:#}")
}

pub(crate) async fn until(
    what: &str,
    limit: Duration,
    mut holds: impl AsyncFnMut() -> Result<bool>,
) -> Result<()> {
    let deadline = Instant::now() + limit;
    while !holds().await? {
        if Instant::now() > deadline {
            bail!("waited {limit:?} in vain until {what}");
        }
        sleep(Duration::from_millis(25)).await;
    }
    Ok(())
}

pub(crate) async fn until_queued(observer: &Client, name: &str) -> Result<()> {
    let is_queued = async || Ok(!observer.status(name).await?.waiters.is_empty());
    until("the waiter is queued", SOON, is_queued).await
}

/// Starts an acquisition with the long lease, and returns once it waits in the queue.
pub(crate) async fn queue_up(
    client: &Client,
    name: &str,
) -> Result<tokio::task::JoinHandle<distlock_core::Result<distlock_core::Guard>>> {
    let waiter = tokio::spawn(client.lock(name).ttl(LONG).acquire());
    until_queued(client, name).await?;
    Ok(waiter)
}

//! Opening a connection to one server.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::backend::Waiters;
use distlock_core::{Error, Result};
use redis::aio::{AsyncPushSender, MultiplexedConnection};
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, InfoDict,
    ProtocolVersion, Value, cmd,
};
use rustls::crypto::{CryptoProvider, ring};

use crate::error::{from_driver, from_plain_dial, too_old};
use crate::options::Options;
use crate::wake::{Inbox, Listener};

/// A host and a port, or the path of a socket.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address {
    pub(crate) host: Arc<str>,
    port: u16,
}

impl Address {
    pub(crate) fn new(host: &str, port: u16) -> Self {
        let host = host.into();
        Self { host, port }
    }

    pub(crate) fn of(server: &ConnectionInfo) -> Self {
        match server.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                Self::new(host, *port)
            }
            socket => Self::new(&socket.to_string(), 0),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            0 => f.write_str(&self.host),
            port => write!(f, "{}:{port}", self.host),
        }
    }
}

/// A login and TLS settings, for use at any address.
pub(crate) struct Dialer(ConnectionInfo);

impl Dialer {
    pub(crate) fn new(server: ConnectionInfo) -> Self {
        // The driver asks rustls for the process's provider, and panics if the build has two.
        if matches!(server.addr(), ConnectionAddr::TcpTls { .. })
            && CryptoProvider::get_default().is_none()
        {
            #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
            let ring = ring::default_provider();
            _ = ring.install_default();
        }
        // RESP3 lets one connection carry both requests and messages.
        let login = server.redis_settings().clone();
        Self(server.set_redis_settings(login.set_protocol(ProtocolVersion::RESP3)))
    }

    pub(crate) fn database(&self) -> i64 {
        self.0.redis_settings().db()
    }

    pub(crate) fn skips_verification(&self) -> bool {
        matches!(self.0.addr(), ConnectionAddr::TcpTls { insecure: true, .. })
    }

    /// Has no time limits of its own: callers set them.
    pub(crate) async fn dial(
        &self,
        address: &Address,
        pushes: impl AsyncPushSender,
    ) -> Result<MultiplexedConnection> {
        let mut target = self.0.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut target
        {
            (*host, *port) = (address.host.to_string(), address.port);
        }
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(pushes);
        let client = redis::Client::open(self.0.clone().set_addr(target)).map_err(from_driver)?;
        let dialing = client.get_multiplexed_async_connection_with_config(&config);
        dialing.await.map_err(|error| match self.0.addr() {
            ConnectionAddr::Tcp(..) => from_plain_dial(error, address),
            _ => from_driver(error),
        })
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialer").finish_non_exhaustive()
    }
}

/// A connection to a server that holds locks, which also brings its waiters' messages.
pub(crate) struct Connection {
    pub(crate) driver: MultiplexedConnection,
    pub(crate) listener: Listener,
    /// A restart ends every connection, so this is found out once.
    grace_ends: Option<Instant>,
}

impl Connection {
    pub(crate) async fn open(
        options: &Options,
        address: &Address,
        listener_id: &str,
        waiters: &Waiters,
    ) -> Result<Self> {
        let channel = format!("{}{listener_id}", options.layout.channel_prefix());
        let (mut inbox, pushes) = Inbox::new(channel, waiters.clone());
        let driver = options.dialer.dial(address, pushes).await?;
        let (fit, subscribed, grace_ends) = tokio::join!(
            check_server(&driver, address, options.is_cluster()),
            inbox.subscribe(driver.clone()),
            grace_ends(&driver, options.restart_grace),
        );
        fit.and(subscribed)?;
        tracing::debug!(%address, "connected to Redis");
        Ok(Self {
            grace_ends: grace_ends?,
            listener: inbox.listen(driver.clone(), options.is_cluster()),
            driver,
        })
    }

    /// For how much longer the server is too newly started to grant locks.
    pub(crate) fn grace_left(&self) -> Option<Duration> {
        self.grace_ends?.checked_duration_since(Instant::now())
    }
}

pub(crate) async fn query<T: FromRedisValue>(
    driver: &MultiplexedConnection,
    command: &Cmd,
) -> Result<T> {
    let answer = command.query_async(&mut driver.clone()).await;
    answer.map_err(from_driver)
}

/// Asks with `HELLO`, because unlike `ROLE` and `INFO` it needs no rights.
async fn check_server(
    driver: &MultiplexedConnection,
    address: &Address,
    is_cluster: bool,
) -> Result<()> {
    let hello: HashMap<String, Value> = query(driver, cmd("HELLO").arg(3)).await?;
    let field = |name| (hello.get(name)).and_then(|value| String::from_redis_value_ref(value).ok());
    // It gives a version of Redis too, but its Lua is another.
    if hello.contains_key("dragonfly_version") {
        return Err(Error::unsupported(format!(
            "{address} is Dragonfly, which distlock does not support; use Redis 7 or later, or Valkey"
        )));
    }
    let major = field("version").and_then(|version| version.split('.').next()?.parse::<u32>().ok());
    if major.is_some_and(|major| major < 7) {
        return Err(too_old());
    }
    match (field("mode").as_deref(), field("role").as_deref()) {
        // A replica in a cluster redirects every request by itself.
        (Some("cluster"), _) if is_cluster => Ok(()),
        (Some(mode @ ("cluster" | "sentinel")), _) => Err(Error::invalid(format!(
            "{address} runs in {mode} mode; use redis+{mode}://"
        ))),
        (_, Some("replica")) => Err(Error::unavailable(format!("{address} is a replica"))),
        _ => Ok(()),
    }
}

async fn grace_ends(driver: &MultiplexedConnection, grace: Duration) -> Result<Option<Instant>> {
    if grace.is_zero() {
        return Ok(None);
    }
    let info: InfoDict = query(driver, cmd("INFO").arg("server")).await?;
    let uptime: u64 = info.get("uptime_in_seconds").ok_or_else(|| {
        Error::unsupported("restart_grace needs the server's uptime, which INFO does not give")
    })?;
    // It is a difference of whole seconds, so it can be nearly one too high.
    let uptime = Duration::from_secs(uptime.saturating_sub(1));
    Ok(grace.checked_sub(uptime).map(|left| Instant::now() + left))
}

//! Opening a connection to one server.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::backend::{Credentials, Dialer, TlsOptions, Waiters, async_trait};
use distlock_core::{Error, ErrorKind, Result};
use redis::aio::{AsyncPushSender, MultiplexedConnection};
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, FromRedisValue, InfoDict, ProtocolVersion, Value,
    cmd,
};
use tokio::task::JoinSet;

use crate::address::Address;
use crate::error::{from_dial, from_driver, is_server_wide, too_old};
use crate::options::{Access, Options};
use crate::tls::{install_provider, with_certificates};
use crate::wake::Listener;

/// Dials a server that holds locks.
pub(crate) struct RedisDialer {
    pub(crate) options: Arc<Options>,
    pub(crate) address: Address,
    /// Outlives connections, so that a late request from an old one still names a live channel.
    pub(crate) listener_id: String,
    pub(crate) waiters: Waiters,
}

/// A connection to a server that holds locks, which also brings its waiters' messages.
pub(crate) struct Connection {
    pub(crate) driver: MultiplexedConnection,
    pub(crate) listener: Arc<Listener>,
    /// A restart ends every connection, so this is found out once.
    grace_ends: Option<Instant>,
    _subscriptions: JoinSet<()>,
}

#[async_trait]
impl Dialer for RedisDialer {
    type Connection = Connection;

    fn server(&self) -> String {
        self.options.access.describe("Redis", &self.address)
    }

    async fn dial(&self, credentials: Credentials) -> Result<Connection> {
        let options = &self.options;
        let channel = format!("{}{}", options.layout.channel_prefix(), self.listener_id);
        let (listener, events) = Listener::new(channel, self.waiters.clone());
        let pushes = listener.push_handler();
        let driver = log_in(&options.access, &self.address, credentials, pushes).await?;
        let (fit, selected, subscriptions, grace_ends) = tokio::join!(
            check_server(&driver, options.is_cluster()),
            select(&driver, options.access.driver.redis_settings().db()),
            listener.subscribe(driver.clone(), events, options.is_cluster()),
            grace_ends(&driver, options.restart_grace),
        );
        fit.and(selected)?;
        Ok(Connection {
            _subscriptions: subscriptions?,
            grace_ends: grace_ends?,
            listener,
            driver,
        })
    }

    fn is_open(&self, connection: &Connection) -> bool {
        connection.listener.is_open()
    }

    /// A connection that works is kept, because the server may not grant another.
    fn is_broken_by(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::Unavailable && !is_server_wide(error)
    }
}

impl Connection {
    /// For how much longer the server is too newly started to grant locks.
    pub(crate) fn grace_left(&self) -> Option<Duration> {
        self.grace_ends?.checked_duration_since(Instant::now())
    }
}

/// Connects to a server or a sentinel, and sends `HELLO` alone. A full server answers once and
/// closes, and the driver would drop that answer while it waited for more.
pub(crate) async fn log_in(
    access: &Access,
    address: &Address,
    credentials: Credentials,
    pushes: impl AsyncPushSender,
) -> Result<MultiplexedConnection> {
    let mut login = (access.driver.redis_settings().clone())
        // RESP3 lets one connection carry both requests and messages.
        .set_protocol(ProtocolVersion::RESP3)
        .set_skip_set_lib_name()
        .set_db(0);
    if let Some(user) = credentials.user() {
        login = login.set_username(user);
    }
    if let Some(password) = credentials.expose_password() {
        login = login.set_password(password);
    }
    let mut target = access.driver.addr().clone();
    if let ConnectionAddr::TcpTls { host, .. } = &mut target {
        install_provider();
        let server_name = access.tls.as_ref().and_then(TlsOptions::server_name);
        *host = server_name.unwrap_or(&address.host).to_owned();
    }
    let mut server = (access.driver.clone().set_addr(target)).set_redis_settings(login);
    if let Some(tls) = &access.tls {
        // They were usable at first, so they may be in the middle of being replaced.
        server = with_certificates(server, tls, ErrorKind::Unavailable)?;
    }
    let config = AsyncConnectionConfig::new()
        .set_dns_resolver(address.clone())
        .set_connection_timeout(None)
        .set_response_timeout(None)
        .set_push_sender(pushes);
    let client = redis::Client::open(server).map_err(from_driver)?;
    let dialing = client.get_multiplexed_async_connection_with_config(&config);
    (dialing.await).map_err(|error| from_dial(error, access.driver.addr()))
}

pub(crate) async fn query<T: FromRedisValue>(
    driver: &MultiplexedConnection,
    command: &Cmd,
) -> Result<T> {
    let answer = command.query_async(&mut driver.clone()).await;
    answer.map_err(from_driver)
}

/// Asks with `HELLO`, because unlike `ROLE` and `INFO` it needs no rights.
async fn check_server(driver: &MultiplexedConnection, is_cluster: bool) -> Result<()> {
    let hello: HashMap<String, Value> = query(driver, cmd("HELLO").arg(3)).await?;
    let field = |name| (hello.get(name)).and_then(|value| String::from_redis_value_ref(value).ok());
    // It gives a version of Redis too, but its Lua is another.
    if hello.contains_key("dragonfly_version") {
        return Err(Error::unsupported(
            "it is Dragonfly, which distlock does not support; use Redis 7 or later, or Valkey",
        ));
    }
    let major = field("version").and_then(|version| version.split('.').next()?.parse::<u32>().ok());
    if major.is_some_and(|major| major < 7) {
        return Err(too_old());
    }
    match (field("mode").as_deref(), field("role").as_deref()) {
        // A replica in a cluster redirects every request by itself.
        (Some("cluster"), _) if is_cluster => Ok(()),
        (Some(mode @ ("cluster" | "sentinel")), _) => Err(Error::invalid(format!(
            "it runs in {mode} mode; use redis+{mode}://"
        ))),
        (_, Some("replica")) => Err(Error::unavailable(
            "it is a replica; locks need the primary",
        )),
        _ => Ok(()),
    }
}

async fn select(driver: &MultiplexedConnection, database: i64) -> Result<()> {
    match database {
        0 => Ok(()),
        _ => query(driver, cmd("SELECT").arg(database)).await,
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

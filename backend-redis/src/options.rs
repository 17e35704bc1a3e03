//! The URL and its options.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{Endpoint, Login, Scope, StoreIdentity, StoreUrl, TlsOptions};
use distlock_core::{Error, ErrorKind, Limits, Result};
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo};
use rustls::pki_types::ServerName;
use url::Url;

use crate::address::Address;
use crate::layout::Layout;
use crate::tls::with_certificates;

const COMMON_OPTIONS: &[&str] = &[
    Login::PASSWORD_FILE,
    "min_replicas",
    "restart_grace",
    "protocol",
];
const SENTINEL_OPTIONS: &[&str] = &["sentinel_user", "sentinel_password", SENTINEL_PASSWORD_FILE];
const SENTINEL_PASSWORD_FILE: &str = "sentinel_password_file";
const SOCKET_OPTIONS: &[&str] = &["db", "user", "pass"];

const SERVER_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

/// Everything that a URL says.
#[derive(Debug)]
pub(crate) struct Options {
    pub(crate) topology: Topology,
    /// For the servers that hold locks.
    pub(crate) access: Arc<Access>,
    pub(crate) layout: Layout,
    pub(crate) token_base: i64,
    pub(crate) min_replicas: u16,
    pub(crate) restart_grace: Duration,
}

#[derive(Debug)]
pub(crate) enum Topology {
    Single(Address),
    Sentinel(SentinelOptions),
    Cluster { seeds: Vec<Address> },
}

#[derive(Clone, Debug)]
pub(crate) struct SentinelOptions {
    pub(crate) addresses: Vec<Address>,
    pub(crate) service: String,
    pub(crate) access: Arc<Access>,
}

/// How to connect and log in, at any address.
pub(crate) struct Access {
    pub(crate) driver: ConnectionInfo,
    /// Without these, the driver's own TLS settings stand.
    pub(crate) tls: Option<TlsOptions>,
    /// A user or a password that this lacks is taken from `driver`.
    pub(crate) login: Login,
}

impl Options {
    /// One server as the driver's client would reach it, with the defaults.
    pub(crate) fn from_client(client: &redis::Client, scope: &Scope) -> Self {
        let access = Access {
            driver: client.get_connection_info().clone(),
            tls: None,
            login: Login::default(),
        };
        Self::single_server(access, scope)
    }

    pub(crate) fn parse(url: &StoreUrl) -> Result<Self> {
        let (family, form) = url.scheme().split_once('+').unwrap_or((url.scheme(), ""));
        let tls = matches!(family, "rediss" | "valkeys");
        let is_ours = tls || matches!(family, "redis" | "valkey");
        let tls_options = if tls { TlsOptions::NAMES } else { &[] };
        let allow = |own| url.allow_options(&[COMMON_OPTIONS, own, tls_options].concat());
        let options = match (family, form) {
            ("unix", "") | ("redis" | "valkey", "unix") => {
                allow(SOCKET_OPTIONS).and_then(|()| Self::socket(url))
            }
            (_, "") if is_ours => allow(&[]).and_then(|()| Self::single(url, tls)),
            (_, "cluster") if is_ours => allow(&[]).and_then(|()| Self::cluster(url, tls)),
            (_, "sentinel") if is_ours => {
                allow(SENTINEL_OPTIONS).and_then(|()| Self::sentinel(url, tls))
            }
            _ => Err(Error::invalid(format!(
                "{}:// is not a Redis scheme; use redis, rediss, valkey or valkeys, \
                 alone or with +sentinel or +cluster",
                url.scheme()
            ))),
        }?;
        Ok(Self {
            min_replicas: url.option("min_replicas")?.unwrap_or(0),
            restart_grace: restart_grace(url)?,
            ..options
        })
    }

    pub(crate) fn is_cluster(&self) -> bool {
        matches!(self.topology, Topology::Cluster { .. })
    }

    pub(crate) fn identity(&self) -> StoreIdentity {
        let (servers, service) = match &self.topology {
            Topology::Single(server) => (std::slice::from_ref(server), ""),
            Topology::Sentinel(sentinels) => (&sentinels.addresses[..], &sentinels.service[..]),
            Topology::Cluster { seeds } => (&seeds[..], ""),
        };
        let database = self.access.driver.redis_settings().db();
        let addresses = (servers.iter()).map(|server| format!("{server}/{service}/{database}"));
        StoreIdentity::new("Redis", self.layout.namespace(), addresses)
    }

    /// How much of a lease a guard may count on. A restarted server grants again after the grace, so
    /// every earlier guard must have ended by then.
    pub(crate) fn validity(&self, lease: Duration) -> Duration {
        match self.restart_grace {
            Duration::ZERO => lease,
            grace => lease.min(grace),
        }
    }

    fn single_server(access: Access, scope: &Scope) -> Self {
        Self {
            topology: Topology::Single(Address::of(&access.driver)),
            access: Arc::new(access),
            layout: Layout::new(scope.namespace()),
            token_base: scope.token_base(),
            min_replicas: 0,
            restart_grace: Duration::ZERO,
        }
    }

    fn socket(url: &StoreUrl) -> Result<Self> {
        let access = Access::parse(&format!("unix://{}", url.location()), url)?;
        Ok(Self::single_server(access, url.scope()))
    }

    fn single(url: &StoreUrl, tls: bool) -> Result<Self> {
        let [endpoint] = &url.endpoints()?[..] else {
            return Err(Error::invalid(
                "several hosts need redis+sentinel:// or redis+cluster://",
            ));
        };
        let access = Access::over_tcp(endpoint, &endpoint.path(), url, tls)?;
        Ok(Self::single_server(access, url.scope()))
    }

    fn cluster(url: &StoreUrl, tls: bool) -> Result<Self> {
        let endpoints = url.endpoints()?;
        let access = Access::over_tcp(&endpoints[0], &endpoints[0].path(), url, tls)?;
        let seeds = addresses(&endpoints, SERVER_PORT);
        Ok(Self {
            topology: Topology::Cluster { seeds },
            ..Self::single_server(access, url.scope())
        })
    }

    fn sentinel(url: &StoreUrl, tls: bool) -> Result<Self> {
        let endpoints = url.endpoints()?;
        let path = endpoints[0].path();
        let (service, database) = path.split_once('/').unwrap_or((&path, ""));
        if service.is_empty() {
            return Err(Error::invalid(
                "the URL lacks the service's name, as in redis+sentinel://host:26379/mymaster",
            ));
        }
        let access = Access::over_tcp(&endpoints[0], database, url, tls)?;
        let sentinels = SentinelOptions {
            addresses: addresses(&endpoints, SENTINEL_PORT),
            service: service.to_owned(),
            access: Arc::new(access.for_sentinels(url)?),
        };
        Ok(Self {
            topology: Topology::Sentinel(sentinels),
            ..Self::single_server(access, url.scope())
        })
    }
}

impl Access {
    /// For errors. TLS is named because a port without it leaves the handshake unanswered.
    pub(crate) fn describe(&self, server: &str, address: &Address) -> String {
        match self.driver.addr() {
            ConnectionAddr::TcpTls { .. } => format!("{server} at {address} over TLS"),
            _ => format!("{server} at {address}"),
        }
    }

    pub(crate) fn skips_verification(&self) -> bool {
        matches!(
            self.driver.addr(),
            ConnectionAddr::TcpTls { insecure: true, .. }
        )
    }

    /// Has the driver read an address, with the options and the fragment that it knows.
    fn parse(address: &str, url: &StoreUrl) -> Result<Self> {
        let mut address = Url::parse(address).map_err(bad_address)?;
        address.query_pairs_mut().extend_pairs(url.options());
        address.set_fragment(url.fragment());
        let driver = address.into_connection_info().map_err(bad_address)?;
        let (tcp, given) = (driver.tcp_settings().clone(), driver.redis_settings());
        let [user, password] = [given.username(), given.password()].map(|it| it.map(String::from));
        Ok(Self {
            driver: driver.set_tcp_settings(tcp.set_nodelay(true)),
            tls: None,
            login: url.login_as(user, password)?,
        })
    }

    fn over_tcp(endpoint: &Endpoint, database: &str, url: &StoreUrl, tls: bool) -> Result<Self> {
        let mut location = Url::parse(endpoint.expose_url()).map_err(bad_address)?;
        location.set_path(&format!("/{database}"));
        let scheme = if tls { "rediss" } else { "redis" };
        let rest = &location[url::Position::AfterScheme..];
        let access = Self::parse(&format!("{scheme}{rest}"), url)?;
        if tls {
            access.with_tls(url)
        } else {
            Ok(access)
        }
    }

    fn with_tls(self, url: &StoreUrl) -> Result<Self> {
        let verifies = |(option, _): &(&str, _)| matches!(*option, "tls_ca" | "tls_server_name");
        if self.skips_verification()
            && let Some((option, _)) = url.options().find(verifies)
        {
            return Err(Error::invalid(format!(
                "with #insecure nothing is verified against {option}; leave one of them out"
            )));
        }
        let tls = TlsOptions::from_url(url)?;
        if tls
            .server_name()
            .is_some_and(|name| ServerName::try_from(name).is_err())
        {
            return Err(Error::invalid(
                "tls_server_name is not a name that a certificate can hold",
            ));
        }
        with_certificates(self.driver.clone(), &tls, ErrorKind::Invalid)?;
        let tls = Some(tls);
        Ok(Self { tls, ..self })
    }

    /// Sentinels share the servers' TLS settings, but have their own login and no databases.
    fn for_sentinels(&self, url: &StoreUrl) -> Result<Self> {
        let mut login = Login::fixed(
            url.option("sentinel_user")?,
            url.option("sentinel_password")?,
        );
        if let Some(path) = url.option::<PathBuf>(SENTINEL_PASSWORD_FILE)? {
            login = login.with_password_file(SENTINEL_PASSWORD_FILE, &path)?;
        }
        Ok(Self {
            driver: (self.driver.clone()).set_redis_settings(RedisConnectionInfo::default()),
            tls: self.tls.clone(),
            login,
        })
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").finish_non_exhaustive()
    }
}

fn addresses(endpoints: &[Endpoint], default_port: u16) -> Vec<Address> {
    let address = |endpoint: &Endpoint| {
        let host = endpoint.host().trim_matches(['[', ']']);
        Address::new(host, endpoint.port().unwrap_or(default_port))
    };
    endpoints.iter().map(address).collect()
}

fn bad_address(why: impl fmt::Display) -> Error {
    Error::invalid(format!("bad address in the URL: {why}"))
}

fn restart_grace(url: &StoreUrl) -> Result<Duration> {
    let Some(text) = url.option::<String>("restart_grace")? else {
        return Ok(Duration::ZERO);
    };
    let bad =
        |why: String| Error::invalid(format!("bad value for the option restart_grace: {why}"));
    let leases = Limits::MIN_LEASE..=Limits::MAX_LEASE;
    match fundu_systemd::parse(&text, None, None).map(Duration::try_from) {
        Ok(Ok(grace)) if grace.is_zero() || leases.contains(&grace) => Ok(grace),
        Ok(_) => Err(bad(
            "it must be at least 100 ms and at most 30 days".to_owned()
        )),
        Err(why) => Err(bad(why.to_string())),
    }
}

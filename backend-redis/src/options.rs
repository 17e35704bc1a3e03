//! The URL and its options.

use std::path::PathBuf;
use std::time::Duration;

use distlock_core::backend::{Endpoint, Scope, StoreIdentity, StoreUrl};
use distlock_core::{Error, Limits, Result};
use redis::{ClientTlsConfig, ConnectionInfo, IntoConnectionInfo, TlsCertificates};
use url::Url;

use crate::connection::{Address, Dialer};
use crate::error::from_driver;
use crate::layout::Layout;

const COMMON_OPTIONS: &[&str] = &["min_replicas", "restart_grace", "protocol"];
const TLS_OPTIONS: &[&str] = &["tls_ca", "tls_cert", "tls_key"];
const SENTINEL_OPTIONS: &[&str] = &["sentinel_user", "sentinel_password"];
const SOCKET_OPTIONS: &[&str] = &["db", "user", "pass"];

const SERVER_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

/// Everything that a URL says.
#[derive(Debug)]
pub(crate) struct Options {
    pub(crate) topology: Topology,
    /// Reaches the servers that hold locks.
    pub(crate) dialer: Dialer,
    pub(crate) layout: Layout,
    pub(crate) token_base: i64,
    pub(crate) min_replicas: u16,
    pub(crate) restart_grace: Duration,
}

#[derive(Debug)]
pub(crate) enum Topology {
    Single(Address),
    Sentinel(Box<SentinelOptions>),
    Cluster { seeds: Vec<Address> },
}

#[derive(Debug)]
pub(crate) struct SentinelOptions {
    pub(crate) addresses: Vec<Address>,
    pub(crate) service: String,
    pub(crate) dialer: Dialer,
}

impl Options {
    /// One server, with the defaults.
    pub(crate) fn for_server(server: ConnectionInfo, scope: &Scope) -> Self {
        Self {
            topology: Topology::Single(Address::of(&server)),
            dialer: Dialer::new(server),
            layout: Layout::new(scope.namespace()),
            token_base: scope.token_base(),
            min_replicas: 0,
            restart_grace: Duration::ZERO,
        }
    }

    pub(crate) fn parse(url: &StoreUrl) -> Result<Self> {
        let (family, form) = url.scheme().split_once('+').unwrap_or((url.scheme(), ""));
        let tls = matches!(family, "rediss" | "valkeys");
        let is_ours = tls || matches!(family, "redis" | "valkey");
        let allow = |own: &[&str]| {
            url.allow_options(&[COMMON_OPTIONS, own, if tls { TLS_OPTIONS } else { &[] }].concat())
        };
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
        let database = self.dialer.database();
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

    fn socket(url: &StoreUrl) -> Result<Self> {
        let server = driver_settings(&format!("unix://{}", url.location()), url)?;
        Ok(Self::for_server(server, url.scope()))
    }

    fn single(url: &StoreUrl, tls: bool) -> Result<Self> {
        let [endpoint] = &url.endpoints()?[..] else {
            return Err(Error::invalid(
                "several hosts need redis+sentinel:// or redis+cluster://",
            ));
        };
        let server = server(endpoint, &endpoint.path(), url, tls)?;
        Ok(Self::for_server(server, url.scope()))
    }

    fn cluster(url: &StoreUrl, tls: bool) -> Result<Self> {
        let endpoints = url.endpoints()?;
        let server = server(&endpoints[0], &endpoints[0].path(), url, tls)?;
        let seeds = addresses(&endpoints, SERVER_PORT);
        Ok(Self {
            topology: Topology::Cluster { seeds },
            ..Self::for_server(server, url.scope())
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
        let server = server(&endpoints[0], database, url, tls)?;
        let mut login = redis::RedisConnectionInfo::default();
        if let Some(user) = url.option::<String>("sentinel_user")? {
            login = login.set_username(user);
        }
        if let Some(password) = url.option::<String>("sentinel_password")? {
            login = login.set_password(password);
        }
        let sentinels = SentinelOptions {
            addresses: addresses(&endpoints, SENTINEL_PORT),
            service: service.to_owned(),
            dialer: Dialer::new(server.clone().set_redis_settings(login)),
        };
        Ok(Self {
            topology: Topology::Sentinel(Box::new(sentinels)),
            ..Self::for_server(server, url.scope())
        })
    }
}

fn addresses(endpoints: &[Endpoint], default_port: u16) -> Vec<Address> {
    let address = |endpoint: &Endpoint| {
        let host = endpoint.host().trim_matches(['[', ']']);
        Address::new(host, endpoint.port().unwrap_or(default_port))
    };
    endpoints.iter().map(address).collect()
}

fn server(
    endpoint: &Endpoint,
    database: &str,
    url: &StoreUrl,
    tls: bool,
) -> Result<ConnectionInfo> {
    let mut location = Url::parse(endpoint.expose_url()).map_err(bad_address)?;
    location.set_path(&format!("/{database}"));
    let scheme = if tls { "rediss" } else { "redis" };
    let rest = &location[url::Position::AfterScheme..];
    let server = driver_settings(&format!("{scheme}{rest}"), url)?;
    if tls {
        with_certificates(server, url)
    } else {
        Ok(server)
    }
}

/// Has the driver read an address, with the options and the fragment that it knows.
fn driver_settings(address: &str, url: &StoreUrl) -> Result<ConnectionInfo> {
    let mut address = Url::parse(address).map_err(bad_address)?;
    address.query_pairs_mut().extend_pairs(url.options());
    address.set_fragment(url.fragment());
    let server = address.into_connection_info().map_err(from_driver)?;
    let tcp = server.tcp_settings().clone().set_nodelay(true);
    Ok(server.set_tcp_settings(tcp))
}

fn bad_address(why: url::ParseError) -> Error {
    Error::invalid(format!("bad address in the URL: {why}"))
}

fn with_certificates(server: ConnectionInfo, url: &StoreUrl) -> Result<ConnectionInfo> {
    let client_tls = match (read_pem(url, "tls_cert")?, read_pem(url, "tls_key")?) {
        (Some(client_cert), Some(client_key)) => Some(ClientTlsConfig {
            client_cert,
            client_key,
        }),
        (None, None) => None,
        _ => return Err(Error::invalid("tls_cert and tls_key go together")),
    };
    if url.fragment().is_some() && url.option::<PathBuf>("tls_ca")?.is_some() {
        return Err(Error::invalid(
            "with #insecure nothing is verified against tls_ca; leave one of them out",
        ));
    }
    let certificates = TlsCertificates {
        client_tls,
        root_cert: read_pem(url, "tls_ca")?,
    };
    let client = redis::Client::build_with_tls(server, certificates).map_err(|why| {
        Error::invalid(format!("bad file in tls_ca, tls_cert or tls_key: {why}")).with_source(why)
    })?;
    Ok(client.get_connection_info().clone())
}

fn read_pem(url: &StoreUrl, option: &str) -> Result<Option<Vec<u8>>> {
    let read = |path: PathBuf| {
        std::fs::read(&path).map_err(|why| {
            Error::invalid(format!("cannot read {option}={}: {why}", path.display()))
        })
    };
    url.option(option)?.map(read).transpose()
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

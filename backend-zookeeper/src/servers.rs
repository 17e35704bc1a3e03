//! The servers to try, and the addresses behind their names.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use futures_util::future::join_all;
use tokio::net::lookup_host;
use tokio::time::timeout;

pub(crate) const DEFAULT_PORT: u16 = 2181;

/// A name that takes longer is left to the driver, so that it does not hold up the other servers.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) enum Servers {
    /// Each is `host:port`.
    Hosts(Vec<String>),
    /// In the driver's syntax. Its names stay, because TLS and Kerberos check them.
    ConnectString(String),
}

impl Servers {
    /// What to give the driver. Of a name's addresses, it would try only the first that accepts a
    /// TCP connection, as a server does even when it has no quorum.
    pub(crate) async fn resolve(&self) -> Resolved {
        Resolved(match self {
            Self::Hosts(hosts) => addresses(hosts, lookup_host).await,
            Self::ConnectString(list) => list.split(',').map(str::to_owned).collect(),
        })
    }

    pub(crate) async fn are_several(&self) -> bool {
        // One server may have an address of each family.
        let Resolved(addresses) = self.resolve().await;
        let ipv6 = addresses.iter().filter(|it| it.starts_with('[')).count();
        let listed = match self {
            Self::Hosts(hosts) => hosts.len(),
            Self::ConnectString(_) => addresses.len(),
        };
        listed.max(ipv6).max(addresses.len() - ipv6) > 1
    }
}

impl fmt::Display for Servers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hosts(hosts) => f.write_str(&hosts.join(",")),
            Self::ConnectString(list) => f.write_str(list),
        }
    }
}

/// The servers for one dial, each as `[protocol://]host[:port]`.
pub(crate) struct Resolved(Vec<String>);

impl Resolved {
    pub(crate) fn connect_string(&self) -> String {
        self.0.join(",")
    }

    /// Each is `host:port`.
    pub(crate) fn addresses(&self) -> Vec<String> {
        let address = |server: &String| {
            let host = server.split_once("://").map_or(&**server, |(_, it)| it);
            match host.contains(':') && !host.ends_with(']') {
                true => host.to_owned(),
                false => format!("{host}:{DEFAULT_PORT}"),
            }
        };
        self.0.iter().map(address).collect()
    }
}

async fn addresses<F, I>(hosts: &[String], lookup: impl Fn(String) -> F) -> Vec<String>
where
    F: Future<Output = io::Result<I>>,
    I: IntoIterator<Item = SocketAddr>,
{
    let lookups = hosts
        .iter()
        .map(|host| timeout(LOOKUP_TIMEOUT, lookup(host.clone())));
    let answers = join_all(Vec::from_iter(lookups)).await;
    let mut all = Vec::new();
    for (host, answer) in hosts.iter().zip(answers) {
        match answer {
            Ok(Ok(found)) => all.extend(found.into_iter().map(|address| address.to_string())),
            _ => all.push(host.clone()),
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_address_of_a_name_is_tried_and_a_failed_lookup_stops_no_other() {
        let ensemble = ["127.0.0.1:1", "127.0.0.2:1", "[::1]:1"];
        let lookup = |host: String| async move {
            match &*host {
                "ensemble:1" => Ok(ensemble.map(|address| address.parse().unwrap())),
                "slow:1" => std::future::pending().await,
                _ => Err(io::ErrorKind::NotFound.into()),
            }
        };
        let hosts = ["slow:1", "unknown:1", "ensemble:1"].map(str::to_owned);
        let expected = [&["slow:1", "unknown:1"], &ensemble[..]].concat();
        assert_eq!(addresses(&hosts, lookup).await, expected);
    }
}

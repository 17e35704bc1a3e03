//! Where a server is, and which servers a DNS name stands for.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use redis::io::AsyncDNSResolver;
use redis::{ConnectionAddr, ConnectionInfo, RedisFuture};
use tokio::net::lookup_host;
use tokio::time::timeout;

/// The longest that one slow name may delay the questions to the URL's other hosts.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);

/// A host and a port, or the path of a socket.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address {
    pub(crate) host: Arc<str>,
    pub(crate) port: u16,
    /// Picks one server among those that share the name. If `None`, each dial looks the name up.
    resolved: Option<Arc<[SocketAddr]>>,
}

impl Address {
    pub(crate) fn new(host: &str, port: u16) -> Self {
        Self {
            host: host.into(),
            port,
            resolved: None,
        }
    }

    pub(crate) fn of(server: &ConnectionInfo) -> Self {
        match server.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                Self::new(host, *port)
            }
            socket => Self::new(&socket.to_string(), 0),
        }
    }

    /// An address for each server behind this name, or `None` if the lookup fails.
    pub(crate) async fn servers(&self) -> Option<Vec<Self>> {
        let lookup = timeout(LOOKUP_TIMEOUT, lookup_host((&*self.host, self.port)));
        let mut found = Vec::from_iter(lookup.await.ok()?.ok()?);
        found.sort();
        found.dedup();
        // A server can have an address of each family, and must not count as two sentinels.
        let (v4, v6): (Vec<_>, Vec<_>) = found.into_iter().partition(SocketAddr::is_ipv4);
        let server = |at| Self {
            resolved: Some(v4.get(at).into_iter().chain(v6.get(at)).copied().collect()),
            ..self.clone()
        };
        Some(match v4.len().max(v6.len()) {
            0 | 1 => vec![self.clone()],
            count => (0..count).map(server).collect(),
        })
    }
}

/// The driver has one host, both to dial and to expect in the certificate. We give it the name for
/// the certificate, and resolve that name to this address.
impl AsyncDNSResolver for Address {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _host: &'b str,
        _port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async {
            let found = match &self.resolved {
                Some(resolved) => resolved.to_vec(),
                None => lookup_host((&*self.host, self.port)).await?.collect(),
            };
            Ok(Box::new(found.into_iter()) as _)
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.port, self.resolved.as_deref()) {
            (0, _) => f.write_str(&self.host),
            (port, Some([first, ..])) => write!(f, "{}:{port} ({})", self.host, first.ip()),
            (port, _) => write!(f, "{}:{port}", self.host),
        }
    }
}

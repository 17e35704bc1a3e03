//! The URL and its options.

use std::time::Duration;

use distlock_core::backend::StoreUrl;
use distlock_core::{Error, Result};
use zookeeper_client::{Acl, Acls, Client, Connector};

use crate::servers::Servers;

const DEFAULT_PORT: u16 = 2181;

/// How to reach the servers, and how to make nodes there.
pub(crate) struct Options {
    connector: Connector,
    /// Without the chroot: paths are absolute, so that it can be created.
    pub(crate) servers: Servers,
    /// Empty, or a path such as `/a/b`.
    pub(crate) chroot: String,
    pub(crate) acls: Vec<Acl>,
}

impl Options {
    pub(crate) fn from_url(url: &StoreUrl) -> Result<Self> {
        if url.scheme() != "zookeeper" {
            return Err(Error::invalid(format!(
                "a ZooKeeper URL starts with zookeeper://, not {}://",
                url.scheme()
            )));
        }
        url.allow_options(&["acl"])?;
        let endpoints = url.endpoints()?;
        let servers: Vec<_> = endpoints
            .iter()
            .map(|server| {
                format!(
                    "{}:{}",
                    server.host(),
                    server.port().unwrap_or(DEFAULT_PORT)
                )
            })
            .collect();
        let login = match (endpoints[0].user(), endpoints[0].password()) {
            (Some(user), Some(password)) => Some(format!("{user}:{password}")),
            (None, None) => None,
            _ => return Err(Error::invalid("a digest login needs a user and a password")),
        };
        let acls = match (url.option::<String>("acl")?.as_deref(), &login) {
            (Some("open"), _) | (None, None) => Acls::anyone_all(),
            (Some("creator") | None, Some(_)) => Acls::creator_all(),
            (Some("creator"), None) => return Err(Error::invalid("acl=creator needs a login")),
            (Some(_), _) => return Err(Error::invalid("the option acl is open or creator")),
        };
        let connector = login.iter().fold(Client::connector(), |connector, login| {
            connector.with_auth("digest", login.as_bytes())
        });
        let chroot = endpoints[0].path();
        Self::new(connector, Servers::Hosts(servers), &chroot, acls)
    }

    pub(crate) fn from_cluster(
        connector: Connector,
        cluster: &str,
        acls: Acls<'_>,
    ) -> Result<Self> {
        // The slashes of `tcp://` do not start the chroot.
        let last_host = cluster.rfind("://").map_or(0, |at| at + "://".len());
        let end = cluster[last_host..]
            .find('/')
            .map_or(cluster.len(), |at| last_host + at);
        let chroot = cluster[end..].trim_matches('/');
        // A connect string has no escapes, so a comma that leads to no server is left alone.
        if let Some((first, rest)) = chroot.split_once(',')
            && (rest.contains(':') || rest.ends_with(&format!("/{first}")))
        {
            return Err(Error::invalid(
                "the chroot comes once, after the last server, as in host1:2181,host2:2181/chroot",
            ));
        }
        let servers = Servers::ConnectString(cluster[..end].to_owned());
        Self::new(connector, servers, chroot, acls)
    }

    fn new(connector: Connector, servers: Servers, chroot: &str, acls: Acls<'_>) -> Result<Self> {
        if chroot.split('/').next() == Some("zookeeper") {
            return Err(Error::invalid(
                "/zookeeper belongs to the servers, and cannot be the chroot",
            ));
        }
        Ok(Self {
            // Validities rest on the driver's default pace of pings, and the client does the retrying.
            connector: connector
                .with_connection_timeout(Duration::ZERO)
                .with_readonly(false)
                .with_fail_eagerly(),
            servers,
            chroot: match chroot {
                "" => String::new(),
                path => format!("/{path}"),
            },
            acls: acls.to_vec(),
        })
    }

    pub(crate) fn connector(&self, session_timeout: Duration) -> Connector {
        self.connector.clone().with_session_timeout(session_timeout)
    }
}

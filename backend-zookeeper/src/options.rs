//! The URL and its options.

use std::time::Duration;

use distlock_core::backend::{Login, StoreUrl};
use distlock_core::{Error, Result};
use zookeeper_client::{Acl, Acls, Client, Connector};

use crate::digest::{Identities, incomplete_login};
use crate::layout::is_node_name;
use crate::servers::{DEFAULT_PORT, Servers};

/// How to reach the servers, and how to make nodes there.
pub(crate) struct Options {
    connector: Connector,
    /// Without the chroot: paths are absolute, so that it can be created.
    pub(crate) servers: Servers,
    /// Empty, or a path such as `/a/b`.
    pub(crate) chroot: String,
    pub(crate) acls: Vec<Acl>,
    pub(crate) login: Login,
    pub(crate) identities: Identities,
}

impl Options {
    pub(crate) fn from_url(url: &StoreUrl) -> Result<Self> {
        if url.scheme() != "zookeeper" {
            return Err(Error::invalid(format!(
                "a ZooKeeper URL starts with zookeeper://, not {}://",
                url.scheme()
            )));
        }
        url.allow_options(&["acl", Login::PASSWORD_FILE])?;
        let endpoints = url.endpoints()?;
        if endpoints.iter().any(|server| server.port() == Some(0)) {
            return Err(Error::invalid(
                "port 0 makes an invalid address; give the server's port",
            ));
        }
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
        let login = url.login()?;
        if login.user().is_some() != login.has_password() && !login.has_callback() {
            return Err(incomplete_login());
        }
        let acl = url.option::<String>("acl")?;
        let acls = match (acl.as_deref(), login.has_password()) {
            (Some("open"), _) | (None, false) => Acls::anyone_all(),
            (Some("creator") | None, true) => Acls::creator_all(),
            (Some("creator"), false) => return Err(Error::invalid("acl=creator needs a login")),
            (Some(_), _) => return Err(Error::invalid("the option acl is open or creator")),
        };
        let (servers, chroot) = (Servers::Hosts(servers), endpoints[0].path());
        let options = Self::new(Client::connector(), servers, &chroot, acls)?;
        Ok(Self { login, ..options })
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
        if !chroot.is_empty() && !chroot.split('/').all(is_node_name) {
            return Err(Error::invalid(format!(
                "{chroot:?} cannot be the chroot: it has a part that is empty, is . or .., or \
                 has a character that ZooKeeper forbids"
            )));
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
            login: Login::default(),
            identities: Identities::default(),
        })
    }

    pub(crate) fn connector(&self, session_timeout: Duration) -> Connector {
        self.connector.clone().with_session_timeout(session_timeout)
    }
}

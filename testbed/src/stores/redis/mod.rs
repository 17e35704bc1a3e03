//! Redis and Valkey: one server, with or without TLS, Sentinel, or Cluster.

mod admin;
mod cluster;
mod layout;
mod sentinel;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use distlock_conformance::containers::{Node, Site, wait_for};

use self::admin::{ADMIN, call, text};
use super::{Store, new_user, nodes_up};
use crate::address::{Address, PASSWORD, USER};
use crate::certificates::Certificates;
use crate::peers::Peers;
use crate::{Setup, words};

/// The account of replicas and sentinels. Turning it off cuts a server off from them.
const PEER: &str = "peer";

/// What precedes a port in redirections, slot maps, and sentinels' replies and events.
const BEFORE_A_PORT: [&str; 6] = [
    "127.0.0.1:",
    "127.0.0.1 ",
    "127.0.0.1\r\n:",
    "127.0.0.1\r\n$5\r\n",
    "port\r\n:",
    "port\r\n$5\r\n",
];

pub(super) struct Redis {
    setup: Setup,
    /// The servers, then the sentinels.
    nodes: Vec<Node>,
    /// Plain ports, even where the URL names one with TLS.
    servers: Vec<SocketAddr>,
    sentinels: Vec<SocketAddr>,
    /// Where cluster nodes reach each other.
    buses: Vec<SocketAddr>,
    peers: Peers,
    address: Address,
}

pub(super) async fn plan(setup: Setup, site: &Arc<Site>, args: &[String]) -> Result<Redis> {
    let sentinels = site.ports(if setup == Setup::RedisSentinel { 3 } else { 0 })?;
    let servers = site.ports(setup.node_count() - sentinels.len())?;
    let (mut peers, mut buses) = (Peers::default(), Vec::new());
    let (address, settings) = match setup {
        Setup::RedisTls => with_tls(site)?,
        Setup::RedisSentinel => {
            let address = Address::new("redis+sentinel", sentinels.clone()).with_user(USER);
            (
                address.with_path(&format!("/{}", sentinel::SERVICE)),
                sentinel::settings(&servers),
            )
        }
        Setup::RedisCluster => {
            let settings;
            (buses, settings) = cluster::settings(site, &servers, &mut peers).await?;
            (
                Address::new("redis+cluster", servers.clone()).with_user(USER),
                settings,
            )
        }
        _ => (
            Address::new(setup.product().name(), servers.clone()),
            vec![String::new()],
        ),
    };
    let node = |port: SocketAddr, settings: String, args: &[String]| {
        let dir = site.path(&port.port().to_string());
        let mut command = words![
            format!("{}-server", setup.product().name()),
            format!("{dir}/conf")
        ];
        command.extend_from_slice(args);
        let config = format!(
            "dir {dir}\nbind {}\nport {}\n{settings}",
            port.ip(),
            port.port()
        );
        Node::new(site, dir, command).with_file("conf", config + &accounts())
    };
    // With the default user on, a peer whose login fails would carry on as that user.
    let anonymous = if address.login.is_some() {
        "user default off\n"
    } else {
        ""
    };
    let mut nodes = Vec::new();
    for (&server, settings) in servers.iter().zip(settings) {
        nodes.push(node(
            server,
            format!("{settings}{anonymous}{}", replication()),
            args,
        ));
    }
    for &port in &sentinels {
        nodes.push(node(
            port,
            sentinel::config(&servers),
            &["--sentinel".to_owned()],
        ));
    }
    Ok(Redis {
        setup,
        nodes,
        servers,
        sentinels,
        buses,
        peers,
        address,
    })
}

fn accounts() -> String {
    [ADMIN, USER, PEER]
        .map(|user| format!("user {user} on >{PASSWORD} ~* &* +@all\n"))
        .concat()
}

fn replication() -> String {
    format!(
        "masteruser {PEER}\nmasterauth {PASSWORD}\n\
         repl-diskless-sync-delay 0\nrepl-ping-replica-period 1\n"
    )
}

fn with_tls(site: &Site) -> Result<(Address, Vec<String>)> {
    let (tls, port) = (Certificates::issue(site)?, site.port()?);
    let address = Address::new("rediss", vec![port])
        .with_user(USER)
        .with_options(tls.url_options(["tls_ca", "tls_cert", "tls_key"]));
    let settings = format!(
        "tls-port {}\ntls-ca-cert-file {}\ntls-cert-file {}\ntls-key-file {}\n",
        port.port(),
        tls.authority,
        tls.server.certificate,
        tls.server.key,
    );
    Ok((address, vec![settings]))
}

impl Redis {
    async fn servers_up(&self) -> Vec<SocketAddr> {
        let up = nodes_up(&self.nodes[..self.servers.len()]).await;
        up.into_iter().map(|node| self.servers[node]).collect()
    }

    /// The keys that match, each with the primary that has it.
    async fn keys(&self, pattern: &str) -> Result<Vec<(SocketAddr, String)>> {
        let mut keys = Vec::new();
        for server in self.servers_up().await {
            if is_primary(server).await? {
                let found = call(server, &["KEYS", pattern]).await?;
                keys.extend(found.into_iter().map(|key| (server, key)));
            }
        }
        Ok(keys)
    }

    async fn on_every_server(&self, command: &[&str]) -> Result<()> {
        for server in self.servers_up().await {
            call(server, command).await?;
        }
        Ok(())
    }

    fn index_of(&self, port: u16) -> Result<usize> {
        self.servers
            .iter()
            .position(|server| server.port() == port)
            .context("an unknown server")
    }
}

async fn is_primary(server: SocketAddr) -> Result<bool> {
    Ok(call(server, &["ROLE"])
        .await?
        .first()
        .is_some_and(|role| role == "master"))
}

#[async_trait]
impl Store for Redis {
    fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    fn address(&self) -> Address {
        self.address.clone()
    }

    fn announced(&self) -> (Vec<SocketAddr>, &'static [&'static str]) {
        match self.setup {
            Setup::RedisSentinel => (self.servers.clone(), &BEFORE_A_PORT),
            Setup::RedisCluster => (Vec::new(), &BEFORE_A_PORT),
            _ => (Vec::new(), &[]),
        }
    }

    async fn cli(&self) -> Result<Vec<String>> {
        let server = self.servers[self.leader("", "").await?];
        let mut words = words![
            format!("{}-cli", self.setup.product().name()),
            "-p",
            server.port()
        ];
        words.extend(words![
            "-c",
            "-e",
            "--no-auth-warning",
            "--user",
            ADMIN,
            "--pass",
            PASSWORD
        ]);
        Ok(words)
    }

    async fn initialise(&self) -> Result<()> {
        if self.setup == Setup::RedisCluster {
            wait_for(&self.nodes, || self.on_every_server(&["PING"])).await?;
            cluster::form(&self.nodes, &self.servers, &self.buses).await?;
        }
        Ok(())
    }

    async fn check_ready(&self) -> Result<()> {
        for &server in &self.servers {
            call(server, &["PING"]).await?;
            let info = text(server, &["INFO", "replication"]).await?;
            let is_syncing = info.contains("master_link_status:down")
                || info.matches("state=online").count() != info.matches(",state=").count();
            ensure!(!is_syncing, "{server} is still syncing: {info}");
        }
        match self.setup {
            Setup::RedisSentinel => sentinel::check_ready(&self.servers, &self.sentinels).await,
            Setup::RedisCluster => cluster::check_ready(&self.servers).await,
            _ => Ok(()),
        }
    }

    async fn save(&self) -> Result<()> {
        wait_for(&self.nodes, || self.on_every_server(&["SAVE"])).await
    }

    async fn leader(&self, namespace: &str, name: &str) -> Result<usize> {
        match self.setup {
            Setup::RedisSentinel => {
                let up = nodes_up(&self.nodes[self.servers.len()..]).await;
                let sentinel = self.sentinels[*up.first().context("no sentinel is running")?];
                self.index_of(sentinel::primary(sentinel).await?)
            }
            Setup::RedisCluster => {
                let key = layout::key(namespace, name);
                self.index_of(cluster::owner(&self.servers_up().await, &key).await?)
            }
            _ => Ok(0),
        }
    }

    async fn set_isolated(&self, node: usize, isolated: bool) -> Result<()> {
        self.peers.set_isolated(node, isolated);
        let (state, password) = if isolated {
            ("off", "wrong")
        } else {
            ("on", PASSWORD)
        };
        let server = self.servers[node];
        call(server, &["ACL", "SETUSER", PEER, state]).await?;
        call(server, &["CONFIG", "SET", "masterauth", password]).await?;
        if isolated {
            call(server, &["CLIENT", "KILL", "TYPE", "master"]).await?;
        }
        // A sentinel logs in once for each connection, so those that failed to must reconnect.
        let stale = if isolated { PEER } else { "default" };
        call(server, &["CLIENT", "KILL", "USER", stale])
            .await
            .map(drop)
    }

    async fn least_rights(&self, namespace: &str) -> Result<Address> {
        let user = new_user();
        let rights = layout::rights(namespace, self.setup == Setup::RedisCluster)?;
        let command = format!("ACL SETUSER {user} on >{PASSWORD} {rights}");
        self.on_every_server(&command.split_ascii_whitespace().collect::<Vec<_>>())
            .await?;
        Ok(self.address().with_user(&user))
    }

    async fn stored_items(&self, namespace: &str) -> Result<u64> {
        Ok(self
            .keys(&layout::namespace_pattern(namespace))
            .await?
            .len()
            .try_into()?)
    }

    async fn erase(&self, namespace: &str, name: &str) -> Result<()> {
        let keys = self
            .keys(&format!("*{}", layout::key(namespace, name)))
            .await?;
        if let Some(&(server, _)) = keys.first() {
            let keys = keys.iter().map(|(_, key)| key.as_str());
            call(server, &["DEL"].into_iter().chain(keys).collect::<Vec<_>>()).await?;
        }
        Ok(())
    }

    async fn drop_caches(&self) -> Result<()> {
        self.on_every_server(&["SCRIPT", "FLUSH"]).await
    }
}

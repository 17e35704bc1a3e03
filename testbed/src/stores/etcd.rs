//! etcd: one member, three, one behind TLS and a login, or one behind the gRPC proxy.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use distlock_conformance::containers::{Node, Site, wait_for};

use super::{Store, ask, new_user, nodes_up};
use crate::address::{Address, PASSWORD, USER};
use crate::certificates::Certificates;
use crate::peers::{Peers, find};
use crate::{Setup, words};

pub(super) struct Etcd {
    /// The members, and then the proxy if there is one.
    nodes: Vec<Node>,
    clients: Vec<SocketAddr>,
    proxy: Option<SocketAddr>,
    /// Plain HTTP, even where clients need TLS.
    metrics: Vec<SocketAddr>,
    peers: Peers,
    tls: Option<Certificates>,
}

pub(super) async fn plan(setup: Setup, site: &Arc<Site>, args: &[String]) -> Result<Etcd> {
    let count = setup.node_count();
    let (clients, metrics, rafts) = (site.ports(count)?, site.ports(count)?, site.ports(count)?);
    let tls = (setup == Setup::EtcdTls)
        .then(|| Certificates::issue(site))
        .transpose()?;
    let scheme = if tls.is_some() { "https" } else { "http" };
    let mut peers = Peers::default();
    let gates = peers.open_gates(site, &rafts, sender).await?;
    let members = gates
        .iter()
        .enumerate()
        .map(|(index, gate)| format!("m{index}=http://{gate}"));
    let members = members.collect::<Vec<_>>().join(",");
    let node = |index: usize| {
        let dir = site.path(&format!("etcd{index}"));
        let mut command = words![
            "etcd",
            format!("--name=m{index}"),
            format!("--data-dir={dir}/data"),
            format!("--listen-client-urls={scheme}://{}", clients[index]),
            format!("--advertise-client-urls={scheme}://{}", clients[index]),
            format!("--listen-metrics-urls=http://{}", metrics[index]),
            format!("--listen-peer-urls=http://{}", rafts[index]),
            format!("--initial-advertise-peer-urls=http://{}", gates[index]),
            format!("--initial-cluster={members}"),
            "--logger=zap",
            "--log-level=error",
        ];
        command.extend(tls.iter().flat_map(security_flags));
        command.extend_from_slice(args);
        Node::new(site, dir, command)
    };
    let proxy = (setup == Setup::EtcdProxy)
        .then(|| site.port())
        .transpose()?;
    let proxy_node = proxy.map(|address| proxy_node(site, address, clients[0]));
    Ok(Etcd {
        nodes: (0..count).map(node).chain(proxy_node).collect(),
        clients,
        proxy,
        metrics,
        peers,
        tls,
    })
}

fn proxy_node(site: &Arc<Site>, address: SocketAddr, member: SocketAddr) -> Node {
    let dir = site.path("proxy");
    let command = words![
        "etcd",
        "grpc-proxy",
        "start",
        format!("--endpoints={member}"),
        format!("--listen-addr={address}"),
        format!("--advertise-client-url={address}"),
        format!("--data-dir={dir}/data"),
    ];
    Node::new(site, dir, command)
}

/// Members name their own advertised URL in a header of every Raft request.
fn sender(gates: &[SocketAddr], request: &[u8]) -> Option<usize> {
    gates
        .iter()
        .position(|gate| find(request, &format!("X-Peerurls: http://{gate}")).is_some())
}

fn security_flags(tls: &Certificates) -> Vec<String> {
    words![
        "--client-cert-auth",
        format!("--trusted-ca-file={}", tls.authority),
        format!("--cert-file={}", tls.server.certificate),
        format!("--key-file={}", tls.server.key),
        // A simple token lives on while it is used. A JWT expires in the middle of a hold.
        format!(
            "--auth-token=jwt,sign-method=HS256,priv-key={},ttl=3s",
            tls.server.key
        ),
        "--bcrypt-cost=4",
    ]
}

impl Etcd {
    fn members(&self) -> &[Node] {
        &self.nodes[..self.clients.len()]
    }

    async fn get(&self, node: usize, path: &str) -> Result<String> {
        ask(self.metrics[node], &format!("GET {path} HTTP/1.0\r\n\r\n")).await
    }

    async fn json(&self, args: &[&str]) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(
            &self.administer(&[args, &["-w", "json"]].concat()).await?,
        )?)
    }

    async fn add_user(&self, user: &str, prefix: &str) -> Result<()> {
        self.administer(&["role", "add", user]).await?;
        self.administer(&[
            "role",
            "grant-permission",
            "--prefix",
            user,
            "readwrite",
            prefix,
        ])
        .await?;
        self.administer(&["user", "add", &format!("{user}:{PASSWORD}")])
            .await?;
        self.administer(&["user", "grant-role", user, user])
            .await
            .map(drop)
    }
}

#[async_trait]
impl Store for Etcd {
    fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    fn address(&self) -> Address {
        let endpoints = self.proxy.map_or(self.clients.clone(), |proxy| vec![proxy]);
        match &self.tls {
            None => Address::new("etcd", endpoints),
            Some(tls) => Address::new("etcds", endpoints)
                .with_user(USER)
                .with_options(tls.url_options(["tls_ca", "tls_cert", "tls_key"])),
        }
    }

    async fn cli(&self) -> Result<Vec<String>> {
        let mut words = words!["etcdctl", "--dial-timeout=10s", "--command-timeout=30s"];
        let up = nodes_up(self.members())
            .await
            .into_iter()
            .map(|node| self.clients[node].to_string());
        words.push(format!("--endpoints={}", up.collect::<Vec<_>>().join(",")));
        if let Some(tls) = &self.tls {
            words.push(format!("--cacert={}", tls.authority));
            words.push(format!("--cert={}", tls.admin.certificate));
            words.push(format!("--key={}", tls.admin.key));
        }
        Ok(words)
    }

    async fn initialise(&self) -> Result<()> {
        if self.tls.is_some() {
            wait_for(&self.nodes, || self.check_ready()).await?;
            self.add_user(USER, "").await?;
            self.add_user("root", "").await?;
            self.administer(&["auth", "enable"]).await?;
        }
        Ok(())
    }

    async fn check_ready(&self) -> Result<()> {
        for node in 0..self.members().len() {
            let health = self.get(node, "/health").await?;
            ensure!(
                health.contains(r#""health":"true""#),
                "member {node} says {health}"
            );
            // The metrics port can open before the clients' does.
            tokio::net::TcpStream::connect(self.clients[node]).await?;
        }
        if let Some(proxy) = self.proxy {
            let read = words!["etcdctl", format!("--endpoints={proxy}"), "get", "any"];
            self.nodes[0].run(&read).await?;
        }
        Ok(())
    }

    async fn leader(&self, _namespace: &str, _name: &str) -> Result<usize> {
        let mut leaders = Vec::new();
        for node in nodes_up(self.members()).await {
            let metrics = self.get(node, "/metrics").await.unwrap_or_default();
            leaders.extend(
                metrics
                    .contains("\netcd_server_is_leader 1")
                    .then_some(node),
            );
        }
        ensure!(leaders.len() == 1, "the leaders are {leaders:?}");
        Ok(leaders[0])
    }

    async fn set_isolated(&self, node: usize, isolated: bool) -> Result<()> {
        self.peers.set_isolated(node, isolated);
        Ok(())
    }

    async fn least_rights(&self, namespace: &str) -> Result<Address> {
        let user = new_user();
        self.add_user(&user, &format!("/{namespace}/")).await?;
        Ok(self.address().with_user(&user))
    }

    async fn stored_items(&self, namespace: &str) -> Result<u64> {
        let range = self
            .json(&["get", "--prefix", "--limit=1", &format!("/{namespace}/")])
            .await?;
        // A count of zero is left out.
        Ok(range["count"].as_u64().unwrap_or(0))
    }

    async fn erase(&self, namespace: &str, name: &str) -> Result<()> {
        self.administer(&["del", "--prefix", &format!("/{namespace}/{name}/")])
            .await
            .map(drop)
    }

    async fn drop_caches(&self) -> Result<()> {
        // A new revision, since compacting the same one twice is an error.
        let put = self.json(&["put", "testbed-compaction", "now"]).await?;
        let revision = put["header"]["revision"]
            .as_u64()
            .context("a put has a revision")?;
        self.administer(&["compact", "--physical", &revision.to_string()])
            .await
            .map(drop)
    }
}

//! ZooKeeper: one server, with or without a login, or an ensemble of three.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use distlock_conformance::containers::{Node, Site, wait_for};
use zookeeper_client::{Acl, Acls, AuthId, Client, CreateMode, Error, Permission};

use super::{Store, ask, nodes_up};
use crate::address::{Address, PASSWORD, USER};
use crate::peers::{Peers, find};
use crate::{Setup, words};

/// Debian's jars, then those under the official image's working directory.
const CLASS_PATH: &str = "/usr/share/java/zookeeper.jar:/usr/share/java/slf4j-simple.jar:lib/*";

/// A quick start matters more to tests than top speed.
const JVM_FLAGS: [&str; 5] = [
    "-Xmx512m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
];

/// The timers of ZooKeeper's sample configuration. The admin server would take a fixed port.
const SETTINGS: &str = "\
tickTime=2000
initLimit=10
syncLimit=5
admin.enableServer=false
jmx.log4j.disable=true
";

pub(super) struct Zookeeper {
    setup: Setup,
    nodes: Vec<Node>,
    clients: Vec<SocketAddr>,
    peers: Peers,
}

pub(super) async fn plan(setup: Setup, site: &Arc<Site>, args: &[String]) -> Result<Zookeeper> {
    let clients = site.ports(setup.node_count())?;
    let mut peers = Peers::default();
    let members = match clients.len() {
        1 => vec![String::new()],
        count => ensemble(site, count, &mut peers).await?,
    };
    let (flags, settings): (Vec<_>, Vec<_>) =
        args.iter().cloned().partition(|it| it.starts_with('-'));
    let node = |index: usize| {
        let dir = site.path(&format!("zookeeper{index}"));
        let mut command = words!["java", "-cp", CLASS_PATH];
        command.extend(
            JVM_FLAGS
                .map(str::to_owned)
                .into_iter()
                .chain(flags.clone()),
        );
        command.push("org.apache.zookeeper.server.quorum.QuorumPeerMain".to_owned());
        command.push(format!("{dir}/zoo.cfg"));
        let config = format!(
            "dataDir={dir}\nclientPortAddress=127.0.0.1\nclientPort={}\n{SETTINGS}{}{}\n",
            clients[index].port(),
            members[index],
            settings.join("\n"),
        );
        let id = (index + 1).to_string();
        Node::new(site, dir, command)
            .with_file("zoo.cfg", config)
            .with_file("myid", id)
    };
    Ok(Zookeeper {
        setup,
        nodes: (0..clients.len()).map(node).collect(),
        clients,
        peers,
    })
}

/// Each server's list of the ensemble, in which its peers are behind gates that only it uses.
async fn ensemble(site: &Site, count: usize, peers: &mut Peers) -> Result<Vec<String>> {
    let table = || {
        (0..count)
            .map(|_| site.ports(count))
            .collect::<Result<Vec<_>>>()
    };
    // `[from][to]` is where one server finds another, so `[to][to]` is where that one listens.
    let (quorum, election) = (table()?, table()?);
    let mut lists = vec![String::new(); count];
    for (from, to) in (0..count).flat_map(|from| (0..count).map(move |to| (from, to))) {
        let (address, vote_port) = (quorum[from][to], election[from][to].port());
        lists[from] += &format!("server.{}={address}:{vote_port}\n", to + 1);
        if from == to {
            continue;
        }
        peers
            .open_gate(address, (to, quorum[to][to]), move |_| Some(from))
            .await?;
        // A voter opens with its own address, and may be called back there, around the gate.
        let (own, gated) = (
            election[from][from].to_string(),
            election[to][from].to_string(),
        );
        let redirect = move |greeting: &mut [u8]| {
            if let Some(start) = find(greeting, &own) {
                greeting[start..][..own.len()].copy_from_slice(gated.as_bytes());
            }
            Some(from)
        };
        peers
            .open_gate(election[from][to], (to, election[to][to]), redirect)
            .await?;
    }
    Ok(lists)
}

impl Zookeeper {
    fn chroot(&self) -> &'static str {
        if self.setup == Setup::Zookeeper {
            ""
        } else {
            "/locks"
        }
    }

    async fn mode(&self, node: usize) -> Result<String> {
        // A server that is still starting can accept the question and never close the connection.
        let asking = ask(self.clients[node], "srvr");
        let status = tokio::time::timeout(Duration::from_secs(2), asking).await??;
        let mode = status.lines().find_map(|line| line.strip_prefix("Mode: "));
        Ok(mode
            .with_context(|| format!("server {node} says {status}"))?
            .to_owned())
    }

    /// A session on the leader, with the login of the URLs that have one.
    async fn session(&self) -> Result<Client> {
        let open = || async {
            let leader = self.clients[self.leader("", "").await?];
            let session = Client::connector()
                .with_session_timeout(Duration::from_secs(30))
                .with_auth("digest", format!("{USER}:{PASSWORD}").as_bytes())
                .connect(&leader.to_string())
                .await?;
            session.sync("/").await?;
            Ok(session)
        };
        wait_for(&self.nodes, open).await
    }
}

#[async_trait]
impl Store for Zookeeper {
    fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    fn address(&self) -> Address {
        let address = Address::new("zookeeper", self.clients.clone()).with_path(self.chroot());
        if self.setup == Setup::ZookeeperDigest {
            address.with_user(USER)
        } else {
            address
        }
    }

    async fn cli(&self) -> Result<Vec<String>> {
        let mut words = words!["java", "-cp", CLASS_PATH];
        words.extend(JVM_FLAGS.map(str::to_owned));
        words.extend(words![
            "org.apache.zookeeper.ZooKeeperMain",
            "-server",
            self.address().hosts()
        ]);
        Ok(words)
    }

    async fn initialise(&self) -> Result<()> {
        if !self.chroot().is_empty() {
            wait_for(&self.nodes, || self.check_ready()).await?;
            let acl = [match self.setup {
                Setup::ZookeeperDigest => Acl::new(
                    Permission::CREATE | Permission::DELETE | Permission::READ,
                    AuthId::authed(),
                ),
                _ => Acl::new(Permission::ALL, AuthId::anyone()),
            }];
            let options = CreateMode::Persistent.with_acls(Acls::new(&acl));
            let session = self.session().await?;
            session.create(self.chroot(), &[], &options).await?;
        }
        Ok(())
    }

    async fn check_ready(&self) -> Result<()> {
        for node in 0..self.nodes.len() {
            self.mode(node).await?;
        }
        self.leader("", "").await.map(drop)
    }

    async fn leader(&self, _namespace: &str, _name: &str) -> Result<usize> {
        let mut leaders = Vec::new();
        for node in nodes_up(&self.nodes).await {
            let leads = self.mode(node).await.is_ok_and(|mode| mode != "follower");
            leaders.extend(leads.then_some(node));
        }
        ensure!(leaders.len() == 1, "the leaders are {leaders:?}");
        Ok(leaders[0])
    }

    async fn set_isolated(&self, node: usize, isolated: bool) -> Result<()> {
        self.peers.set_isolated(node, isolated);
        Ok(())
    }

    /// The login may only create, delete and read under the chroot as it is.
    async fn least_rights(&self, _namespace: &str) -> Result<Address> {
        Ok(self.address())
    }

    async fn stored_items(&self, namespace: &str) -> Result<u64> {
        let root = format!("{}/@{namespace}", self.chroot());
        match self.session().await?.count_descendants_number(&root).await {
            Err(Error::NoNode) => Ok(0),
            count => Ok(count?.try_into()?),
        }
    }

    async fn erase(&self, namespace: &str, name: &str) -> Result<()> {
        let lock = format!("{}/@{namespace}/{name}", self.chroot());
        // Fails if a claim goes between the listing and the deletion.
        wait_for(&self.nodes, || async {
            delete_children(&self.session().await?, &lock).await
        })
        .await
    }
}

/// In one transaction, so that no waiter is granted the lock on the way.
async fn delete_children(session: &Client, path: &str) -> Result<()> {
    let children = match session.list_children(path).await {
        Err(Error::NoNode) => return Ok(()),
        children => children?,
    };
    let mut transaction = session.new_multi_writer();
    for child in children {
        transaction.add_delete(&format!("{path}/{child}"), None)?;
    }
    transaction.commit().await?;
    Ok(())
}

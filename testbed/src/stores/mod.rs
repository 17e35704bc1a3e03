//! What differs between stores: command lines, readiness, and administration.

mod etcd;
mod mysql;
mod postgres;
mod redis;
mod zookeeper;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, bail};
use async_trait::async_trait;
use distlock_conformance::containers::{Node, Site};

use crate::Setup;
use crate::address::Address;
use crate::product::Product;

#[async_trait]
pub(crate) trait Store: Send + Sync {
    fn nodes(&self) -> &[Node];

    fn address(&self) -> Address;

    /// The address that leaves out a pooler.
    fn direct_address(&self) -> Address {
        self.address()
    }

    /// Endpoints that clients learn of from replies, and what precedes a port there.
    fn announced(&self) -> (Vec<SocketAddr>, &'static [&'static str]) {
        (Vec::new(), &[])
    }

    /// The store's own client, logged in as an administrator.
    async fn cli(&self) -> Result<Vec<String>>;

    /// Fills the nodes' empty directories, before they start.
    async fn prepare(&self) -> Result<()> {
        Ok(())
    }

    /// Creates accounts or forms the cluster, after a start from empty directories.
    async fn initialise(&self) -> Result<()> {
        Ok(())
    }

    /// Succeeds if every node serves and has its place among the others.
    async fn check_ready(&self) -> Result<()>;

    /// Writes to disk what a kill would lose.
    async fn save(&self) -> Result<()> {
        Ok(())
    }

    /// The node that orders the lock's writes. Fails during an election.
    async fn leader(&self, _namespace: &str, _name: &str) -> Result<usize> {
        Ok(0)
    }

    /// Replaces a killed leader, where the servers do not elect one themselves.
    async fn fail_over(&self) -> Result<()> {
        Ok(())
    }

    /// Readies a node's directory for each start.
    async fn before_start(&self, _node: usize) -> Result<()> {
        Ok(())
    }

    async fn set_isolated(&self, _node: usize, _isolated: bool) -> Result<()> {
        bail!("a lone server has no peers")
    }

    /// Creates an account with the documented rights to the namespace.
    async fn least_rights(&self, namespace: &str) -> Result<Address>;

    async fn stored_items(&self, namespace: &str) -> Result<u64>;

    async fn erase(&self, namespace: &str, name: &str) -> Result<()>;

    async fn drop_caches(&self) -> Result<()> {
        bail!("this store has no caches to drop")
    }

    /// Like [`administer`](Self::administer), with the client connected to this node.
    async fn administer_node(&self, _node: usize, _args: &[&str]) -> Result<String> {
        bail!("this store's client cannot be given a node")
    }

    /// Runs [`cli`](Self::cli) to its end.
    async fn administer(&self, args: &[&str]) -> Result<String> {
        let mut words = self.cli().await?;
        words.extend(args.iter().map(|&arg| arg.to_owned()));
        match nodes_up(self.nodes()).await.first() {
            Some(&node) => self.nodes()[node].run(&words).await,
            None => bail!("no server is running"),
        }
    }
}

/// Lays a set-up out, and starts nothing. `args` go to every server that stores data.
pub(crate) async fn plan(
    setup: Setup,
    site: &Arc<Site>,
    args: &[String],
) -> Result<Box<dyn Store>> {
    Ok(match setup.product() {
        Product::Redis | Product::Valkey => Box::new(redis::plan(setup, site, args).await?),
        Product::Mysql | Product::Mariadb => Box::new(mysql::plan(setup, site, args)?),
        Product::Postgres | Product::Pgbouncer => Box::new(postgres::plan(setup, site, args)?),
        Product::Etcd => Box::new(etcd::plan(setup, site, args).await?),
        Product::Zookeeper | Product::Curator => {
            Box::new(zookeeper::plan(setup, site, args).await?)
        }
    })
}

async fn nodes_up(nodes: &[Node]) -> Vec<usize> {
    let mut up = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        if node.is_up().await {
            up.push(index);
        }
    }
    up
}

/// Sends text, and returns all that comes back before the server hangs up.
async fn ask(server: SocketAddr, request: &str) -> Result<String> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let mut stream = tokio::net::TcpStream::connect(server).await?;
    stream.write_all(request.as_bytes()).await?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await?;
    Ok(reply)
}

/// A user name that is new, since cases create accounts side by side.
fn new_user() -> String {
    format!("least{}", fastrand::u32(..))
}

//! A fixture for a store with one server.

use std::net::SocketAddr;
use std::slice;
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio::net::TcpStream;

use super::{Node, OnDemand, Site, Source, User, in_background, use_containers, wait_for};
use crate::{Fixture, Hook, Link, Proxy};

type Probe = Arc<dyn Fn(SocketAddr) -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// One server in a container, as a [`Fixture`] with the hooks [`Link`](Hook::Link),
/// [`Restart`](Hook::Restart) and [`LoseData`](Hook::LoseData).
///
/// It starts on first use, and runs as an [unprivileged](User::unprivileged) user.
///
/// ```no_run
/// use distlock_conformance::Target;
/// use distlock_conformance::containers::Server;
///
/// let command = ["mystore", "--listen=127.0.0.1:{port}", "--data={dir}"];
/// let server = Server::new("mystore:1.0", command, "mystore://{address}?namespace={namespace}");
/// let target = Target::new("mystore", server);
/// ```
#[must_use = "a server does nothing until a target uses it"]
pub struct Server {
    plan: Plan,
    url: String,
    keeps_writes: bool,
    tokens_outlive_the_data: bool,
    running: OnDemand<Running>,
}

#[derive(Clone)]
struct Plan {
    image: String,
    command: Vec<String>,
    probe: Probe,
}

struct Running {
    node: Node,
    address: SocketAddr,
    probe: Probe,
}

impl Server {
    /// Starts nothing yet.
    ///
    /// - `image` is `name:tag`, and is pulled unless it is present.
    /// - `command` replaces the image's entry point. In it, `{port}` stands for the port to listen
    ///   on at 127.0.0.1, and `{dir}` for an empty directory, where the server must keep all its data.
    /// - `url` is what clients open. In it, `{address}` stands for the host and port, and
    ///   `{namespace}` for a case's namespace.
    pub fn new(
        image: impl Into<String>,
        command: impl IntoIterator<Item = impl Into<String>>,
        url: impl Into<String>,
    ) -> Self {
        let accepts = |address| async move { Ok(TcpStream::connect(address).await.map(drop)?) };
        Self {
            plan: Plan {
                image: image.into(),
                command: command.into_iter().map(Into::into).collect(),
                probe: Arc::new(move |address| Box::pin(accepts(address))),
            },
            url: url.into(),
            keeps_writes: true,
            tokens_outlive_the_data: false,
            running: OnDemand::default(),
        }
    }

    /// Sets the check that is repeated after each start until it succeeds. By default the server is
    /// ready once it accepts a connection.
    pub fn ready_when<F: Future<Output = Result<()>> + Send + 'static>(
        mut self,
        probe: impl Fn(SocketAddr) -> F + Send + Sync + 'static,
    ) -> Self {
        self.plan.probe = Arc::new(move |address| Box::pin(probe(address)));
        self
    }

    /// Says that a crash can lose acknowledged writes. Otherwise a hold must survive a restart.
    pub fn forgets_in_a_crash(mut self) -> Self {
        self.keeps_writes = false;
        self
    }

    /// Says that tokens go on rising after the data is lost, which the suite then requires.
    pub fn with_lasting_tokens(mut self) -> Self {
        self.tokens_outlive_the_data = true;
        self
    }

    async fn running(&self) -> Result<Arc<Running>> {
        self.running.get(self.plan.clone().start()).await
    }

    fn url_at(&self, address: SocketAddr, namespace: &str) -> String {
        let url = self.url.replace("{address}", &address.to_string());
        url.replace("{namespace}", namespace)
    }
}

impl Plan {
    async fn start(self) -> Result<Running> {
        let source = match use_containers().await? {
            true => Source::Image(self.image),
            false => Source::Local(std::env::var_os("PATH").context("PATH is not set")?),
        };
        let site = Site::open(source, User::unprivileged())?;
        let (address, dir) = (site.port()?, site.path("data"));
        let port = address.port().to_string();
        let fill_in = |word: &String| word.replace("{port}", &port).replace("{dir}", &dir);
        let command = self.command.iter().map(fill_in).collect();
        let running = Running {
            node: Node::new(&site, dir, command),
            address,
            probe: self.probe,
        };
        running.start_empty().await?;
        Ok(running)
    }
}

impl Running {
    async fn restart(&self) -> Result<()> {
        self.node.kill().await?;
        self.node.start().await?;
        wait_for(slice::from_ref(&self.node), || (self.probe)(self.address)).await
    }

    async fn start_empty(&self) -> Result<()> {
        self.node.kill().await?;
        self.node.wipe().await?;
        self.restart().await
    }
}

#[async_trait]
impl Fixture for Server {
    async fn url(&self, namespace: &str) -> Result<String> {
        Ok(self.url_at(self.running().await?.address, namespace))
    }

    fn offers(&self, hook: Hook) -> bool {
        matches!(hook, Hook::Link | Hook::Restart | Hook::LoseData)
    }

    fn keeps_acknowledged_writes(&self) -> bool {
        self.keeps_writes
    }

    fn tokens_outlive_the_data(&self) -> bool {
        self.tokens_outlive_the_data
    }

    async fn link(&self, namespace: &str) -> Result<Link> {
        let proxy = Proxy::open(&[self.running().await?.address])?;
        let url = self.url_at(proxy.addresses()[0], namespace);
        Ok(Link::new(url, proxy))
    }

    async fn restart(&self) -> Result<()> {
        let running = self.running().await?;
        in_background(async move { running.restart().await }).await
    }

    async fn lose_data(&self) -> Result<()> {
        let running = self.running().await?;
        in_background(async move { running.start_empty().await }).await
    }
}

//! A deployment that starts on first use.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use distlock_conformance::containers::{OnDemand, in_background};
use tokio::process::Command;

use crate::Setup;
use crate::address::Address;
use crate::deployment::Deployment;
use crate::product::Product;

/// One deployment of a [`Setup`], and the [`Fixture`](crate::Fixture) for it.
///
/// Its servers start on first use, from any thread or runtime. They go when it is dropped or the
/// process ends, however it ends.
pub struct Testbed {
    setup: Setup,
    args: Vec<String>,
    url_options: Vec<String>,
    started: OnDemand<Deployment>,
}

impl Testbed {
    /// Starts nothing yet.
    pub fn new(setup: Setup) -> Self {
        Self {
            setup,
            args: Vec::new(),
            url_options: Vec::new(),
            started: OnDemand::default(),
        }
    }

    /// Adds to the command line of every server that stores data, after the testbed's own flags.
    ///
    /// For ZooKeeper, what starts with `-` goes to the JVM and the rest are lines of `zoo.cfg`.
    #[must_use]
    pub fn with_args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Lets ZooKeeper grant short leases, and collect empty nodes sooner. Other stores need nothing.
    #[must_use]
    pub fn with_quick_timers(self) -> Self {
        if !matches!(self.setup.product(), Product::Zookeeper) {
            return self;
        }
        self.with_args([
            // By default a lease is at least 4 s, and expires up to 2 s late.
            "tickTime=200",
            // These count in ticks, and would shrink with them.
            "maxSessionTimeout=40000",
            "initLimit=50",
            "syncLimit=10",
            // Empty containers would stay for a minute. A collector that ran between each release
            // and the next acquire would add round trips.
            "-Dznode.container.checkIntervalMs=5000",
            "-Dznode.container.maxPerMinute=6000000",
        ])
    }

    /// Adds an option, such as `min_replicas=1`, to every URL.
    #[must_use]
    pub fn with_url_option(mut self, option: impl Into<String>) -> Self {
        self.url_options.push(option.into());
        self
    }

    /// What this is a deployment of.
    pub fn setup(&self) -> Setup {
        self.setup
    }

    /// A URL for the store, with its `namespace=` option set.
    pub async fn url(&self, namespace: &str) -> Result<String> {
        Ok(self.render(self.address().await?, namespace))
    }

    /// As [`url`](Self::url), but to the database itself where the set-up has a pooler.
    pub async fn direct_url(&self, namespace: &str) -> Result<String> {
        Ok(self.render(self.deployment().await?.store.direct_address(), namespace))
    }

    /// A URL for the store, without a namespace.
    pub async fn bare_url(&self) -> Result<String> {
        Ok(self
            .address()
            .await?
            .with_options(self.url_options.clone())
            .to_string())
    }

    /// The endpoints that the URL names.
    pub async fn endpoints(&self) -> Result<Vec<SocketAddr>> {
        Ok(self.address().await?.endpoints)
    }

    /// Runs the store's own client as an administrator, and returns what it prints.
    ///
    /// That is `redis-cli`, `mysql` in batch mode (pass `-e` and the SQL), `psql` on the
    /// primary (pass `-c` and the SQL), `etcdctl`, or ZooKeeper's shell, which does not log in
    /// and ignores the chroot.
    pub async fn cli(&self, args: &[&str]) -> Result<String> {
        self.deployment().await?.store.administer(args).await
    }

    /// Like [`cli`](Self::cli), with the client connected to this node. Only MySQL has it.
    pub async fn cli_on(&self, node: usize, args: &[&str]) -> Result<String> {
        let deployment = self.deployment().await?;
        deployment.store.administer_node(node, args).await
    }

    /// The client of [`cli`](Self::cli), for a long run. Add its arguments and pipes.
    ///
    /// It hears `SIGTERM` and `SIGINT`. After `SIGKILL` its container stays until the servers go.
    pub async fn cli_command(&self) -> Result<Command> {
        let deployment = self.deployment().await?;
        deployment.site.tool(&deployment.store.cli().await?)
    }

    /// How many servers there are. Nodes are numbered from 0.
    pub fn node_count(&self) -> usize {
        self.setup.node_count()
    }

    /// The node that orders this lock's writes, once there is one.
    pub async fn leader(&self, namespace: &str, name: &str) -> Result<usize> {
        let (namespace, name) = (namespace.to_owned(), name.to_owned());
        self.with(|it| async move { it.leader(&namespace, &name).await })
            .await
    }

    /// Kills a node, as a crash does. A synchronous PostgreSQL standby then replaces its primary.
    pub async fn kill(&self, node: usize) -> Result<()> {
        self.with(move |it| async move { it.kill_node(node).await })
            .await
    }

    /// Starts a killed node with its data. Returns before it serves: [`heal`](Self::heal) waits.
    pub async fn start(&self, node: usize) -> Result<()> {
        self.with(move |it| async move { it.start_node(node).await })
            .await
    }

    /// Freezes a node, with its connections open.
    pub async fn pause(&self, node: usize) -> Result<()> {
        self.with(move |it| async move { it.node(node)?.set_paused(true).await })
            .await
    }

    /// Lets a paused node run again.
    pub async fn resume(&self, node: usize) -> Result<()> {
        self.with(move |it| async move { it.node(node)?.set_paused(false).await })
            .await
    }

    /// Cuts one of the [`isolable_nodes`](Setup::isolable_nodes) off from its peers until
    /// [`heal`](Self::heal). Clients still reach it.
    pub async fn isolate(&self, node: usize) -> Result<()> {
        self.with(move |it| async move { it.isolate(node).await })
            .await
    }

    /// Undoes every kill, pause and isolation, and waits until every node has rejoined.
    pub async fn heal(&self) -> Result<()> {
        self.with(|it| async move { it.heal().await }).await
    }

    pub(crate) async fn address(&self) -> Result<Address> {
        Ok(self.deployment().await?.store.address())
    }

    pub(crate) fn render(&self, address: Address, namespace: &str) -> String {
        let namespace = vec![format!("namespace={namespace}")];
        address
            .with_options(self.url_options.clone())
            .with_options(namespace)
            .to_string()
    }

    /// Acts on the servers from the runtime that owns their containers.
    pub(crate) async fn with<T, F>(&self, act: impl FnOnce(Arc<Deployment>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        in_background(act(self.deployment().await?)).await
    }

    pub(crate) async fn deployment(&self) -> Result<Arc<Deployment>> {
        let (setup, args) = (self.setup, self.args.clone());
        let start = async move { Deployment::start(setup, &args).await };
        let started = self.started.get(start).await;
        started.map_err(|cause| anyhow!("{setup} did not start: {cause}"))
    }

    /// Whether the URL has `restart_grace`, and `min_replicas` for all of a primary's replicas.
    pub(crate) fn has_redis_safeguards(&self) -> bool {
        let has = |option: &str| self.url_options.iter().any(|it| it.starts_with(option));
        has("restart_grace=")
            && match self.setup {
                Setup::RedisSentinel => has("min_replicas=2"),
                Setup::RedisCluster => has("min_replicas=1"),
                _ => true,
            }
    }
}

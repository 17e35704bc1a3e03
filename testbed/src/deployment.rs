//! A set-up's running servers, and what is done to them in the same way on every store.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use distlock_conformance::containers::{Node, Site, wait_for};
use futures_util::future::try_join_all;
use parking_lot::Mutex;

use crate::Setup;
use crate::host::open_site;
use crate::stores::{self, Store};

pub(crate) struct Deployment {
    pub(crate) store: Box<dyn Store>,
    pub(crate) site: Arc<Site>,
    /// Reserved, so nothing will listen there.
    pub(crate) dead_endpoint: SocketAddr,
    setup: Setup,
    isolated: Mutex<BTreeSet<usize>>,
}

impl Deployment {
    pub(crate) async fn start(setup: Setup, args: &[String]) -> Result<Self> {
        let site = open_site(setup.product()).await?;
        let store = stores::plan(setup, &site, args).await?;
        let dead_endpoint = site.port()?;
        let deployment = Self {
            store,
            site,
            dead_endpoint,
            setup,
            isolated: Mutex::default(),
        };
        deployment.start_empty().await?;
        Ok(deployment)
    }

    pub(crate) fn node(&self, index: usize) -> Result<&Node> {
        self.nodes()
            .get(index)
            .with_context(|| format!("{} has no node {index}", self.setup))
    }

    pub(crate) async fn kill_node(&self, index: usize) -> Result<()> {
        self.node(index)?.kill().await?;
        self.store.fail_over().await
    }

    pub(crate) async fn start_node(&self, index: usize) -> Result<()> {
        let node = self.node(index)?;
        if !node.is_running().await {
            self.store.before_start(index).await?;
        }
        node.start().await
    }

    pub(crate) async fn start_empty(&self) -> Result<()> {
        try_join_all(self.nodes().iter().map(Node::kill)).await?;
        try_join_all(self.nodes().iter().map(Node::wipe)).await?;
        self.store.prepare().await?;
        self.bring_back().await?;
        self.store.initialise().await?;
        self.wait_until_ready().await
    }

    pub(crate) async fn restart(&self) -> Result<()> {
        self.store.save().await?;
        try_join_all(self.nodes().iter().map(Node::kill)).await?;
        self.heal().await
    }

    pub(crate) async fn leader(&self, namespace: &str, name: &str) -> Result<usize> {
        wait_for(self.nodes(), || self.store.leader(namespace, name)).await
    }

    pub(crate) async fn isolate(&self, node: usize) -> Result<()> {
        let setup = self.setup;
        ensure!(
            setup.isolable_nodes().contains(&node),
            "node {node} of {setup} cannot be isolated"
        );
        ensure!(
            self.node(node)?.is_up().await,
            "node {node} is killed or paused"
        );
        self.isolated.lock().insert(node);
        wait_for(self.nodes(), || self.store.set_isolated(node, true)).await
    }

    pub(crate) async fn heal(&self) -> Result<()> {
        self.bring_back().await?;
        self.wait_until_ready().await
    }

    async fn bring_back(&self) -> Result<()> {
        try_join_all(self.nodes().iter().map(|node| node.set_paused(false))).await?;
        try_join_all((0..self.nodes().len()).map(|node| self.start_node(node))).await?;
        let isolated = std::mem::take(&mut *self.isolated.lock());
        for node in isolated {
            wait_for(self.nodes(), || self.store.set_isolated(node, false)).await?;
        }
        Ok(())
    }

    async fn wait_until_ready(&self) -> Result<()> {
        wait_for(self.nodes(), || self.store.check_ready()).await
    }

    fn nodes(&self) -> &[Node] {
        self.store.nodes()
    }
}

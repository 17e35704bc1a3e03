//! The store's servers, and the faults that they suffer.

use anyhow::{Context, Result};
use distlock_conformance::Fixture;
use distlock_testbed::{Setup, Testbed};
use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::{HOT_NAMES, LONGEST_LEASE, Log, NAMESPACE};
use crate::history::{Event, Name};
use crate::schedule::ServerFault;
use crate::{Fault, Loss, ServerAction, ServerTarget};

pub(super) struct Servers {
    pub(super) testbed: Testbed,
}

impl Servers {
    pub(super) async fn start(setup: Setup, safeguards: bool) -> Result<Self> {
        let mut testbed = Testbed::new(setup).with_quick_timers();
        if safeguards && !testbed.keeps_acknowledged_writes() {
            let grace = LONGEST_LEASE.as_secs();
            testbed = testbed.with_url_option(format!("restart_grace={grace}s"));
            // All of a primary's replicas, since any of them may be promoted.
            testbed = match setup {
                Setup::RedisSentinel => testbed.with_url_option("min_replicas=2"),
                Setup::RedisCluster => testbed.with_url_option("min_replicas=1"),
                _ => testbed,
            };
        }
        testbed.endpoints().await?;
        Ok(Self { testbed })
    }

    pub(super) async fn suffer(&self, planned: &ServerFault, log: &Log) -> Result<()> {
        let testbed = &self.testbed;
        let nodes = self.nodes(planned).await?;
        sleep(planned.span.after).await;
        let fault = Fault::Server(planned.action, planned.target);
        log.add(Event::Began(fault, self.loss(planned)));
        let strikes = nodes.into_iter().map(|node| async move {
            match planned.action {
                ServerAction::Kill | ServerAction::Restart => testbed.kill(node).await,
                ServerAction::Pause => testbed.pause(node).await,
                ServerAction::Isolate => testbed.isolate(node).await,
            }
        });
        try_join_all(strikes).await?;
        sleep(planned.span.length).await;
        testbed
            .heal()
            .await
            .with_context(|| format!("undoing \"{fault}\""))?;
        log.add(Event::Ended(fault));
        Ok(())
    }

    async fn nodes(&self, planned: &ServerFault) -> Result<Vec<usize>> {
        let mut nodes: Vec<usize> = match planned.action {
            ServerAction::Isolate => self.testbed.setup().isolable_nodes().collect(),
            _ => (0..self.testbed.node_count()).collect(),
        };
        if planned.target == ServerTarget::All {
            return Ok(nodes);
        }
        let leader = self
            .testbed
            .leader(NAMESPACE, &Name::Hot(planned.pick % HOT_NAMES).to_string())
            .await?;
        nodes.retain(|&node| (node == leader) == (planned.target == ServerTarget::Leader));
        let node = nodes.iter().cycle().nth(planned.pick / HOT_NAMES);
        Ok(vec![*node.context("no server fits the fault")?])
    }

    /// The most that this fault may cost by the documentation. It never includes exclusion.
    fn loss(&self, planned: &ServerFault) -> Loss {
        let setup = self.testbed.setup();
        // In a cluster, another node may well be the primary of another lock.
        let hits_a_primary = planned.target != ServerTarget::Other || setup == Setup::RedisCluster;
        if self.testbed.keeps_acknowledged_writes() || !hits_a_primary {
            return Loss::Nothing;
        }
        match planned.action {
            // If the primary is back before it is replaced, the replicas copy what little it has.
            ServerAction::Kill | ServerAction::Restart => Loss::Holds,
            _ if setup.node_count() > 1 => Loss::Unreplicated,
            _ => Loss::Nothing,
        }
    }
}

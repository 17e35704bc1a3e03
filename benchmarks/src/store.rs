//! The stores, the locks compared on each, and the targets.

use anyhow::Result;
use clap::ValueEnum;
use distlock_testbed::{Setup, Testbed};
use serde::Serialize;
use tempfile::TempDir;

use crate::locks::postgres::Protocol;
use crate::locks::{Contender, curator, etcd, mysql, ours, postgres, redis};
use crate::network::{Link, Network};
use crate::report::Metric;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Store {
    Redis,
    Etcd,
    Mysql,
    Postgres,
    /// PostgreSQL through PgBouncer in transaction mode
    Pgbouncer,
    Zookeeper,
    Sqlite,
}

/// Where a store keeps its locks during a run.
pub(crate) enum Deployment {
    Servers(Testbed),
    Directory(TempDir),
}

impl Deployment {
    pub(crate) async fn url(&self, namespace: &str) -> Result<String> {
        match self {
            Self::Servers(testbed) => testbed.url(namespace).await,
            Self::Directory(it) => Ok(format!("sqlite://{}/{namespace}.db", it.path().display())),
        }
    }

    /// SQLite has no servers, so no link to break or count, and no baseline.
    pub(crate) fn testbed(&self) -> Option<&Testbed> {
        match self {
            Self::Servers(testbed) => Some(testbed),
            Self::Directory(_) => None,
        }
    }
}

impl Store {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Redis => "Redis",
            Self::Etcd => "etcd",
            Self::Mysql => "MySQL",
            Self::Postgres => "PostgreSQL",
            Self::Pgbouncer => "PgBouncer",
            Self::Zookeeper => "ZooKeeper",
            Self::Sqlite => "SQLite",
        }
    }

    pub(crate) fn deploy(self) -> Result<Deployment> {
        Ok(Deployment::Servers(match self {
            Self::Redis => Testbed::new(Setup::Redis),
            Self::Postgres => Testbed::new(Setup::Postgres),
            Self::Pgbouncer => Testbed::new(Setup::PostgresPooler),
            Self::Etcd => Testbed::new(Setup::Etcd),
            // The baselines take a connection for each task.
            Self::Mysql => Testbed::new(Setup::Mysql).with_args(["--max-connections=2000"]),
            // The testbed's server is set to start quickly. This undoes that.
            Self::Zookeeper => {
                Testbed::new(Setup::Zookeeper).with_args(["-XX:TieredStopAtLevel=4", "-Xmx2g"])
            }
            Self::Sqlite => return Ok(Deployment::Directory(TempDir::new()?)),
        }))
    }

    /// distlock, then the baseline that the targets refer to, then any others.
    pub(crate) async fn contenders(self, link: &Link<'_>) -> Result<Vec<Box<dyn Contender>>> {
        let ours = Box::new(ours::Distlock::new(link.url("bench").await?));
        let (url, address) = (link.bare_url().await?, link.address);
        Ok(match self {
            Self::Redis => vec![
                ours,
                Box::new(redis::Rslock::new(&url)?),
                Box::new(redis::Floor::new(&url)?),
            ],
            Self::Etcd => vec![ours, Box::new(etcd::LockService::new(address))],
            Self::Mysql => vec![
                ours,
                Box::new(mysql::LeaseRow::create(&url).await?),
                Box::new(mysql::GetLock::new(url)),
            ],
            Self::Postgres => vec![
                ours,
                Box::new(postgres::LeaseRow::create(&url, Protocol::Prepared).await?),
                Box::new(postgres::AdvisoryLock::new(&url)?),
            ],
            // An advisory lock belongs to a session, which this pooler does not keep.
            Self::Pgbouncer => vec![
                ours,
                Box::new(postgres::LeaseRow::create(&url, Protocol::Text).await?),
            ],
            Self::Zookeeper => vec![ours, Box::new(curator::Curator::start(address).await?)],
            Self::Sqlite => vec![ours],
        })
    }

    /// How many times better than the baseline distlock should be.
    pub(crate) fn target(self, network: Network, metric: Metric) -> Option<f64> {
        let [solo, spread, contend, hand_off] = match (self, network) {
            (Self::Redis, Network::Loopback) => [0.75, 0.8, 0.8, 100.0],
            (Self::Redis, Network::Delayed) => [0.97, 1.4, 1.8, 45.0],
            (Self::Etcd, Network::Loopback) => [1.0, 2.5, 4.0, 30.0],
            (Self::Etcd, Network::Delayed) => [1.0, 2.0, 1.8, 18.0],
            (Self::Mysql, Network::Loopback) => [0.8, 1.2, 1.2, 25.0],
            (Self::Mysql, Network::Delayed) => [0.9, 1.8, 2.2, 17.0],
            (Self::Postgres, Network::Loopback) => [1.0, 1.5, 1.2, 25.0],
            (Self::Zookeeper, Network::Loopback) => [1.1, 4.5, 1.0, 1.0],
            _ => return None,
        };
        match metric {
            Metric::Solo => Some(solo),
            Metric::Spread => Some(spread),
            Metric::Contend => Some(contend),
            Metric::HandOff => Some(hand_off),
            Metric::LongestWait | Metric::ShareGap | Metric::LateHandOff => None,
        }
    }

    /// How many locks one client should be able to hold.
    pub(crate) fn locks_to_hold(self) -> u32 {
        if self == Self::Redis { 100_000 } else { 10_000 }
    }
}

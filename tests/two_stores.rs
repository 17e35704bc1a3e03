//! The conformance suite on URLs for two stores at once, before the move's marker and after it.

use std::collections::HashSet;
use std::process::ExitCode;

use anyhow::Result;
use async_trait::async_trait;
use distlock::moving::{Marker, MoveUrl, open_unchecked};
use distlock_conformance::{Fixture, Hook, Link, Suite, Target};
use distlock_testbed::{Pair, Setup, Testbed};
use tokio::sync::Mutex;

/// Above the tokens of every store, as a real move's base would be.
const TOKEN_BASE: i64 = 1 << 56;

/// Each case loads two stores, and ZooKeeper allows 60 connections.
const CASES_AT_ONCE: u32 = 8;

fn main() -> ExitCode {
    // With the default tick, no lease is below 4 s. Empty nodes would stay for a minute.
    let zookeeper = Testbed::new(Setup::Zookeeper).with_args([
        "tickTime=200",
        "maxSessionTimeout=40000",
        "-Dznode.container.checkIntervalMs=5000",
        "-Dznode.container.maxPerMinute=6000000",
    ]);
    let before = Pair::new(Testbed::new(Setup::Redis), Testbed::new(Setup::Etcd));
    let after = Marked::new(Pair::new(zookeeper, Testbed::new(Setup::Postgres)));
    Suite::new(distlock::open)
        .target(Target::new("memory-memory", InMemory).in_process())
        .target(Target::new("memory-memory-marked", Marked::new(InMemory)).in_process())
        .target(Target::new("redis-etcd", before).cases_at_once(CASES_AT_ONCE))
        .target(Target::new("zookeeper-postgres-marked", after).cases_at_once(CASES_AT_ONCE))
        .run()
}

struct InMemory;

#[async_trait]
impl Fixture for InMemory {
    async fn url(&self, namespace: &str) -> Result<String> {
        Ok(format!(
            "move://?old=memory://old&new=memory://new&namespace={namespace}"
        ))
    }
}

/// Writes the marker to each namespace before its first use.
struct Marked<F> {
    fixture: F,
    namespaces: Mutex<HashSet<String>>,
}

impl<F: Fixture> Marked<F> {
    fn new(fixture: F) -> Self {
        let namespaces = Mutex::default();
        Self {
            fixture,
            namespaces,
        }
    }
}

#[async_trait]
impl<F: Fixture> Fixture for Marked<F> {
    async fn url(&self, namespace: &str) -> Result<String> {
        let url = self.fixture.url(namespace).await?;
        if self.namespaces.lock().await.insert(namespace.to_owned()) {
            let ([old, new], token_base) =
                (MoveUrl::from_url(&url.parse()?)?.stores()?, TOKEN_BASE);
            for (store, marker) in [
                (new, Marker::MovedHere { token_base }),
                (old, Marker::MovedAway { token_base }),
            ] {
                open_unchecked(&store).await?.add_marker(marker).await?;
            }
        }
        Ok(url)
    }

    fn offers(&self, hook: Hook) -> bool {
        self.fixture.offers(hook)
    }

    async fn link(&self, namespace: &str) -> Result<Link> {
        self.fixture.link(namespace).await
    }

    async fn stored_items(&self, namespace: &str) -> Result<u64> {
        self.fixture.stored_items(namespace).await
    }

    async fn erase(&self, namespace: &str, name: &str) -> Result<()> {
        self.fixture.erase(namespace, name).await
    }
}

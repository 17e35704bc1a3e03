//! The conformance suite on URLs for two stores at once, before the move's marker and after it.

use std::collections::HashSet;
use std::process::ExitCode;

use anyhow::Result;
use async_trait::async_trait;
use distlock::moving::{Marker, MoveUrl, open_unchecked};
use distlock_conformance::{Ability, Fixture, Hook, Link, Suite, Target};
use distlock_testbed::{Pair, Setup, Testbed};
use tokio::sync::Mutex;

/// Above the tokens of every store, as a real move's base would be.
const TOKEN_BASE: i64 = 1 << 56;

/// Each case loads two stores, and ZooKeeper allows 60 connections.
const CASES_AT_ONCE: u32 = 8;

const ALWAYS_LACKED: &[Ability] = &[Ability::OneStore, Ability::TokenBase, Ability::Markers];

fn main() -> ExitCode {
    let zookeeper = Testbed::new(Setup::Zookeeper).with_quick_timers();
    let before = Pair::new(Testbed::new(Setup::Redis), Testbed::new(Setup::Etcd));
    let after = Marked::new(Pair::new(zookeeper, Testbed::new(Setup::Postgres)));
    let hooks = &Hook::all_but(&[Hook::Link, Hook::StoredItems, Hook::Erase]);
    let with_zookeeper = [ALWAYS_LACKED, &[Ability::MinHold, Ability::Tickets]].concat();
    Suite::new(distlock::open)
        .target(in_memory("memory-memory", InMemory))
        .target(in_memory("memory-memory-marked", Marked::new(InMemory)))
        .target(
            Target::new("redis-etcd", before)
                .lacks(ALWAYS_LACKED, hooks)
                .cases_at_once(CASES_AT_ONCE),
        )
        .target(
            Target::new("zookeeper-postgres-marked", after)
                .lacks(&with_zookeeper, hooks)
                .cases_at_once(CASES_AT_ONCE),
        )
        .run()
}

fn in_memory<F: Fixture + 'static>(name: &str, fixture: F) -> Target<F> {
    let target = Target::new(name, fixture).in_process();
    target.lacks(ALWAYS_LACKED, Hook::ALL)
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

//! Two testbeds as the old and the new store of a move.

use anyhow::Result;
use async_trait::async_trait;
use distlock_conformance::{Fixture, Hook, Link, Proxy};
use distlock_core::moving::MoveUrl;
use futures_util::future::try_join;

use crate::Testbed;

/// The [`Fixture`] for a URL that names two stores at once. Each hook acts on both.
pub struct Pair {
    old: Testbed,
    new: Testbed,
}

impl Pair {
    /// Starts nothing yet.
    pub fn new(old: Testbed, new: Testbed) -> Self {
        Self { old, new }
    }
}

#[async_trait]
impl Fixture for Pair {
    async fn url(&self, namespace: &str) -> Result<String> {
        let (old, new) = try_join(self.old.url(namespace), self.new.url(namespace)).await?;
        Ok(MoveUrl::new(&old, &new)?.expose())
    }

    fn offers(&self, hook: Hook) -> bool {
        matches!(hook, Hook::Link | Hook::StoredItems | Hook::Erase)
    }

    /// Neither set-up may be one that announces other addresses.
    async fn link(&self, namespace: &str) -> Result<Link> {
        let (mut old, mut new) = try_join(self.old.address(), self.new.address()).await?;
        let proxy = Proxy::open(&[&old.endpoints[..], &new.endpoints].concat())?;
        let (to_old, to_new) = proxy.addresses().split_at(old.endpoints.len());
        (old.endpoints, new.endpoints) = (to_old.to_vec(), to_new.to_vec());
        let (old, new) = (
            self.old.render(old, namespace),
            self.new.render(new, namespace),
        );
        Ok(Link::new(MoveUrl::new(&old, &new)?.expose(), proxy))
    }

    async fn stored_items(&self, namespace: &str) -> Result<u64> {
        let old = self.old.stored_items(namespace).await?;
        Ok(old.max(self.new.stored_items(namespace).await?))
    }

    async fn erase(&self, namespace: &str, name: &str) -> Result<()> {
        self.new.erase(namespace, name).await?;
        self.old.erase(namespace, name).await
    }
}

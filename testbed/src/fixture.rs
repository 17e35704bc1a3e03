//! A testbed as the conformance suite meets it.

use anyhow::{Result, ensure};
use async_trait::async_trait;
use distlock_conformance::{Fixture, Hook, Link, Proxy};

use crate::Testbed;
use crate::address::USER;

impl Testbed {
    fn require(&self, hook: Hook) -> Result<()> {
        ensure!(
            self.offers(hook),
            "{} does not offer {hook:?}",
            self.setup()
        );
        Ok(())
    }
}

#[async_trait]
impl Fixture for Testbed {
    async fn url(&self, namespace: &str) -> Result<String> {
        Self::url(self, namespace).await
    }

    fn offers(&self, hook: Hook) -> bool {
        self.setup().offers(hook)
    }

    fn keeps_acknowledged_writes(&self) -> bool {
        self.setup().keeps_acknowledged_writes()
    }

    fn keeps_exclusion(&self) -> bool {
        self.keeps_acknowledged_writes() || self.has_redis_safeguards()
    }

    fn tokens_outlive_the_data(&self) -> bool {
        self.setup().tokens_follow_the_clock()
    }

    async fn link(&self, namespace: &str) -> Result<Link> {
        let mut address = self.address().await?;
        let (announced, prefixes) = self.deployment().await?.store.announced();
        let proxy =
            Proxy::open_rewriting(&[&address.endpoints[..], &announced].concat(), prefixes)?;
        address.endpoints = proxy.addresses()[..address.endpoints.len()].to_vec();
        Ok(Link::new(self.render(address, namespace), proxy))
    }

    async fn url_with_wrong_credentials(&self, namespace: &str) -> Result<String> {
        self.require(Hook::WrongCredentials)?;
        let mut address = self.address().await?;
        address.login = Some((USER.to_owned(), "mistaken-secret"));
        Ok(self.render(address, namespace))
    }

    async fn url_with_least_rights(&self, namespace: &str) -> Result<String> {
        self.require(Hook::LeastRights)?;
        let address = self
            .deployment()
            .await?
            .store
            .least_rights(namespace)
            .await?;
        Ok(self.render(address, namespace))
    }

    fn pool_option(&self, size: u32) -> Result<String> {
        self.require(Hook::Pool)?;
        Ok(format!("pool_size={size}"))
    }

    async fn url_with_dead_endpoint(&self, namespace: &str) -> Result<String> {
        self.require(Hook::DeadEndpoint)?;
        let mut address = self.address().await?;
        let dead = self.deployment().await?.dead_endpoint;
        match self.setup() {
            // A standby does not lead to its primary, so both must stay.
            crate::Setup::PostgresStandby => address.endpoints.insert(0, dead),
            _ => address.endpoints[0] = dead,
        }
        Ok(self.render(address, namespace))
    }

    async fn stored_items(&self, namespace: &str) -> Result<u64> {
        let namespace = namespace.to_owned();
        self.with(|it| async move { it.store.stored_items(&namespace).await })
            .await
    }

    async fn erase(&self, namespace: &str, name: &str) -> Result<()> {
        let (namespace, name) = (namespace.to_owned(), name.to_owned());
        self.with(|it| async move { it.store.erase(&namespace, &name).await })
            .await
    }

    async fn drop_caches(&self) -> Result<()> {
        self.with(|it| async move { it.store.drop_caches().await })
            .await
    }

    async fn restart(&self) -> Result<()> {
        self.with(|it| async move { it.restart().await }).await
    }

    async fn lose_data(&self) -> Result<()> {
        self.with(|it| async move { it.start_empty().await }).await
    }

    async fn kill_leader(&self, namespace: &str, name: &str) -> Result<()> {
        self.require(Hook::KillLeader)?;
        self.kill(self.leader(namespace, name).await?).await
    }

    async fn isolate_leader(&self, namespace: &str, name: &str) -> Result<()> {
        self.require(Hook::IsolateLeader)?;
        self.isolate(self.leader(namespace, name).await?).await
    }

    async fn heal(&self) -> Result<()> {
        Self::heal(self).await
    }
}

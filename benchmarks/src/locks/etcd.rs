//! The baseline on etcd: its own Lock service.

use std::net::SocketAddr;

use anyhow::Result;
use async_trait::async_trait;
use etcd_client::{Client, LockClient, LockOptions};

use super::{Library, Mutex};

/// Each client's lease is granted beforehand, and outlasts any run, so it needs no keep-alive.
const LEASE_SECONDS: i64 = 24 * 60 * 60;

pub(crate) struct LockService(SocketAddr);

impl LockService {
    pub(crate) fn new(address: SocketAddr) -> Self {
        Self(address)
    }
}

#[async_trait]
impl Library for LockService {
    const NAME: &str = "Lock service";

    async fn connect(&self, names: &[String]) -> Result<Vec<Box<dyn Mutex>>> {
        let mut client = Client::connect([self.0.to_string()], None).await?;
        let lease = client.lease_grant(LEASE_SECONDS, None).await?.id();
        let mutex = |name: &String| ServiceMutex {
            service: client.lock_client(),
            lease,
            name: name.clone(),
            key: Vec::new(),
        };
        Ok(names
            .iter()
            .map(|name| Box::new(mutex(name)) as _)
            .collect())
    }
}

struct ServiceMutex {
    service: LockClient,
    lease: i64,
    name: String,
    key: Vec<u8>,
}

#[async_trait]
impl Mutex for ServiceMutex {
    async fn lock(&mut self) -> Result<()> {
        let options = LockOptions::new().with_lease(self.lease);
        let granted = self.service.lock(self.name.as_str(), Some(options)).await?;
        self.key = granted.key().to_vec();
        Ok(())
    }

    async fn unlock(&mut self) -> Result<()> {
        self.service.unlock(std::mem::take(&mut self.key)).await?;
        Ok(())
    }
}

//! The baselines on Redis. Neither has a token, a watchdog or a queue.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use redis::aio::MultiplexedConnection;
use redis::{Client, Script};
use rslock::{Lock, LockManager};

use super::{LEASE, Library, Mutex, POLL};

/// The least that a lock on Redis can do: `SET NX PX`, and compare-and-delete.
pub(crate) struct Floor(Client);

impl Floor {
    pub(crate) fn new(url: &str) -> Result<Self> {
        Ok(Self(Client::open(url)?))
    }
}

#[async_trait]
impl Library for Floor {
    const NAME: &str = "SET NX floor";

    async fn connect(&self, names: &[String]) -> Result<Vec<Box<dyn Mutex>>> {
        let connection = self.0.get_multiplexed_async_connection().await?;
        let mutex = |name: &String| FloorMutex {
            connection: connection.clone(),
            name: name.clone(),
            secret: 0,
        };
        Ok(names
            .iter()
            .map(|name| Box::new(mutex(name)) as _)
            .collect())
    }
}

struct FloorMutex {
    connection: MultiplexedConnection,
    name: String,
    secret: u64,
}

#[async_trait]
impl Mutex for FloorMutex {
    async fn lock(&mut self) -> Result<()> {
        self.secret = fastrand::u64(..);
        let mut set = redis::cmd("SET");
        set.arg(&self.name).arg(self.secret);
        set.arg("NX").arg("PX").arg(LEASE.as_millis() as u64);
        while !set.query_async::<bool>(&mut self.connection).await? {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    async fn unlock(&mut self) -> Result<()> {
        static DELETE_IF_MINE: LazyLock<Script> = LazyLock::new(|| {
            Script::new(
                "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1])",
            )
        });
        let mut call = DELETE_IF_MINE.key(&self.name);
        let deleted: bool = call
            .arg(self.secret)
            .invoke_async(&mut self.connection)
            .await?;
        ensure!(deleted, "the lock was lost");
        Ok(())
    }
}

/// The `rslock` crate on one server, with its default retries.
pub(crate) struct Rslock(Client);

impl Rslock {
    pub(crate) fn new(url: &str) -> Result<Self> {
        Ok(Self(Client::open(url)?))
    }
}

#[async_trait]
impl Library for Rslock {
    const NAME: &str = "rslock";

    async fn connect(&self, names: &[String]) -> Result<Vec<Box<dyn Mutex>>> {
        let manager = LockManager::from_clients(vec![self.0.clone()]);
        let mutex = |name: &String| RslockMutex {
            manager: manager.clone(),
            name: name.clone(),
            lock: None,
        };
        Ok(names
            .iter()
            .map(|name| Box::new(mutex(name)) as _)
            .collect())
    }
}

struct RslockMutex {
    manager: LockManager,
    name: String,
    lock: Option<Lock>,
}

#[async_trait]
impl Mutex for RslockMutex {
    async fn lock(&mut self) -> Result<()> {
        let name = self.name.as_bytes();
        self.lock = Some(self.manager.acquire_no_guard(name, LEASE).await?);
        Ok(())
    }

    async fn unlock(&mut self) -> Result<()> {
        self.lock.take().context("not locked")?.release().await;
        Ok(())
    }
}

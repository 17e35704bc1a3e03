//! distlock, through its public API and with its defaults.

use anyhow::{Context, Result};
use async_trait::async_trait;
use distlock::{Client, Guard};

use super::{Library, Mutex};

pub(crate) struct Distlock {
    url: String,
}

impl Distlock {
    pub(crate) fn new(url: String) -> Self {
        Self { url }
    }
}

#[async_trait]
impl Library for Distlock {
    const NAME: &str = "distlock";

    async fn connect(&self, names: &[String]) -> Result<Vec<Box<dyn Mutex>>> {
        let client = distlock::connect(&self.url).await?;
        let mutex = |name: &String| DistlockMutex {
            client: client.clone(),
            name: name.clone(),
            guard: None,
        };
        Ok(names
            .iter()
            .map(|name| Box::new(mutex(name)) as _)
            .collect())
    }
}

struct DistlockMutex {
    client: Client,
    name: String,
    guard: Option<Guard>,
}

#[async_trait]
impl Mutex for DistlockMutex {
    async fn lock(&mut self) -> Result<()> {
        self.guard = Some(self.client.lock(&self.name).acquire().await?);
        Ok(())
    }

    async fn unlock(&mut self) -> Result<()> {
        Ok(self.guard.take().context("not locked")?.release().await?)
    }
}

//! A worker process: one client, and the tasks that contend through it.

mod journal;
mod plan;
mod task;
mod witness;

use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock::backend::Wrapped;
use distlock::{Client, DistLock, ErrorKind};
use distlock_conformance::broken::Flaw;
use serde::{Deserialize, Serialize};

pub(crate) use self::plan::LONG_LEASE_FACTOR;
use self::witness::Witness;
use crate::Pace;

/// What a worker is told on its command line.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Orders {
    pub(crate) worker: usize,
    /// How many processes have been this worker before.
    pub(crate) life: u64,
    pub(crate) seed: u64,
    pub(crate) url: String,
    pub(crate) flaw: Option<String>,
    pub(crate) pace: Pace,
    pub(crate) workers: usize,
    pub(crate) hot_names: usize,
    pub(crate) lease: Duration,
    pub(crate) register: PathBuf,
}

/// Runs a worker until it is killed, or its parent closes its input.
pub async fn work(orders: &str) -> Result<Infallible> {
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0);
    });
    // A panic on the watchdog's thread or in a driver's task must not go unnoticed.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));

    journal::start();
    let orders: Orders = serde_json::from_str(orders)?;
    let mut store = open(&orders.url).await?;
    if let Some(flaw) = &orders.flaw {
        store = flaw.parse::<Flaw>()?.inject(store);
    }
    let client = Client::new(Wrapped::new(store, Witness))?;
    task::contend(client, orders).await
}

/// A worker may well start while the store is down.
async fn open(url: &str) -> Result<Arc<dyn DistLock>> {
    loop {
        match distlock::open(url).await {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            outcome => return Ok(outcome?),
        }
    }
}

//! Holds many locks in a process of its own, so that its memory is theirs alone.

use std::time::Duration;

use anyhow::{Result, ensure};
use distlock::{Client, Guard};
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::helper::Helper;
use crate::usage::memory_bytes;

pub(super) const PREFIX: &str = "held-";

const AT_ONCE: usize = 256;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    url: String,
    locks: u32,
    lease_ms: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    pub(super) lost: usize,
    /// The growth of the process, which counts the allocator's waste and the drivers' buffers.
    pub(super) bytes_per_hold: f64,
}

/// The parent's side. Dropping it ends the process, and leaves its locks to expire.
pub(super) struct Holder(Helper);

impl Holder {
    pub(super) fn spawn(url: &str, locks: u32, lease: Duration) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "holder",
            url,
            &locks.to_string(),
            &lease.as_millis().to_string(),
        ]);
        Ok(Self(Helper::spawn(&mut command)?))
    }

    /// Waits until all locks have been taken.
    pub(super) async fn state(&mut self) -> Result<State> {
        self.0.ask("state").await
    }

    pub(super) async fn release(mut self) -> Result<()> {
        self.0.ask::<State>("release").await.map(drop)
    }

    /// Has the process return from `main` with its guards, and waits until it has ended.
    pub(super) async fn return_from_main(mut self) -> Result<()> {
        self.0.ask::<State>("return").await?;
        let status = self.0.finish().await?;
        ensure!(status.success(), "the holder ended with {status}");
        Ok(())
    }
}

pub(crate) async fn main(arguments: Arguments) -> Result<()> {
    let client = distlock::connect(&arguments.url).await?;
    let lease = Duration::from_millis(arguments.lease_ms);
    // Opens the connections and starts the watchdog, whose cost does not grow with the locks.
    let short = Duration::from_secs(6);
    let warm_up = take(&client, "warm-up-", AT_ONCE as u32, short).await?;
    tokio::time::sleep(short / 2).await;
    release(warm_up).await?;

    let before = memory_bytes("RssAnon")?;
    let mut guards = take(&client, PREFIX, arguments.locks, lease).await?;
    let mut requests = BufReader::new(tokio::io::stdin()).lines();
    while let Some(request) = requests.next_line().await? {
        let state = State {
            lost: guards.iter().filter(|guard| !guard.is_held()).count(),
            bytes_per_hold: (memory_bytes("RssAnon")? - before) / f64::from(arguments.locks),
        };
        if request == "release" {
            guards.retain(|guard| guard.is_held());
            release(std::mem::take(&mut guards)).await?;
        }
        println!("{}", serde_json::to_string(&state)?);
        if request == "return" {
            return Ok(());
        }
    }
    // Dropping the guards would load the machine while the next store is measured.
    std::process::exit(0)
}

pub(crate) async fn take(
    client: &Client,
    prefix: &str,
    locks: u32,
    lease: Duration,
) -> Result<Vec<Guard>> {
    Ok(acquire_each(client, prefix, locks, lease)
        .try_collect()
        .await?)
}

pub(crate) fn acquire_each(
    client: &Client,
    prefix: &str,
    locks: u32,
    lease: Duration,
) -> impl Stream<Item = distlock::Result<Guard>> {
    let acquire = move |number| {
        client
            .lock(format!("{prefix}{number}"))
            .ttl(lease)
            .acquire()
    };
    stream::iter(0..locks)
        .map(acquire)
        .buffer_unordered(AT_ONCE)
}

async fn release(guards: Vec<Guard>) -> Result<()> {
    let releases = stream::iter(guards)
        .map(Guard::release)
        .buffer_unordered(AT_ONCE);
    Ok(releases.try_collect().await?)
}

//! The locks that are measured.

pub(crate) mod curator;
pub(crate) mod etcd;
pub(crate) mod mysql;
pub(crate) mod ours;
pub(crate) mod postgres;
pub(crate) mod redis;

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

use crate::workload::{self, Plan, Run, Timing};

/// The baselines' lease, which is distlock's default.
const LEASE: Duration = Duration::from_secs(30);

/// How long a baseline that polls sleeps between tries.
const POLL: Duration = Duration::from_millis(100);

/// A lock that can be put through a workload, in this process or another.
#[async_trait]
pub(crate) trait Contender: Send {
    fn name(&self) -> &'static str;

    /// The length of each run that is thrown away before runs of `length` are measured.
    fn warm_up(&self, length: Duration) -> Duration {
        length / 4
    }

    /// `server` is the process whose CPU time is measured beside the client's.
    async fn run(&mut self, plan: &Plan, timing: Timing, server: Option<u32>) -> Result<Run>;
}

/// A lock that is called from Rust.
#[async_trait]
pub(crate) trait Library: Send + Sync {
    const NAME: &str;

    /// Opens one client, and gives a mutex on it for each name. Each goes to a task of its own.
    async fn connect(&self, names: &[String]) -> Result<Vec<Box<dyn Mutex>>>;
}

#[async_trait]
pub(crate) trait Mutex: Send {
    /// Waits for as long as it takes.
    async fn lock(&mut self) -> Result<()>;

    /// Returns once the store has answered.
    async fn unlock(&mut self) -> Result<()>;
}

#[async_trait]
impl<L: Library> Contender for L {
    fn name(&self) -> &'static str {
        L::NAME
    }

    async fn run(&mut self, plan: &Plan, timing: Timing, server: Option<u32>) -> Result<Run> {
        workload::drive(self, plan, timing, server).await
    }
}

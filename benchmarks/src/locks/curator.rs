//! The baseline on ZooKeeper: Curator's `InterProcessMutex`, in one JVM for all runs.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

use super::Contender;
use crate::cpu;
use crate::helper::Helper;
use crate::workload::{LEAST_HAND_OFFS, Plan, Run, Timing};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/java/CuratorWorkloads.java");

pub(crate) struct Curator(Helper);

impl Curator {
    pub(crate) async fn start(address: SocketAddr) -> Result<Self> {
        let mut java = distlock_testbed::java(Path::new(SOURCE)).await?;
        Ok(Self(Helper::spawn(java.arg(address.to_string()))?))
    }
}

#[async_trait]
impl Contender for Curator {
    fn name(&self) -> &'static str {
        "Curator"
    }

    /// Long enough for the JIT compilers of both Curator and the server.
    fn warm_up(&self, length: Duration) -> Duration {
        length * 6
    }

    async fn run(&mut self, plan: &Plan, timing: Timing, server: Option<u32>) -> Result<Run> {
        let (lead_in, length) = (timing.lead_in.as_nanos(), timing.length.as_nanos());
        match plan {
            Plan::Cycles {
                clients,
                tasks,
                names,
            } => {
                let request = format!("cycles {clients} {tasks} {names} {lead_in} {length}");
                self.0.ask::<()>(&request).await?;
                let server = cpu::during(timing, server).await.server;
                let mut run: Run = self.0.answer().await?;
                run.cpu.server = server;
                Ok(run)
            }
            Plan::HandOffs { hold_ms } => {
                let (least, most) = (hold_ms.start, hold_ms.end);
                let request = format!("hand-offs {least} {most} {LEAST_HAND_OFFS} {length}");
                self.0.ask(&request).await
            }
        }
    }
}

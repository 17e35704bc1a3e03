//! Many `distlock run` commands queue on one name.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::resource::UsageWho;
use tokio::process::Command;
use tokio::time::timeout_at;

use super::{NONE, SHORT_LEASE, exit_with};
use crate::helper::Helper;
use crate::report::Figure;
use crate::usage::cpu_seconds;

const JOB: [&str; 2] = ["sleep", "0.05"];
/// Commands that have not run by then are killed.
const TIME_LIMIT: Duration = Duration::from_secs(60);

pub(super) async fn run(url: &str, program: &Path, count: u32) -> Result<()> {
    let distlock_run = |arguments: &[&str]| {
        let mut command = Command::new(program);
        command.args(["--url", url, "run"]).args(arguments);
        command
    };
    // `cat` answers for as long as the command lets it run.
    let ttl = format!("--ttl={SHORT_LEASE:?}");
    let mut bystander = Helper::spawn(&mut distlock_run(&[&ttl, "bystander", "--", "cat"]))?;
    bystander.ask::<()>("null").await?;

    let start = Instant::now();
    let mut command = distlock_run(&["queued", "--"]);
    command.args(JOB).stdin(Stdio::null()).kill_on_drop(true);
    let children = (0..count).map(|_| command.spawn());
    let mut not_run = 0;
    for mut child in children.collect::<Result<Vec<_>, _>>()? {
        if (timeout_at((start + TIME_LIMIT).into(), child.wait()).await).is_err() {
            child.start_kill()?;
        }
        not_run += u32::from(!child.wait().await?.success());
    }
    let seconds = start.elapsed().as_secs_f64();
    // This counts only children that have ended, so not the bystander.
    let cpu = cpu_seconds(UsageWho::RUSAGE_CHILDREN)?;
    let stopped = bystander.ask::<()>("null").await.is_err();

    let figures = [
        Figure::new("CPU seconds", cpu, None),
        Figure::new("seconds in all", seconds, None),
        Figure::new("failed or never ran", not_run, NONE),
        Figure::new("unrelated jobs stopped", stopped, NONE),
    ];
    bystander.finish().await?;
    let heading = format!("{count} commands");
    exit_with(&figures.map(|figure| figure.under(&heading)))
}

//! How distlock behaves with more work than it can do.
//!
//! Each scenario runs in a child process, so that its memory and CPU time are its own, and so that
//! whatever it leaves running ends with it.

mod commands;
mod counted;
mod hot_lock;
mod outage;
mod too_many;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use distlock::Guard;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::helper::Helper;
use crate::report::{Figure, Target};
use crate::store::Deployment;

pub(crate) use self::outage::measure as outage;

/// Short enough that a late renewal shows. A store with a longer least lease rounds it up.
const SHORT_LEASE: Duration = Duration::from_secs(3);

const NONE: Option<Target> = Some(Target::AtMost(0.0));

#[derive(clap::Args)]
pub(crate) struct Arguments {
    url: String,
    /// As JSON.
    scenario: String,
}

#[derive(Serialize, Deserialize)]
enum Scenario {
    HotLock { tasks: u32 },
    Outage,
    TooMany { locks: u32 },
    Commands { program: PathBuf, count: u32 },
}

impl Scenario {
    fn spawn(&self, url: &str) -> Result<Helper> {
        let mut command = Command::new(std::env::current_exe()?);
        Helper::spawn(command.args(["overload", url, &serde_json::to_string(self)?]))
    }

    async fn run(&self, deployment: &Deployment, namespace: &str) -> Result<Vec<Figure>> {
        let url = deployment.url(namespace).await?;
        self.spawn(&url)?.answer().await
    }
}

/// The child's side.
pub(crate) async fn main(Arguments { url, scenario }: Arguments) -> Result<()> {
    match serde_json::from_str(&scenario)? {
        Scenario::HotLock { tasks } => hot_lock::run(&url, tasks).await,
        Scenario::Outage => outage::run(&url).await,
        Scenario::TooMany { locks } => too_many::run(&url, locks).await,
        Scenario::Commands { program, count } => commands::run(&url, &program, count).await,
    }
}

/// Ends the child at once, since a client that is overloaded can take long to shut down.
fn exit_with(figures: &[Figure]) -> Result<()> {
    println!("{}", serde_json::to_string(figures)?);
    std::process::exit(0)
}

pub(crate) async fn hot_lock(deployment: &Deployment) -> Result<Vec<Figure>> {
    let with = |tasks| Scenario::HotLock { tasks };
    let few = with(50).run(deployment, "hot-few").await?;
    let many = with(5000).run(deployment, "hot-many").await?;
    let what = "hot lock: grants with 5,000 tasks over 50";
    Ok(compared(few, many, what, Target::AtLeast(0.5)))
}

pub(crate) async fn too_many(deployment: &Deployment, locks: u32) -> Result<Vec<Figure>> {
    let scenario = Scenario::TooMany { locks };
    scenario.run(deployment, "too-many").await
}

pub(crate) async fn commands(deployment: &Deployment, program: &Path) -> Result<Vec<Figure>> {
    ensure!(
        program.is_file(),
        "there is no {program:?}: build distlock-cli, or pass --command"
    );
    let with = |count| Scenario::Commands {
        program: program.to_owned(),
        count,
    };
    let few = with(20).run(deployment, "commands-few").await?;
    let many = with(200).run(deployment, "commands-many").await?;
    let what = "commands: CPU time of 200 over 20";
    Ok(compared(few, many, what, Target::AtMost(12.0)))
}

/// The figures of both runs, and the ratio of the first of each.
fn compared(few: Vec<Figure>, many: Vec<Figure>, what: &str, target: Target) -> Vec<Figure> {
    let ratio = Figure::new(what, many[0].value / few[0].value, Some(target));
    few.into_iter().chain(many).chain([ratio]).collect()
}

fn lost(guards: &[Guard]) -> f64 {
    guards.iter().filter(|guard| !guard.is_held()).count() as f64
}

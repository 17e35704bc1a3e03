//! Measures distlock beside the locks that people use on each store.

mod chart;
mod exclusion;
mod helper;
mod locks;
mod overload;
mod report;
mod scale;
mod stats;
mod store;
mod table;
mod timed;
mod usage;
mod workload;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand, ValueEnum};

use crate::report::Report;
use crate::store::Store;
use crate::workload::Workload;

/// Starts each store and measures distlock beside the usual locks on it.
///
/// Build with --release. The commands workload needs distlock-cli built as well.
#[derive(Parser)]
struct Arguments {
    /// The stores to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    stores: Vec<Store>,
    /// The workloads to run [default: all]
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// How often each lock runs each timed workload
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// The length of one timed run
    #[arg(long, default_value = "1.5s", value_parser = duration)]
    length: Duration,
    /// The lease in the hold and idle workloads
    #[arg(long, default_value = "30s", value_parser = duration)]
    lease: Duration,
    /// The number of locks in the hold, list, too-many, exit and table-size workloads [default: as the targets say]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    locks: Option<u32>,
    /// The distlock command, for the commands workload [default: the one beside this program]
    #[arg(long, value_name = "PATH")]
    command: Option<PathBuf>,
    /// Where results.md, results.json and chart.svg go
    #[arg(long, default_value = "target/benchmark")]
    out: PathBuf,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Holder(scale::holder::Arguments),
    #[command(hide = true)]
    Overload(overload::Arguments),
}

fn duration(text: &str) -> Result<Duration> {
    let duration = Duration::try_from(fundu_systemd::parse(text, None, None)?)?;
    anyhow::ensure!(!duration.is_zero(), "must be more than zero");
    Ok(duration)
}

/// The chosen values in their usual order, or all if none was chosen.
fn chosen<T: ValueEnum + PartialEq>(choice: &[T]) -> Vec<T> {
    let all = T::value_variants().iter();
    all.filter(|value| choice.is_empty() || choice.contains(value))
        .cloned()
        .collect()
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    match arguments.role {
        Some(Role::Holder(arguments)) => return scale::holder::main(arguments).await,
        Some(Role::Overload(arguments)) => return overload::main(arguments).await,
        None => {}
    }
    let out = &arguments.out;
    fs::create_dir_all(out).with_context(|| format!("creating {}", out.display()))?;

    let workloads = chosen(&arguments.workloads);
    let deployments: Vec<_> = (chosen(&arguments.stores).into_iter())
        .map(|store| Ok((store, store.deploy()?)))
        .collect::<Result<_>>()?;
    let mut report = Report::new(arguments.repeats, arguments.length);
    for (store, deployment) in &deployments {
        let Some(testbed) = deployment.testbed() else {
            continue;
        };
        let (repeats, length) = (arguments.repeats, arguments.length);
        let figures = timed::compare(*store, testbed, &workloads, repeats, length).await?;
        report.add_comparison(*store, figures);
    }
    let beside_this = std::env::current_exe()?.with_file_name("distlock");
    let settings = scale::Settings {
        lease: arguments.lease,
        locks: arguments.locks,
        length: arguments.length,
        command: arguments.command.unwrap_or(beside_this),
    };
    let (checks, failures) = scale::measure(&deployments, &workloads, &settings).await;
    report.checks.extend(checks);

    let tables = table::render(&report);
    println!("{tables}");
    fs::write(out.join("results.md"), tables)?;
    fs::write(
        out.join("results.json"),
        serde_json::to_vec_pretty(&report)?,
    )?;
    fs::write(out.join("chart.svg"), chart::render(&report))?;
    eprintln!("Wrote results.md, results.json and chart.svg to {out:?}");
    anyhow::ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

//! Measures distlock beside the locks that people use on each store.

mod chart;
mod cpu;
mod exclusion;
mod helper;
mod locks;
mod moving;
mod network;
mod overload;
mod report;
mod scale;
mod stats;
mod store;
mod table;
mod timed;
mod usage;
mod workload;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand, ValueEnum};

use crate::network::{Link, Network};
use crate::report::Report;
use crate::store::Store;
use crate::timed::Schedule;
use crate::workload::{Part, Workload};

/// Starts each store and measures distlock beside the usual locks on it.
///
/// Build with --release. The commands workload needs distlock-cli built as well.
#[derive(Parser)]
struct Arguments {
    /// The stores to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    stores: Vec<Store>,
    /// The groups of workloads to run
    #[arg(long, value_delimiter = ',', default_value = "speed,move,memory")]
    parts: Vec<Part>,
    /// Single workloads to run, in place of whole parts
    #[arg(long, value_delimiter = ',', conflicts_with = "parts")]
    workloads: Vec<Workload>,
    /// The networks for the speed and move parts [default: both]
    #[arg(long, value_delimiter = ',')]
    networks: Vec<Network>,
    /// How often each lock runs each timed workload
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// The length of one timed run
    #[arg(long, default_value = "1s", value_parser = duration)]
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

    let mut workloads = chosen(&arguments.workloads);
    if arguments.workloads.is_empty() {
        workloads.retain(|workload| arguments.parts.contains(&workload.part()));
    }
    let deployments: Vec<_> = (chosen(&arguments.stores).into_iter())
        .map(|store| Ok((store, store.deploy()?)))
        .collect::<Result<_>>()?;
    let testbeds: BTreeMap<_, _> = (deployments.iter())
        .filter_map(|(store, deployment)| Some((*store, deployment.testbed()?)))
        .collect();
    let networks = chosen(&arguments.networks);
    let schedule = Schedule {
        repeats: arguments.repeats,
        length: arguments.length,
    };
    let mut report = Report::new(schedule.repeats, schedule.length);
    for &network in &networks {
        (report.round_trips_ms).insert(network, network.round_trip_ms()?);
    }
    for (&store, testbed) in &testbeds {
        for &network in &networks {
            let link = Link::open(testbed, network).await?;
            report.add_comparison(timed::compare(store, &link, &workloads, schedule).await?);
        }
    }
    if workloads.contains(&Workload::Move) {
        for stores in moving::MOVES {
            let [Some(old), Some(new)] = stores.map(|it| Some((it, *testbeds.get(&it)?))) else {
                continue;
            };
            for &network in &networks {
                (report.moves).push(moving::measure([old, new], network, schedule).await?);
            }
        }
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

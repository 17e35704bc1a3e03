//! How distlock behaves with many locks and many waiters.

pub(crate) mod holder;
mod idle;
mod table_size;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::join_all;

use self::holder::Holder;
use crate::locks::ours::Distlock;
use crate::overload;
use crate::report::{Check, Figure, Target};
use crate::stats::grouped;
use crate::store::{Deployment, Store};
use crate::timed::checked_run;
use crate::workload::{Plan, Timing, Workload, millis};

/// Locks with this lease do not expire during a run.
const LONG_LEASE: Duration = Duration::from_secs(60 * 60);

pub(crate) struct Settings {
    pub(crate) lease: Duration,
    pub(crate) locks: Option<u32>,
    pub(crate) length: Duration,
    pub(crate) command: PathBuf,
}

/// The figures, and a line for each workload that failed, which does not stop the others.
pub(crate) async fn measure(
    deployments: &[(Store, Deployment)],
    workloads: &[Workload],
    settings: &Settings,
) -> (Vec<Check>, Vec<String>) {
    let runs = |wanted: &'static [Workload]| {
        let workloads = workloads.iter().filter(|it| wanted.contains(it));
        workloads.flat_map(|&workload| {
            (deployments.iter())
                .map(move |(store, deployment)| run(workload, *store, deployment, settings))
        })
    };
    let mut outcomes = Vec::new();
    for run in runs(&[Workload::Queue, Workload::TableSize]) {
        outcomes.push(run.await);
    }
    // These take leases to run, and count rather than time, so they run together.
    outcomes.extend(join_all(runs(&[Workload::Hold, Workload::Idle])).await);
    // Last, because they leave locks in the store.
    for run in runs(&[
        Workload::HotLock,
        Workload::Outage,
        Workload::TooMany,
        Workload::Exit,
        Workload::Commands,
    ])
    .chain(runs(&[Workload::List]))
    {
        outcomes.push(run.await);
    }
    let failures = outcomes.iter().filter_map(|it| it.as_ref().err().cloned());
    let failures = failures.collect();
    (outcomes.into_iter().flatten().flatten().collect(), failures)
}

async fn run(
    workload: Workload,
    store: Store,
    deployment: &Deployment,
    settings: &Settings,
) -> Result<Vec<Check>, String> {
    let what = format!("{}, {workload:?}", store.title());
    eprintln!("{what}");
    let outcome = match workload {
        Workload::Queue => queue(store, deployment, settings.length).await,
        Workload::Hold => hold(store, deployment, settings).await,
        Workload::Idle => idle::measure(deployment, settings.lease).await,
        Workload::List => list(deployment, settings.locks.unwrap_or(100_000)).await,
        Workload::HotLock => overload::hot_lock(deployment).await,
        Workload::Outage => overload::outage(deployment).await,
        Workload::TooMany => overload::too_many(deployment, settings.locks.unwrap_or(20_000)).await,
        Workload::Exit => exit(deployment, settings.locks.unwrap_or(20_000)).await,
        Workload::Commands => overload::commands(deployment, &settings.command).await,
        Workload::TableSize => {
            table_size::measure(store, deployment, settings.locks.unwrap_or(1_000_000)).await
        }
        _ => unreachable!("{workload:?} is compared with the baselines"),
    };
    let figures = outcome.map_err(|error| format!("{what} failed: {error:#}"))?;
    Ok(figures
        .into_iter()
        .map(|figure| Check::new(store, figure))
        .collect())
}

/// Every task queues again as soon as it has released, so the queue keeps its length.
async fn queue(store: Store, deployment: &Deployment, length: Duration) -> Result<Vec<Figure>> {
    // So few for each client that all of them wait in the store.
    const TASKS: usize = 25;
    let mut ours = Distlock::new(deployment.url("queue").await?);
    let mut figures = Vec::new();
    for queued in [100, 1000] {
        let plan = Plan::Cycles {
            clients: queued / TASKS,
            tasks: TASKS,
            names: 1,
        };
        // Time for the queue to fill.
        let lead_in = Duration::from_millis(2) * queued as u32;
        let run = checked_run(store, &mut ours, &plan, Timing { lead_in, length }, None).await?;
        let cost = millis(length) / run.cycles.iter().sum::<u64>() as f64;
        let what = format!("ms per hand-off with {} queued", grouped(queued as u64));
        figures.push(Figure::new(what, cost, None));
    }
    let growth = figures[1].value / figures[0].value;
    let what = "cost of a hand-off, 1,000 queued over 100";
    figures.push(Figure::new(what, growth, Some(Target::AtMost(2.0))));
    Ok(figures)
}

async fn hold(store: Store, deployment: &Deployment, settings: &Settings) -> Result<Vec<Figure>> {
    let (locks, lease) = (
        settings.locks.unwrap_or(store.locks_to_hold()),
        settings.lease,
    );
    let mut holder = Holder::spawn(&deployment.url("hold").await?, locks, lease)?;
    let at_first = holder.state().await?;
    tokio::time::sleep(3 * lease).await;
    let at_last = holder.state().await?;
    holder.release().await?;

    let lost = format!(
        "lost of {} held for three leases of {lease:?}",
        grouped(locks.into())
    );
    Ok(vec![
        Figure::new(lost, at_last.lost as f64, Some(Target::AtMost(0.0))),
        Figure::new(
            "resident bytes per hold, once all are taken",
            at_first.bytes_per_hold,
            None,
        ),
        Figure::new(
            "resident bytes per hold, after three leases",
            at_last.bytes_per_hold,
            Some(Target::AtMost(1024.0)),
        ),
    ])
}

async fn exit(deployment: &Deployment, locks: u32) -> Result<Vec<Figure>> {
    let url = deployment.url("exit").await?;
    let mut listing = distlock::connect(&url).await?.list(holder::PREFIX);
    let mut holder = Holder::spawn(&url, locks, LONG_LEASE)?;
    holder.state().await?;

    let start = Instant::now();
    holder.return_from_main().await?;
    let seconds = start.elapsed().as_secs_f64();
    let mut left = 0;
    while let Some(page) = listing.next_page().await? {
        left += page.len();
    }
    let figures = [
        Figure::new("locks left behind", left as f64, Some(Target::AtMost(0.0))),
        Figure::new("seconds", seconds, None),
    ];
    let heading = format!("exit with {} guards", grouped(locks.into()));
    Ok(figures.map(|figure| figure.under(&heading)).into())
}

async fn list(deployment: &Deployment, locks: u32) -> Result<Vec<Figure>> {
    let url = deployment.url("list").await?;
    let mut holder = Holder::spawn(&url, locks, LONG_LEASE)?;
    holder.state().await?;

    let client = distlock::connect(&url).await?;
    let mut listing = client.list(holder::PREFIX);
    let mut names = std::collections::HashSet::new();
    let mut slowest_page = Duration::ZERO;
    let start = Instant::now();
    let mut asked = start;
    while let Some(page) = listing.next_page().await? {
        slowest_page = slowest_page.max(asked.elapsed());
        names.extend(page.into_iter().map(|lock| lock.name));
        asked = Instant::now();
    }
    let total = start.elapsed();
    ensure!(
        names.len() == locks as usize,
        "listed {} of {locks} locks",
        names.len()
    );
    let what = format!("ms to list {} locks", grouped(locks.into()));
    Ok(vec![
        Figure::new(what, millis(total), None),
        Figure::new("ms for the slowest page", millis(slowest_page), None),
    ])
}

//! How distlock behaves with many locks and many waiters.

pub(crate) mod holder;
mod idle;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use distlock_testbed::Testbed;
use futures_util::future::join_all;

use self::holder::Holder;
use crate::locks::ours::Distlock;
use crate::report::{Check, Target};
use crate::stats::grouped;
use crate::store::Store;
use crate::timed::checked_run;
use crate::workload::{Plan, Timing, Workload, millis};

pub(crate) struct Sizes {
    pub(crate) lease: Duration,
    pub(crate) locks: Option<u32>,
    pub(crate) length: Duration,
}

/// The figures, and a line for each workload that failed, which does not stop the others.
pub(crate) async fn measure(
    testbeds: &[(Store, Testbed)],
    workloads: &[Workload],
    sizes: &Sizes,
) -> (Vec<Check>, Vec<String>) {
    let runs = |wanted: &'static [Workload]| {
        let workloads = workloads.iter().filter(|it| wanted.contains(it));
        workloads.flat_map(|&workload| {
            (testbeds.iter()).map(move |(store, testbed)| run(workload, *store, testbed, sizes))
        })
    };
    let mut outcomes = Vec::new();
    for run in runs(&[Workload::Queue]) {
        outcomes.push(run.await);
    }
    // These take leases to run, and count rather than time, so they run together.
    outcomes.extend(join_all(runs(&[Workload::Hold, Workload::Idle])).await);
    // Last, because it leaves its locks in the store.
    for run in runs(&[Workload::List]) {
        outcomes.push(run.await);
    }
    let failures = outcomes.iter().filter_map(|it| it.as_ref().err().cloned());
    let failures = failures.collect();
    (outcomes.into_iter().flatten().flatten().collect(), failures)
}

async fn run(
    workload: Workload,
    store: Store,
    testbed: &Testbed,
    sizes: &Sizes,
) -> Result<Vec<Check>, String> {
    let what = format!("{}, {workload:?}", store.title());
    eprintln!("{what}");
    let outcome = match workload {
        Workload::Queue => queue(store, testbed, sizes.length).await,
        Workload::Hold => hold(store, testbed, sizes).await,
        Workload::Idle => idle::measure(store, testbed, sizes.lease).await,
        Workload::List => list(store, testbed, sizes.locks.unwrap_or(100_000)).await,
        _ => unreachable!("{workload:?} is compared with the baselines"),
    };
    outcome.map_err(|error| format!("{what} failed: {error:#}"))
}

/// Every task queues again as soon as it has released, so the queue keeps its length.
async fn queue(store: Store, testbed: &Testbed, length: Duration) -> Result<Vec<Check>> {
    const CLIENTS: usize = 4;
    let mut ours = Distlock::new(testbed.url("queue").await?);
    let mut checks = Vec::new();
    for queued in [100, 1000] {
        let plan = Plan::Cycles {
            clients: CLIENTS,
            tasks: queued / CLIENTS,
            names: 1,
        };
        // Time for the queue to fill.
        let lead_in = Duration::from_millis(2) * queued as u32;
        let run = checked_run(store, &mut ours, &plan, Timing { lead_in, length }).await?;
        let cost = millis(length) / run.cycles.iter().sum::<u64>() as f64;
        let what = format!("ms per hand-off with {} queued", grouped(queued as u64));
        checks.push(Check::new(store, what, cost, None));
    }
    let growth = checks[1].value / checks[0].value;
    let what = "cost of a hand-off, 1,000 queued over 100".to_owned();
    checks.push(Check::new(store, what, growth, Some(Target::AtMost(2.0))));
    Ok(checks)
}

async fn hold(store: Store, testbed: &Testbed, sizes: &Sizes) -> Result<Vec<Check>> {
    let (locks, lease) = (sizes.locks.unwrap_or(store.locks_to_hold()), sizes.lease);
    let mut holder = Holder::spawn(&testbed.url("hold").await?, locks, lease)?;
    let at_first = holder.state().await?;
    tokio::time::sleep(3 * lease).await;
    let at_last = holder.state().await?;
    holder.release().await?;

    let lost = format!(
        "lost of {} held for three leases of {lease:?}",
        grouped(locks.into())
    );
    let figures = [
        (
            lost.as_str(),
            at_last.lost as f64,
            Some(Target::AtMost(0.0)),
        ),
        (
            "resident bytes per hold, once all are taken",
            at_first.bytes_per_hold,
            None,
        ),
        (
            "resident bytes per hold, after three leases",
            at_last.bytes_per_hold,
            Some(Target::AtMost(1024.0)),
        ),
    ];
    let check = |(what, value, target): (&str, _, _)| Check::new(store, what.into(), value, target);
    Ok(figures.map(check).into())
}

async fn list(store: Store, testbed: &Testbed, locks: u32) -> Result<Vec<Check>> {
    let url = testbed.url("list").await?;
    let mut holder = Holder::spawn(&url, locks, Duration::from_secs(60 * 60))?;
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
        Check::new(store, what, millis(total), None),
        Check::new(
            store,
            "ms for the slowest page".into(),
            millis(slowest_page),
            None,
        ),
    ])
}

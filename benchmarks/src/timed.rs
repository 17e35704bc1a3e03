//! Runs the locks of one store side by side.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use distlock_testbed::Testbed;

use crate::locks::Contender;
use crate::report::{Figures, Metric};
use crate::stats::{Summary, rounded, share_gap_percent};
use crate::store::Store;
use crate::workload::{Plan, Run, Timing, Workload};

/// The figures of each lock, in the order of [`Store::contenders`].
pub(crate) async fn compare(
    store: Store,
    testbed: &Testbed,
    workloads: &[Workload],
    repeats: u32,
    length: Duration,
) -> Result<Vec<Figures>> {
    let plans: Vec<_> = (workloads.iter())
        .filter_map(|&workload| Some((workload, workload.plan()?)))
        .collect();
    if plans.is_empty() {
        return Ok(Vec::new());
    }
    let mut contenders = store.contenders(testbed).await?;
    for contender in &mut contenders {
        warm_up(store, contender.as_mut(), length).await?;
    }

    let count = contenders.len();
    let mut samples = vec![BTreeMap::<Metric, Vec<f64>>::new(); count];
    let timing = Timing {
        lead_in: length / 8,
        length,
    };
    for repeat in 0..repeats as usize {
        for (workload, plan) in &plans {
            // Each repeat starts with another lock, so that none always follows the same one.
            for index in (0..count).map(|turn| (turn + repeat) % count) {
                let contender = contenders[index].as_mut();
                let run = checked_run(store, contender, plan, timing).await?;
                let metrics = metrics(*workload, run, length);
                let (metric, value) = metrics[0];
                let (store, lock) = (store.title(), contender.name());
                eprintln!("{store}, {lock}, {}: {}", metric.heading(), rounded(value));
                for (metric, value) in metrics {
                    samples[index].entry(metric).or_default().push(value);
                }
            }
        }
    }
    let figures = contenders
        .iter()
        .zip(samples)
        .map(|(contender, samples)| Figures {
            store,
            lock: contender.name(),
            metrics: (samples.into_iter())
                .map(|(metric, samples)| (metric, Summary::of(samples)))
                .collect(),
        });
    Ok(figures.collect())
}

async fn warm_up(store: Store, contender: &mut dyn Contender, length: Duration) -> Result<()> {
    let timing = Timing {
        lead_in: Duration::ZERO,
        length: contender.warm_up(length),
    };
    for workload in [Workload::Spread, Workload::Contend] {
        let plan = workload.plan().expect("every lock runs these");
        checked_run(store, contender, &plan, timing).await?;
    }
    Ok(())
}

pub(crate) async fn checked_run(
    store: Store,
    contender: &mut dyn Contender,
    plan: &Plan,
    timing: Timing,
) -> Result<Run> {
    let what = format!("{} on {}, {plan:?}", contender.name(), store.title());
    let run = contender.run(plan, timing).await.context(what.clone())?;
    let overlaps = run.overlaps;
    ensure!(overlaps == 0, "{what}: two held the lock, {overlaps} times");
    Ok(run)
}

/// The workload's main figure comes first.
fn metrics(workload: Workload, run: Run, length: Duration) -> Vec<(Metric, f64)> {
    let rate = run.cycles.iter().sum::<u64>() as f64 / length.as_secs_f64();
    let hand_off = || Summary::of(run.hand_offs_ms.clone()).median;
    match workload {
        Workload::Solo => vec![(Metric::Solo, rate)],
        Workload::Spread => vec![(Metric::Spread, rate)],
        Workload::Contend => vec![
            (Metric::Contend, rate),
            (Metric::LongestWait, run.longest_wait_ms),
            (Metric::ShareGap, share_gap_percent(&run.cycles)),
        ],
        Workload::HandOff => vec![(Metric::HandOff, hand_off())],
        Workload::LateHandOff => vec![(Metric::LateHandOff, hand_off())],
        _ => unreachable!("{workload:?} has no plan"),
    }
}

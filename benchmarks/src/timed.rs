//! Runs the locks of one store side by side.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cpu;
use crate::locks::Contender;
use crate::network::{Link, Network};
use crate::report::{Figures, Metric};
use crate::stats::{Summary, rounded, share_gap_percent};
use crate::store::Store;
use crate::workload::{Plan, Run, Timing, Workload};

#[derive(Clone, Copy)]
pub(crate) struct Schedule {
    pub(crate) repeats: u32,
    /// Of one run.
    pub(crate) length: Duration,
}

impl Schedule {
    pub(crate) fn timing(self) -> Timing {
        Timing {
            lead_in: self.length / 8,
            length: self.length,
        }
    }
}

/// One lock's runs.
#[derive(Clone, Default)]
struct Samples {
    metrics: BTreeMap<Metric, Vec<f64>>,
    client_cpu_us: BTreeMap<Metric, Vec<f64>>,
    server_cpu_us: BTreeMap<Metric, Vec<f64>>,
}

impl Samples {
    fn add_cpu(&mut self, metric: Metric, run: &Run) {
        let cycles = run.cycles.iter().sum::<u64>() as f64;
        for (samples, time) in [
            (&mut self.client_cpu_us, run.cpu.client),
            (&mut self.server_cpu_us, run.cpu.server),
        ] {
            if let Some(time) = time {
                (samples.entry(metric).or_default()).push(time.as_secs_f64() * 1e6 / cycles);
            }
        }
    }
}

/// The figures of each lock, in the order of [`Store::contenders`].
pub(crate) async fn compare(
    store: Store,
    link: &Link<'_>,
    workloads: &[Workload],
    schedule: Schedule,
) -> Result<Vec<Figures>> {
    let is_loopback = link.network == Network::Loopback;
    let plans: Vec<_> = (workloads.iter())
        // These would only add the round trip to their figures, and minutes to the run.
        .filter(|&&it| is_loopback || (it != Workload::LateHandOff && store != Store::Pgbouncer))
        .filter_map(|&workload| Some((workload, workload.plan()?)))
        .collect();
    if plans.is_empty() {
        return Ok(Vec::new());
    }
    let mut contenders = store.contenders(link).await?;
    for contender in &mut contenders {
        warm_up(store, contender.as_mut(), schedule.length).await?;
    }
    // The proxy would count as the client, and a pooler as the whole server.
    let measures_cpu = is_loopback && store != Store::Pgbouncer;
    let server = cpu::listener(link.server.port());

    let count = contenders.len();
    let mut samples = vec![Samples::default(); count];
    for repeat in 0..schedule.repeats as usize {
        for (workload, plan) in &plans {
            // Each repeat starts with another lock, so that none always follows the same one.
            for index in (0..count).map(|turn| (turn + repeat) % count) {
                let (contender, samples) = (contenders[index].as_mut(), &mut samples[index]);
                let run = checked_run(store, contender, plan, schedule.timing(), server).await?;
                let metrics = metrics(*workload, &run, schedule.length);
                let (metric, value) = metrics[0];
                let what = [store.title(), link.network.title(), contender.name()].join(", ");
                eprintln!("{what}, {}: {}", metric.heading(), rounded(value));
                if measures_cpu {
                    samples.add_cpu(metric, &run);
                }
                for (metric, value) in metrics {
                    samples.metrics.entry(metric).or_default().push(value);
                }
            }
        }
    }
    let summaries = |samples: BTreeMap<_, _>| {
        (samples.into_iter())
            .map(|(metric, samples)| (metric, Summary::of(samples)))
            .collect()
    };
    let figures = contenders
        .iter()
        .zip(samples)
        .map(|(contender, samples)| Figures {
            store,
            network: link.network,
            lock: contender.name(),
            metrics: summaries(samples.metrics),
            client_cpu_us: summaries(samples.client_cpu_us),
            server_cpu_us: summaries(samples.server_cpu_us),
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
        checked_run(store, contender, &plan, timing, None).await?;
    }
    Ok(())
}

pub(crate) async fn checked_run(
    store: Store,
    contender: &mut dyn Contender,
    plan: &Plan,
    timing: Timing,
    server: Option<u32>,
) -> Result<Run> {
    let what = format!("{} on {}, {plan:?}", contender.name(), store.title());
    let run = contender
        .run(plan, timing, server)
        .await
        .context(what.clone())?;
    let overlaps = run.overlaps;
    ensure!(overlaps == 0, "{what}: two held the lock, {overlaps} times");
    Ok(run)
}

/// The workload's main figure comes first.
fn metrics(workload: Workload, run: &Run, length: Duration) -> Vec<(Metric, f64)> {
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

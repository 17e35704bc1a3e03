//! The results, and whether they meet the targets.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::network::Network;
use crate::stats::Summary;
use crate::store::Store;

#[derive(Serialize)]
pub(crate) struct Report {
    /// The hardware and the method, in a few sentences.
    pub(crate) conditions: String,
    pub(crate) round_trips_ms: BTreeMap<Network, f64>,
    pub(crate) figures: Vec<Figures>,
    pub(crate) moves: Vec<MoveCost>,
    pub(crate) checks: Vec<Check>,
}

/// What one lock did in the timed workloads.
#[derive(Serialize)]
pub(crate) struct Figures {
    pub(crate) store: Store,
    pub(crate) network: Network,
    pub(crate) lock: &'static str,
    pub(crate) metrics: BTreeMap<Metric, Summary>,
    /// For one cycle, by the workload's main figure.
    pub(crate) client_cpu_us: BTreeMap<Metric, Summary>,
    pub(crate) server_cpu_us: BTreeMap<Metric, Summary>,
}

/// The time of one cycle on each of two stores, and on both at once.
#[derive(Serialize)]
pub(crate) struct MoveCost {
    pub(crate) old: Store,
    pub(crate) new: Store,
    pub(crate) network: Network,
    pub(crate) old_ms: Summary,
    pub(crate) new_ms: Summary,
    pub(crate) before_marker_ms: Summary,
    pub(crate) after_marker_ms: Summary,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) enum Metric {
    #[serde(rename = "solo_per_s")]
    Solo,
    #[serde(rename = "spread_per_s")]
    Spread,
    #[serde(rename = "contend_per_s")]
    Contend,
    #[serde(rename = "longest_wait_ms")]
    LongestWait,
    #[serde(rename = "share_gap_percent")]
    ShareGap,
    #[serde(rename = "hand_off_ms")]
    HandOff,
    #[serde(rename = "late_hand_off_ms")]
    LateHandOff,
}

impl Metric {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Solo => "solo",
            Self::Spread => "spread",
            Self::Contend => "contend",
            Self::LongestWait => "longest wait",
            Self::ShareGap => "share gap",
            Self::HandOff => "hand-off",
            Self::LateHandOff => "late hand-off",
        }
    }

    pub(crate) fn unit(self) -> &'static str {
        match self {
            Self::Solo | Self::Spread | Self::Contend => "/s",
            Self::ShareGap => "%",
            Self::LongestWait | Self::HandOff | Self::LateHandOff => "ms",
        }
    }

    pub(crate) fn heading(self) -> String {
        format!("{} {}", self.name(), self.unit())
    }

    pub(crate) fn more_is_better(self) -> bool {
        matches!(self, Self::Solo | Self::Spread | Self::Contend)
    }
}

/// One figure of distlock's, with its target if it has one.
#[derive(Serialize, Deserialize)]
pub(crate) struct Figure {
    pub(crate) what: String,
    pub(crate) value: f64,
    pub(crate) target: Option<Target>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Figure {
    pub(crate) fn new(
        what: impl Into<String>,
        value: impl Into<f64>,
        target: Option<Target>,
    ) -> Self {
        Self {
            what: what.into(),
            value: value.into(),
            target,
        }
    }

    pub(crate) fn under(mut self, heading: &str) -> Self {
        self.what = format!("{heading}: {}", self.what);
        self
    }
}

/// A figure on one store, and whether it meets its target.
#[derive(Serialize)]
pub(crate) struct Check {
    pub(crate) store: Store,
    #[serde(flatten)]
    pub(crate) figure: Figure,
    pub(crate) met: Option<bool>,
}

impl Check {
    pub(crate) fn new(store: Store, figure: Figure) -> Self {
        let met = figure.target.map(|target| match target {
            Target::AtLeast(least) => figure.value >= least,
            Target::AtMost(most) => figure.value <= most,
        });
        Self { store, figure, met }
    }
}

impl Report {
    pub(crate) fn new(repeats: u32, length: Duration) -> Self {
        let cpu_info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = (cpu_info.lines())
            .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
            .map_or(std::env::consts::ARCH, |(_, model)| model);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let build = if cfg!(debug_assertions) {
            "DEBUG build, so the timings mean nothing"
        } else {
            "release build"
        };
        Self {
            conditions: format!(
                "{cores} cores ({model}) shared by clients and servers; {build}. Medians of \
                 {repeats} interleaved runs of {length:?}."
            ),
            round_trips_ms: BTreeMap::new(),
            figures: Vec::new(),
            moves: Vec::new(),
            checks: Vec::new(),
        }
    }

    pub(crate) fn figures_on(&self, network: Network) -> Vec<&Figures> {
        (self.figures.iter().filter(|it| it.network == network)).collect()
    }

    /// Takes distlock's figures, then the baseline's, then any others.
    pub(crate) fn add_comparison(&mut self, figures: Vec<Figures>) {
        let [ours, baseline, ..] = figures.as_slice() else {
            return;
        };
        let (store, network) = (ours.store, ours.network);
        for (&metric, summary) in &ours.metrics {
            let (ours, theirs) = (summary.median, baseline.metrics[&metric].median);
            let figure = if metric == Metric::ShareGap {
                let what = "gap between contending clients' shares, %";
                Figure::new(what, ours, Some(Target::AtMost(10.0)))
            } else {
                let ratio = if metric.more_is_better() {
                    ours / theirs
                } else {
                    theirs / ours
                };
                let what = format!("{}, times as good as {}", metric.name(), baseline.lock);
                Figure::new(
                    what,
                    ratio,
                    store.target(network, metric).map(Target::AtLeast),
                )
            };
            self.checks
                .push(Check::new(store, figure.under(network.title())));
            // Notifications do not pass a pooler, so its target is a time and not a ratio.
            if store == Store::Pgbouncer && matches!(metric, Metric::HandOff | Metric::LateHandOff)
            {
                let figure = Figure::new(metric.heading(), ours, Some(Target::AtMost(100.0)));
                self.checks.push(Check::new(store, figure));
            }
        }
        self.figures.extend(figures);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_higher_rate_and_a_shorter_time_both_count_as_better() {
        let figures = |lock, solo, hand_off| Figures {
            store: Store::Redis,
            network: Network::Loopback,
            lock,
            client_cpu_us: BTreeMap::new(),
            server_cpu_us: BTreeMap::new(),
            metrics: BTreeMap::from([
                (Metric::Solo, Summary::of(vec![solo])),
                (Metric::HandOff, Summary::of(vec![hand_off])),
            ]),
        };
        let mut report = Report::new(1, Duration::from_secs(1));
        let both = vec![figures("ours", 700.0, 0.5), figures("theirs", 1000.0, 80.0)];
        report.add_comparison(both);
        let verdicts: Vec<_> = report
            .checks
            .iter()
            .map(|it| (it.figure.value, it.met))
            .collect();
        assert_eq!(verdicts, [(0.7, Some(false)), (160.0, Some(true))]);
    }
}

//! Whether, and how soon, everything works again once the faults are over.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::{Breach, Finding};
use crate::Fault;
use crate::history::{AttemptId, Event, History, Moment, Record, Step, Terms};

/// The signs of life of each lock and task.
///
/// A lock works when it is granted or renewed. A task also works when the store tells it to wait.
#[derive(Default)]
pub(crate) struct Progress {
    names: BTreeMap<AttemptId, Vec<String>>,
    locks: HashMap<String, Moment>,
    tasks: HashMap<(usize, String), Moment>,
}

impl Progress {
    pub(crate) fn note(&mut self, record: &Record) {
        let Event::Step(id, step) = &record.event else {
            return;
        };
        let holds = match step {
            Step::Asked { names, .. } => return drop(self.names.insert(*id, names.clone())),
            Step::Granted { until, .. } | Step::Extended { until } if *until > record.at => true,
            Step::Placed { until, .. } if *until > record.at => false,
            _ => return,
        };
        let names = &self.names[id];
        let advance = |last: &mut Moment| *last = record.at.max(*last);
        advance(
            self.tasks
                .entry((id.worker, names[0].clone()))
                .or_insert(record.at),
        );
        for name in names.iter().filter(|_| holds) {
            advance(self.locks.entry(name.clone()).or_insert(record.at));
        }
    }

    /// The locks and tasks that have shown no sign of life since then.
    pub(crate) fn idle_since(&self, then: Moment, terms: &Terms) -> Vec<String> {
        let mut idle = Vec::new();
        for name in &terms.names {
            if self.locks.get(name) <= Some(&then) {
                idle.push(format!("lock {name}"));
            }
            for worker in 0..terms.workers {
                if self.tasks.get(&(worker, name.clone())) <= Some(&then) {
                    idle.push(format!("worker {worker} on {name}"));
                }
            }
        }
        idle
    }

    /// The last sign of life of the lock that has been quiet for longest.
    fn quietest_lock(&self, terms: &Terms) -> Moment {
        let last = |name| self.locks.get(name).copied().unwrap_or(terms.start);
        terms.names.iter().map(last).min().unwrap_or(terms.start)
    }
}

/// How one episode went.
#[derive(Debug)]
pub(crate) struct Recovery {
    pub(crate) server_fault: Option<Fault>,
    /// The longest that any lock went without a grant or a renewal.
    pub(crate) stall: Duration,
    /// From the end of the last fault until every lock and task had worked again.
    pub(crate) time: Duration,
}

pub(super) fn check(history: &History) -> (Vec<Recovery>, Vec<Finding>) {
    let terms = &history.terms;
    let (mut recoveries, mut findings) = (Vec::new(), Vec::new());
    let mut progress = Progress::default();
    let mut healed = None;
    // There is none while the run starts up.
    let mut episode: Option<Recovery> = None;
    for record in &history.records {
        if let Some(episode) = &mut episode {
            episode.stall = episode
                .stall
                .max(record.at.since(progress.quietest_lock(terms)));
        }
        if let Some(then) = healed.take_if(|then| record.at > *then + terms.recovery_limit) {
            findings.push(no_recovery(&progress, then, terms));
        }
        progress.note(record);
        match record.event {
            Event::Healed => healed = Some(record.at),
            Event::Began(fault, _) => {
                let episode = episode.get_or_insert(Recovery {
                    server_fault: None,
                    stall: Duration::ZERO,
                    time: Duration::ZERO,
                });
                if let Fault::Server(..) = fault {
                    episode.server_fault = Some(fault);
                }
            }
            _ => {}
        }
        if let Some(then) = healed.take_if(|then| progress.idle_since(*then, terms).is_empty()) {
            let time = record.at.since(then);
            recoveries.extend(episode.take().map(|episode| Recovery { time, ..episode }));
        }
    }
    findings.extend(healed.map(|then| no_recovery(&progress, then, terms)));
    (recoveries, findings)
}

fn no_recovery(progress: &Progress, healed: Moment, terms: &Terms) -> Finding {
    let (idle, limit) = (
        progress.idle_since(healed, terms).join(", "),
        terms.recovery_limit,
    );
    let detail = format!("still idle {limit:?} after the faults ended: {idle}");
    Finding::new(Breach::NoRecovery, healed, healed + limit, detail)
}

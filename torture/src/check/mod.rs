//! Judges a history. It knows nothing of any store, and uses no code of the client's.

mod attempt;
mod holds;
mod queue;
mod recovery;

use std::collections::HashMap;
use std::fmt;

pub(crate) use self::attempt::{Attempt, attempts};
pub(crate) use self::recovery::{Progress, Recovery};
use crate::history::{Event, History, Moment, Step};
use crate::{Fault, Loss};

/// A way to break the contract.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Breach {
    /// Guards that the rule forbids together were valid together.
    Overlap,
    /// A token was not above that of an earlier conflicting grant, or changed on re-entry.
    TokenOrder,
    /// The register accepted a write that was based on an old value.
    LostUpdate,
    /// A guard was lost before the time that it had said it was valid until.
    LostEarly,
    /// A hold was renewed after it had been released by force.
    Revived,
    /// A claim was granted ahead of a conflicting one that was already waiting.
    Overtaken,
    /// A name that nobody else had asked for was busy.
    FalseConflict,
    /// A lock or a task did not work again in time, once the faults were over.
    NoRecovery,
    /// A worker crashed, or a call failed in a way that no fault explains.
    Failure,
}

impl Breach {
    /// The loss of writes that the documentation gives as a cause of this, if any.
    fn documented_cause(self) -> Option<Loss> {
        match self {
            Self::Overtaken | Self::Revived => Some(Loss::Unreplicated),
            Self::LostEarly => Some(Loss::Holds),
            _ => None,
        }
    }
}

/// One breach of the contract.
#[derive(Clone, Debug)]
pub struct Finding {
    /// Its kind.
    pub breach: Breach,
    /// When the write that should have prevented it was asked for.
    since: Moment,
    pub(crate) at: Moment,
    detail: String,
}

impl Finding {
    fn new(breach: Breach, since: Moment, at: Moment, detail: String) -> Self {
        Self {
            breach,
            since,
            at,
            detail,
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.breach, self.detail)
    }
}

/// What the checker found.
#[derive(Debug)]
pub struct Verdict {
    /// Broken promises, in order of time.
    pub violations: Vec<Finding>,
    /// What the store is documented to do when it loses a write, where a fault that can lose that
    /// write came between the write and the finding.
    pub documented: Vec<Finding>,
    /// How many guards were returned.
    pub grants: usize,
    pub(crate) recoveries: Vec<Recovery>,
}

/// Judges a history.
pub fn check(history: &History) -> Verdict {
    let attempts = attempts(history);
    let mut by_name = HashMap::<&str, Vec<&Attempt>>::new();
    for attempt in &attempts {
        for name in &attempt.names {
            by_name.entry(name).or_default().push(attempt);
        }
    }

    let (recoveries, mut findings) = recovery::check(history);
    for (name, attempts) in by_name {
        findings.extend(holds::overlaps(name, &attempts));
        findings.extend(holds::token_order(name, &attempts));
        findings.extend(queue::overtakings(name, &attempts));
        findings.extend(queue::false_conflict(name, &attempts));
    }
    findings.extend(attempts.iter().flat_map(holds::broken_words));
    findings.extend(lost_updates(history));
    findings.extend(failures(history));
    findings.sort_by_key(|finding| finding.at);

    let faults = fault_spans(history);
    let (documented, violations) = findings.into_iter().partition(|finding| {
        let cause = finding.breach.documented_cause();
        faults.iter().any(|span| {
            cause.is_some_and(|cause| span.loss >= cause)
                && span.began <= finding.at
                && finding.since <= span.ended
        })
    });
    Verdict {
        violations,
        documented,
        grants: attempts
            .iter()
            .filter(|attempt| attempt.grant.is_some())
            .count(),
        recoveries,
    }
}

/// Each accepted write adds one to what its holder read, so the values must count up.
fn lost_updates(history: &History) -> Vec<Finding> {
    let mut values = HashMap::new();
    let mut findings = Vec::new();
    for record in &history.records {
        if let Event::Step(
            attempt,
            Step::Wrote {
                name,
                value,
                accepted: true,
            },
        ) = &record.event
        {
            let before = values.insert(name, *value).unwrap_or(0);
            if *value != before + 1 {
                let detail = format!("{attempt} wrote {value} over {before} in {name}");
                findings.push(Finding::new(
                    Breach::LostUpdate,
                    record.at,
                    record.at,
                    detail,
                ));
            }
        }
    }
    findings
}

fn failures(history: &History) -> impl Iterator<Item = Finding> {
    history.records.iter().filter_map(|record| {
        let detail = match &record.event {
            Event::Step(attempt, Step::Failed { reason }) => format!("{attempt}: {reason}"),
            Event::Crashed { worker, status } => format!("worker {worker} ended with {status}"),
            _ => return None,
        };
        Some(Finding::new(Breach::Failure, record.at, record.at, detail))
    })
}

pub(crate) struct FaultSpan {
    pub(crate) fault: Fault,
    loss: Loss,
    pub(crate) began: Moment,
    pub(crate) ended: Moment,
}

pub(crate) fn fault_spans(history: &History) -> Vec<FaultSpan> {
    let mut spans = Vec::<FaultSpan>::new();
    for record in &history.records {
        match record.event {
            Event::Began(fault, loss) => spans.push(FaultSpan {
                fault,
                loss,
                began: record.at,
                ended: history.end(),
            }),
            Event::Ended(fault) => {
                if let Some(span) = spans.iter_mut().rfind(|span| span.fault == fault) {
                    span.ended = record.at;
                }
            }
            _ => {}
        }
    }
    spans
}

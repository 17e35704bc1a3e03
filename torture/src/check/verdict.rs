//! What the checker finds.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use crate::history::{Mode, Moment, Terms};
use crate::{Fault, Loss};

/// How many findings of each kind are kept. The rest are only counted.
const FINDINGS_KEPT: u64 = 5;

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
    pub(super) fn documented_cause(self) -> Option<Loss> {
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
    pub(super) since: Moment,
    pub(crate) at: Moment,
    detail: String,
}

impl Finding {
    pub(super) fn new(breach: Breach, since: Moment, at: Moment, detail: String) -> Self {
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
        write!(f, "{}: {}", self.breach, self.detail)
    }
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Any number of findings, in bounded memory.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// How many there are of each kind.
    pub counts: BTreeMap<Breach, u64>,
    /// The first few of each kind, in order of time.
    pub first: Vec<Finding>,
}

impl Findings {
    /// How many there are.
    pub fn total(&self) -> u64 {
        self.counts.values().sum()
    }

    pub(super) fn add(&mut self, finding: Finding) {
        let count = self.counts.entry(finding.breach).or_default();
        *count += 1;
        if *count <= FINDINGS_KEPT {
            self.first.push(finding);
        }
    }
}

/// What the checker found.
#[derive(Clone, Debug)]
pub struct Verdict {
    /// Broken promises.
    pub violations: Findings,
    /// What the store is documented to do when it loses a write, where a fault that can lose that
    /// write came between the write and the finding.
    pub documented: Findings,
    /// How much happened.
    pub counts: Counts,
    pub(crate) terms: Terms,
    pub(crate) end: Moment,
    pub(crate) faults: Vec<FaultSpan>,
    pub(crate) recoveries: Vec<Recovery>,
    /// For the timeline: when each hot lock was held, by worker and mode.
    pub(crate) holds: BTreeMap<(usize, usize, Mode), Vec<Range<Moment>>>,
}

impl Verdict {
    /// How much of the start of a run the timeline shows.
    pub(crate) const HOLDS_KEPT_FOR: Duration = Duration::from_secs(60);

    pub(super) fn new(terms: Terms) -> Self {
        Self {
            violations: Findings::default(),
            documented: Findings::default(),
            counts: Counts::default(),
            terms,
            end: terms.start,
            faults: Vec::new(),
            recoveries: Vec::new(),
            holds: BTreeMap::new(),
        }
    }

    pub(super) fn add(&mut self, finding: Finding) {
        let cause = finding.breach.documented_cause();
        let explains = |span: &FaultSpan| {
            cause.is_some_and(|cause| span.loss >= cause) && finding.since <= span.ended
        };
        match self.faults.iter().any(explains) {
            true => self.documented.add(finding),
            false => self.violations.add(finding),
        }
    }

    /// Holds that are too close together to tell apart in the picture become one.
    pub(super) fn add_hold(&mut self, row: (usize, usize, Mode), span: Range<Moment>) {
        if span.start < self.terms.start + Self::HOLDS_KEPT_FOR {
            let spans = self.holds.entry(row).or_default();
            match spans.last_mut() {
                Some(last) if span.start < last.end + Duration::from_millis(30) => {
                    last.end = last.end.max(span.end);
                }
                _ => spans.push(span),
            }
        }
    }
}

/// How much happened in a run.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// How many guards were returned.
    pub grants: u64,
    pub(crate) hot_grants: u64,
    pub(crate) given_up: u64,
    pub(crate) reentries: u64,
    pub(crate) evictions: u64,
    pub(crate) lost: u64,
    pub(crate) accepted_writes: u64,
    pub(crate) refused_writes: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct FaultSpan {
    pub(crate) fault: Fault,
    pub(super) loss: Loss,
    pub(crate) began: Moment,
    pub(crate) ended: Moment,
}

/// How one episode went.
#[derive(Clone, Debug, Default)]
pub(crate) struct Recovery {
    pub(crate) server_fault: Option<Fault>,
    /// The longest that any hot lock went without a grant or a renewal.
    pub(crate) stall: Duration,
    /// From the end of the last fault until every hot lock had worked again, for every worker.
    pub(crate) time: Duration,
}

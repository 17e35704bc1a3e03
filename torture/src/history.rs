//! What a run records.
//!
//! Every stamp errs on the side of a shorter hold: a grant is stamped after it has been returned,
//! a release before it starts, and a validity from before it was read. So a pause at any point can
//! hide an overlap, but never make one up.

use std::fmt;
use std::ops::Add;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::{Fault, Loss};

/// Microseconds on the host's monotonic clock, which all its processes share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl Moment {
    pub(crate) const NEVER: Self = Self(u64::MAX);

    pub(crate) fn now() -> Self {
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("there is a monotonic clock");
        Self(0) + now.into()
    }

    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_micros() as u64))
    }
}

/// One call to acquire, and the hold that follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AttemptId {
    /// The worker that made it.
    pub worker: usize,
    /// Unique among that worker's attempts, across its restarts.
    pub number: u64,
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "worker {} (attempt {})", self.worker, self.number)
    }
}

/// A lock's mode. The checker has its own, with its own statement of the rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mode {
    /// Holds alone.
    Exclusive,
    /// Holds with any number of its kind.
    Shared,
    /// Holds with permits of the same number, up to that many.
    Permits(u32),
}

impl Mode {
    pub(crate) fn conflicts_with(self, other: Self) -> bool {
        self == Self::Exclusive || self != other
    }
}

/// A step of an attempt.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Step {
    /// The call begins. The first name is the one that the calling task looks after.
    Asked {
        names: Vec<String>,
        mode: Mode,
        min_hold: Duration,
    },
    /// The store said that the claim waits, and keeps its place until then.
    Placed {
        name: String,
        token: Option<i64>,
        until: Moment,
    },
    /// The client is about to ask the store to remove the claim.
    Leaving { name: String },
    /// The call returned a guard with a token for each name, which says it is valid until then.
    Granted { tokens: Vec<i64>, until: Moment },
    /// The guard now says it is valid until then.
    Extended { until: Moment },
    /// Its owner took the lock again, and got this token.
    Reentered { token: i64 },
    /// The hold is about to be released by force.
    Evicting,
    /// It has been. Renewals sent before now cannot have made it valid past then.
    Evicted { at_most_until: Moment },
    /// The register took or refused a write of this value.
    Wrote {
        name: String,
        value: u64,
        accepted: bool,
    },
    /// The guard says that the lock is lost.
    Lost { reason: String },
    /// The last guard is about to be released or dropped.
    Releasing,
    /// A call that does not wait found the lock taken.
    Busy,
    /// The call timed out, was cancelled, or met an outage.
    GaveUp { reason: String },
    /// A call failed in a way that no fault explains.
    Failed { reason: String },
}

/// Something that happened.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Event {
    /// An attempt moved on.
    Step(AttemptId, Step),
    /// A fault is about to begin, which may make the store lose writes.
    Began(Fault, Loss),
    /// The fault has been undone.
    Ended(Fault),
    /// All faults are over, and every server has rejoined.
    Healed,
    /// A worker exited by itself.
    Crashed { worker: usize, status: String },
}

/// An event, and when it happened.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// When.
    pub at: Moment,
    /// What.
    pub event: Event,
}

/// A whole run.
#[derive(Clone, Debug)]
pub struct History {
    /// What the run was held to.
    pub terms: Terms,
    /// In order of time.
    pub records: Vec<Record>,
}

/// The shape of a run, and its bound on recovery.
#[derive(Clone, Debug, Serialize)]
pub struct Terms {
    /// When the run began.
    pub start: Moment,
    /// How many workers there are.
    pub workers: usize,
    /// The locks that they contend for. Each worker has a task for each.
    pub names: Vec<String>,
    /// How soon after [`Event::Healed`] every lock and every task must be working again.
    pub recovery_limit: Duration,
}

impl History {
    /// The terms, then a record on each line.
    pub fn to_json_lines(&self) -> String {
        json_line(&self.terms) + &self.records.iter().map(json_line).collect::<String>()
    }

    pub(crate) fn end(&self) -> Moment {
        self.records
            .last()
            .map_or(self.terms.start, |record| record.at)
    }
}

pub(crate) fn json_line(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("it is plain data") + "\n"
}

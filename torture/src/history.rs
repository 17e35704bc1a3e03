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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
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

/// A lock's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Name {
    /// One of the few that every worker contends for all the time.
    Hot(usize),
    /// One of many, for which two tasks seldom ask at once.
    Cold(usize),
    /// In a run at full speed, one that every worker contends for at the slow pace.
    Slow(usize),
    /// Asked for only once. It differs only in case from its twin, which has the other flag.
    Unused(AttemptId, bool),
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hot(number) => write!(f, "hot-{number}"),
            Self::Cold(number) => write!(f, "cold-{number}"),
            Self::Slow(number) => write!(f, "slow-{number}"),
            Self::Unused(id, false) => write!(f, "twin-{}-{}", id.worker, id.number),
            Self::Unused(id, true) => write!(f, "Twin-{}-{}", id.worker, id.number),
        }
    }
}

/// Which stores of a move a worker uses. Without a move, the only store is the old one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Uses {
    /// The old one alone.
    #[default]
    Old,
    /// Both at once.
    Both,
    /// The new one alone.
    New,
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
        names: Vec<Name>,
        mode: Mode,
        min_hold: Duration,
    },
    /// The store said that the claim waits, and keeps its place until then.
    Placed {
        name: Name,
        token: Option<i64>,
        until: Moment,
    },
    /// The client is about to ask the store to remove the claim.
    Leaving { name: Name },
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
        name: Name,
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
    /// A worker's process is about to start. Any earlier one has gone.
    Started { worker: usize, uses: Uses },
    /// The marker of the move is in both stores.
    MoveFinished,
    /// A worker has nothing from before now left to report.
    Tick,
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

/// The shape of a run, and its bound on recovery.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// When the run began.
    pub start: Moment,
    /// How many workers there are.
    pub workers: usize,
    /// How many [hot](Name::Hot) locks there are. Each worker has tasks for each.
    pub hot_names: usize,
    /// How soon after [`Event::Healed`] every lock and every task must be working again.
    pub recovery_limit: Duration,
}

pub(crate) fn json_line(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("it is plain data") + "\n"
}

//! The client's arithmetic of time: margins, intervals and back-off.

use std::time::Duration;

use tokio::time::Instant;

/// A request that has gone unanswered this long casts doubt on its connection.
pub(super) const LEAST_PATIENCE: Duration = Duration::from_millis(400);

/// Each try that goes unanswered doubles the time given to the next, up to this.
pub(super) const MOST_PATIENCE: Duration = Duration::from_secs(8);

/// How much of a lease a guard leaves unused, for clocks that run at different rates and for timers
/// that fire late.
pub(super) fn drift_margin(lease: Duration) -> Duration {
    lease / 100 + Duration::from_millis(10)
}

/// How long the first try of a request may take. It leaves a renewal time for a second try.
pub(super) fn patience(lease: Duration) -> Duration {
    (lease / 4).clamp(LEAST_PATIENCE, Duration::from_secs(2))
}

/// Stores count in milliseconds, and must not be asked for less than the guard is promised.
pub(super) fn whole_millis(time: Duration) -> Duration {
    Duration::from_millis(u64::try_from(time.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX))
}

/// Ticks that one client's renewals share, so that those due at about one time travel together.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grid(Instant);

impl Grid {
    pub(super) fn new() -> Self {
        Self(Instant::now())
    }

    /// A third of the way through a validity, or up to an eighth of that earlier.
    pub(super) fn renewal_time(self, sent: Instant, validity: Duration) -> Instant {
        let interval = validity / 3;
        let tick = 1 << (interval.as_nanos() / 8).max(1).ilog2();
        let past_tick = (sent + interval - self.0).as_nanos() % tick;
        sent + interval - Duration::from_nanos_u128(past_tick)
    }
}

/// Pauses that double up to a cap, with jitter so that clients do not move in step.
#[derive(Debug)]
pub(super) struct Backoff {
    next: Duration,
    cap: Duration,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(4);

    pub(super) fn new(lease: Duration) -> Self {
        Self {
            next: Self::FIRST,
            cap: (lease / 10).min(Duration::from_millis(250)),
        }
    }

    pub(super) fn next_pause(&mut self) -> Duration {
        let pause = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.next = (self.next * 2).min(self.cap);
        pause
    }
}

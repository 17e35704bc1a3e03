//! The client's arithmetic of time: margins, intervals and back-off.

use std::time::Duration;

use tokio::time::Instant;

/// The least time that a try is given. One that goes unanswered this long casts doubt on its
/// connection.
pub(super) const MIN_TRY_TIMEOUT: Duration = Duration::from_millis(400);
const MAX_FIRST_TRY_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_TRY_TIMEOUT: Duration = Duration::from_secs(8);

const MIN_PAUSE: Duration = Duration::from_millis(4);
const MAX_PAUSE: Duration = Duration::from_millis(250);

/// How much of a lease a guard leaves unused, for clocks that run at different rates and for timers
/// that fire late.
pub(super) fn drift_margin(lease: Duration) -> Duration {
    lease / 100 + Duration::from_millis(10)
}

/// Stores count in milliseconds, and must not be asked for less than the guard is promised.
pub(super) fn whole_millis(time: Duration) -> Duration {
    Duration::from_millis(u64::try_from(time.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX))
}

/// Between half of `pause` and all of it, so that clients do not move in step.
pub(super) fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Ticks that one client's renewals share, so that those due at about one time travel together.
#[derive(Clone, Copy, Debug)]
pub(super) struct RenewalTicks {
    pub(super) origin: Instant,
}

impl RenewalTicks {
    /// The longest time between the ticks for this validity.
    pub(super) fn max_interval(validity: Duration) -> Duration {
        validity / 24
    }

    /// The last tick in the first third of a validity.
    pub(super) fn renewal_time(self, sent: Instant, validity: Duration) -> Instant {
        // Powers of two, so that a long lease's ticks are among a short one's.
        let interval = 1 << Self::max_interval(validity).as_nanos().max(1).ilog2();
        let latest = sent + validity / 3;
        latest - Duration::from_nanos_u128((latest - self.origin).as_nanos() % interval)
    }
}

/// Counts a request's failed tries, which double its pauses and its timeouts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Backoff {
    pauses: u8,
    timeouts: u8,
}

impl Backoff {
    pub(super) fn has_failed(self) -> bool {
        self.pauses > 0
    }

    /// How long the next try may take. The first leaves a renewal time for a second.
    pub(super) fn try_timeout(self, lease: Duration) -> Duration {
        let first = (lease / 4).clamp(MIN_TRY_TIMEOUT, MAX_FIRST_TRY_TIMEOUT);
        doubled(first, self.timeouts).min(MAX_TRY_TIMEOUT)
    }

    pub(super) fn note_timeout(&mut self) {
        self.timeouts = self.timeouts.saturating_add(1);
    }

    pub(super) fn next_pause(&mut self, lease: Duration) -> Duration {
        let pause = doubled(MIN_PAUSE, self.pauses);
        self.pauses = self.pauses.saturating_add(1);
        pause.min(lease / 10).min(MAX_PAUSE)
    }
}

fn doubled(time: Duration, times: u8) -> Duration {
    time.saturating_mul(2u32.saturating_pow(times.into()))
}

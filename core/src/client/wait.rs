//! How long a caller waits for a busy lock, and for a store that does not answer.

use std::time::Duration;

use tokio::time::Instant;

use crate::backend::Claim;

/// The time that a request gets even when the wait is about to end, so that a healthy store is not
/// called unavailable.
pub(super) const LAST_REQUEST: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wait {
    No,
    Until(Instant),
    Unbounded,
}

impl Wait {
    pub(super) fn starting_now(limit: Option<Duration>) -> Self {
        let now = Instant::now();
        match limit {
            Some(Duration::ZERO) => Self::No,
            limit => (limit.and_then(|limit| now.checked_add(limit)))
                .map_or(Self::Unbounded, Self::Until),
        }
    }

    /// When to give up on a store that has left requests unanswered since `outage_began`.
    pub(super) fn give_up_at(self, outage_began: Instant, timeout: Duration) -> Instant {
        let now = Instant::now();
        match self {
            Self::No => now + timeout,
            Self::Until(deadline) => deadline.max(now + LAST_REQUEST),
            // By then the claim has lost its place, and the caller should hear of the outage.
            Self::Unbounded => outage_began + Claim::MAX_WAITING_LEASE.max(timeout),
        }
    }

    pub(super) fn is_over(self) -> bool {
        match self {
            Self::No => true,
            Self::Until(deadline) => Instant::now() >= deadline,
            Self::Unbounded => false,
        }
    }

    /// `time`, or the end of the wait if that comes first.
    pub(super) fn cap(self, time: Instant) -> Instant {
        match self {
            Self::Until(deadline) => time.min(deadline),
            Self::No | Self::Unbounded => time,
        }
    }
}

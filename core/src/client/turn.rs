//! Asks for one claim and waits for its turn.

use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::channel::Answer;
use super::engine::Engine;
use super::pace::Backoff;
use super::stake::Stake;
use crate::backend::{Acquired, Claim, Grant, Wake};
use crate::{Error, Result, Token};

/// The time that a request gets even when the wait is about to end, so that a healthy store is not
/// called unavailable.
pub(super) const LAST_REQUEST: Duration = Duration::from_secs(1);

/// How long a caller waits for a busy lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wait {
    No,
    Until(Instant),
    Unbounded,
}

impl Wait {
    pub(super) fn starting_now(limit: Option<Duration>) -> Self {
        match limit {
            Some(Duration::ZERO) => Self::No,
            limit => limit
                .and_then(|limit| Instant::now().checked_add(limit))
                .map_or(Self::Unbounded, Self::Until),
        }
    }

    /// How long to keep trying a store that does not answer.
    pub(super) fn outage_ends(self, timeout: Duration) -> Instant {
        let now = Instant::now();
        match self {
            Self::No => now + timeout,
            Self::Until(deadline) => deadline.max(now + LAST_REQUEST),
            // By then the claim has lost its place, and the caller should hear of the outage.
            Self::Unbounded => now + Claim::MAX_WAITING_LEASE.max(timeout),
        }
    }

    fn is_over(self) -> bool {
        match self {
            Self::No => true,
            Self::Until(deadline) => Instant::now() >= deadline,
            Self::Unbounded => false,
        }
    }

    fn cap(self, time: Instant) -> Instant {
        if let Self::Until(deadline) = self {
            time.min(deadline)
        } else {
            time
        }
    }
}

pub(super) enum Turn {
    Holding(Token),
    /// The wait ended with the claim in the queue.
    StillQueued,
    /// The wait ended with the claim not in the store.
    Refused,
}

/// `fixed` says whether a fixed lease starts at this grant.
pub(super) async fn take(engine: &Engine, stake: &Stake, wait: Wait, fixed: bool) -> Result<Turn> {
    let claim = &stake.claim;
    // Other claims need more time than they had in the queue, and ask for it.
    let queue_lease_will_do =
        !fixed && claim.min_hold().is_zero() && claim.lease() == claim.waiting_lease();
    let mut backoff = Backoff::new(claim.lease());
    let mut wake: Option<BoxFuture<'static, Wake>>;
    let mut _last_wake = None;
    loop {
        let Answer { value, sent, .. } = ask(engine, stake, wait).await?;
        let place = match value {
            Acquired::Granted(grant) if stake.accept(grant, sent, fixed)? => {
                return Ok(Turn::Holding(grant.token));
            }
            Acquired::Granted(_) if wait.is_over() => {
                return Err(Error::unavailable(
                    "the grant arrived after its lease had run out",
                ));
            }
            Acquired::Busy if wait.is_over() => return Ok(Turn::Refused),
            Acquired::Granted(_) | Acquired::Busy => {
                sleep_until(wait.cap(Instant::now() + backoff.next_pause())).await;
                continue;
            }
            Acquired::Queued(place) => place,
        };
        wake = place.wake;
        let validity = place.validity.min(claim.waiting_lease());
        let poll_in = wake.is_none().then(|| backoff.next_pause());
        let pause = place
            .recheck_in
            .into_iter()
            .chain(poll_in)
            .fold(validity, Duration::min);
        let ask_again = wait.cap(
            engine
                .grid
                .renewal_time(sent, validity)
                .min(Instant::now() + pause),
        );
        let woken = async {
            match &mut wake {
                Some(wake) => wake.await,
                None => std::future::pending().await,
            }
        };
        // An announcement with another token is for a place that this claim has since lost.
        if timeout_at(ask_again, woken).await == Ok(Wake::Granted(place.token))
            && queue_lease_will_do
            && sent.elapsed() < validity / 2
            && stake.accept(Grant::new(place.token, validity), sent, fixed)?
        {
            return Ok(Turn::Holding(place.token));
        }
        if wait.is_over() {
            return Ok(Turn::StillQueued);
        }
        _last_wake = wake;
    }
}

async fn ask(engine: &Engine, stake: &Stake, wait: Wait) -> Result<Answer<Acquired>> {
    let channel = &engine.foreground;
    let send = || async {
        stake.note_acquire_sent()?;
        let acquired = channel.store.acquire(&stake.claim).await?;
        stake.note_acquire_answered();
        Ok(acquired)
    };
    channel
        .ask(
            stake.claim.waiting_lease(),
            wait.outage_ends(engine.timeout),
            send,
        )
        .await
}

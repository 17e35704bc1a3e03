//! Records when claims join and leave the queue, which the client does not show.
//!
//! Without this, fairness could be judged only by guessing how long a request takes to arrive.

use distlock::backend::{Acquired, Claim, Release, Released, Wrapper, async_trait};
use distlock::{DistLock, Result};

use super::journal::{flush, record};
use crate::history::{AttemptId, Moment, Name, Step};

/// Passes every call on unchanged.
pub(super) struct Witness;

/// The label by which an attempt's claims are known.
pub(super) fn label(attempt: AttemptId) -> String {
    format!("{}/{}", attempt.worker, attempt.number)
}

fn note(claim: &Claim, step: impl FnOnce(Name) -> Step) -> Option<()> {
    let (worker, number) = claim.label().split_once('/')?;
    let (worker, number) = (worker.parse().ok()?, number.parse().ok()?);
    let name = match claim.name().split_once('-')? {
        ("hot", number) => Name::Hot(number.parse().ok()?),
        ("cold", number) => Name::Cold(number.parse().ok()?),
        ("slow", number) => Name::Slow(number.parse().ok()?),
        _ => return None,
    };
    record(AttemptId { worker, number }, step(name));
    Some(())
}

#[async_trait]
impl Wrapper for Witness {
    async fn acquire(&self, inner: &dyn DistLock, claim: &Claim) -> Result<Acquired> {
        let start = Moment::now();
        let answer = inner.acquire(claim).await?;
        let (token, validity) = match &answer {
            Acquired::Queued(place) => (Some(place.token.get()), place.validity),
            // A fair store owes this claim a place, so it is judged as if it had one.
            Acquired::Busy if claim.queues() && inner.limits().fair => {
                (None, claim.waiting_lease())
            }
            _ => return Ok(answer),
        };
        // Less the margin for the drift of the store's clock, as the client counts it.
        let until = start + validity.min(claim.waiting_lease()).mul_f64(0.99);
        note(claim, |name| Step::Placed { name, token, until });
        Ok(answer)
    }

    async fn release(&self, inner: &dyn DistLock, release: &Release) -> Result<Released> {
        note(&release.claim, |name| Step::Leaving { name });
        // Releases that begin together share one write.
        tokio::task::yield_now().await;
        flush();
        inner.release(release).await
    }
}

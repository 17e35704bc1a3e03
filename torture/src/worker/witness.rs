//! Records when claims join and leave the queue, which the client does not show.
//!
//! Without this, fairness could be judged only by guessing how long a request takes to arrive.

use std::sync::Arc;

use distlock::backend::{Acquired, Claim, Release, Released, Renewal, Renewed, async_trait};
use distlock::{DistLock, Limits, LockStatus, Name, Result};
use tokio::runtime::Handle;

use super::record;
use crate::history::{AttemptId, Moment, Step};

/// Passes every call on unchanged.
pub(super) struct Witness(pub(super) Arc<dyn DistLock>);

/// The label by which an attempt's claims are known.
pub(super) fn label(attempt: AttemptId) -> String {
    format!("{}/{}", attempt.worker, attempt.number)
}

fn note(claim: &Claim, step: Step) {
    let attempt = claim.label().split_once('/').and_then(|(worker, number)| {
        let (worker, number) = (worker.parse().ok()?, number.parse().ok()?);
        Some(AttemptId { worker, number })
    });
    if let Some(attempt) = attempt {
        record(attempt, step);
    }
}

#[async_trait]
impl DistLock for Witness {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let start = Moment::now();
        let answer = self.0.acquire(claim).await?;
        let (token, validity) = match &answer {
            Acquired::Queued(place) => (Some(place.token.get()), place.validity),
            // A fair store owes this claim a place, so it is judged as if it had one.
            Acquired::Busy if claim.queues() && self.limits().fair => (None, claim.waiting_lease()),
            _ => return Ok(answer),
        };
        // Less the margin for the drift of the store's clock, as the client counts it.
        let until = start + validity.min(claim.waiting_lease()).mul_f64(0.99);
        note(
            claim,
            Step::Placed {
                name: claim.name().to_string(),
                token,
                until,
            },
        );
        Ok(answer)
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        self.0.renew(renewal).await
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        note(
            &release.claim,
            Step::Leaving {
                name: release.claim.name().to_string(),
            },
        );
        self.0.release(release).await
    }

    fn limits(&self) -> Limits {
        self.0.limits()
    }

    fn token_base(&self) -> i64 {
        self.0.token_base()
    }

    fn for_watchdog(&self, runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        Some(Arc::new(Self(self.0.for_watchdog(runtime)?)))
    }

    async fn ping(&self, name: &Name) -> Result<()> {
        self.0.ping(name).await
    }

    fn reconnect(&self) {
        self.0.reconnect();
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        self.0.inspect(name).await
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        self.0.evict(name, claim_id).await
    }
}

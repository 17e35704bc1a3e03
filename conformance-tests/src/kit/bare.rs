//! The trait itself, with no client to hide what the store does.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use distlock_core::backend::{Acquired, Claim, Grant, Place, Release, Released, Renewal, Renewed};
use distlock_core::{DistLock, Mode, Name, Token};
use tokio::time::{Instant, sleep};

use super::{LONG, by, within};
use crate::Context;

pub(crate) struct Bare(Arc<dyn DistLock>);

impl Context {
    pub(crate) async fn bare(&self) -> Result<Bare> {
        Ok(Bare(self.store().await?))
    }
}

impl Bare {
    /// An exclusive claim that queues.
    pub(crate) fn claim(name: &str, lease: Duration) -> Result<Claim> {
        Self::claim_in(Mode::Exclusive, name, lease)
    }

    pub(crate) fn claim_in(mode: Mode, name: &str, lease: Duration) -> Result<Claim> {
        Ok(Claim::new(
            Name::new(name)?,
            mode,
            lease,
            "conformance".into(),
        ))
    }

    pub(crate) fn store(&self) -> &dyn DistLock {
        &*self.0
    }

    pub(crate) async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        Ok(within(LONG, "an answer to acquire", self.0.acquire(claim)).await??)
    }

    pub(crate) async fn granted(&self, claim: &Claim) -> Result<Grant> {
        match self.acquire(claim).await? {
            Acquired::Granted(grant) => Ok(grant),
            other => bail!("a claim that should hold got {other:?}"),
        }
    }

    pub(crate) async fn queued(&self, claim: &Claim) -> Result<Place> {
        match self.acquire(claim).await? {
            Acquired::Queued(place) => Ok(place),
            other => bail!("a claim that should be queued got {other:?}"),
        }
    }

    /// A new claim on this name must be turned away.
    pub(crate) async fn busy(&self, name: &str) -> Result<()> {
        let answer = self
            .acquire(&Self::claim(name, LONG)?.with_queueing(false))
            .await?;
        ensure!(
            matches!(answer, Acquired::Busy),
            "a claim that should be busy got {answer:?}"
        );
        Ok(())
    }

    /// Asks again and again for a claim that must come to hold in time.
    pub(crate) async fn granted_by(&self, deadline: Instant, claim: &Claim) -> Result<Grant> {
        let poll = async {
            loop {
                if let Acquired::Granted(grant) = self.acquire(claim).await? {
                    return Ok(grant);
                }
                sleep(Duration::from_millis(100)).await;
            }
        };
        by(deadline, "the lock to come free", poll).await?
    }

    pub(crate) async fn renew(
        &self,
        claim: &Claim,
        token: Token,
        hold_count: u32,
    ) -> Result<Renewed> {
        let renewal = Renewal::new(claim.clone(), token, hold_count);
        Ok(within(LONG, "an answer to renew", self.0.renew(&renewal)).await??)
    }

    pub(crate) async fn renewed(&self, claim: &Claim, token: Token) -> Result<Duration> {
        match self.renew(claim, token, 1).await? {
            Renewed::ValidFor(validity) => Ok(validity),
            _ => bail!("a claim that should hold is gone"),
        }
    }

    pub(crate) async fn not_renewed(&self, claim: &Claim, token: Token) -> Result<()> {
        let answer = self.renew(claim, token, 1).await?;
        ensure!(
            answer == Renewed::Gone,
            "a claim that should be gone was renewed"
        );
        Ok(())
    }

    pub(crate) async fn release(&self, claim: &Claim, keep_for: Duration) -> Result<Released> {
        let release = Release::new(claim.clone(), keep_for);
        Ok(within(LONG, "an answer to release", self.0.release(&release)).await??)
    }

    pub(crate) async fn released(&self, claim: &Claim) -> Result<()> {
        let answer = self.release(claim, Duration::ZERO).await?;
        ensure!(
            answer == Released::Removed,
            "a live claim was gone at its release"
        );
        Ok(())
    }

    pub(crate) async fn not_released(&self, claim: &Claim) -> Result<()> {
        let answer = self.release(claim, Duration::ZERO).await?;
        ensure!(
            answer == Released::Gone,
            "the release of a dead claim removed something"
        );
        Ok(())
    }
}

//! One count on a claim, which is given back whatever happens to its holder.

use std::sync::Arc;
use std::time::Duration;

use super::engine::Engine;
use super::stake::{Ending, Stake};
use crate::Result;
use crate::backend::Claim;

/// Exists from before the first request is sent, so dropping it also cleans up a cancelled acquire.
pub(super) struct Share {
    engine: Arc<Engine>,
    pub(super) stake: Arc<Stake>,
    duty: Duty,
}

/// What dropping the share still has to do.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Duty {
    Leave,
    RecordCount,
    RemoveClaim,
    Nothing,
}

impl Share {
    pub(super) fn of_new_claim(engine: &Arc<Engine>, claim: Claim) -> Result<Self> {
        let stake = Arc::new(Stake::new(claim, engine.grid));
        engine.ledger.add(&stake)?;
        Ok(Self {
            engine: engine.clone(),
            stake,
            duty: Duty::Leave,
        })
    }

    /// `None` if the claim's last guard has already left.
    pub(super) fn of_held_claim(engine: &Arc<Engine>, stake: Arc<Stake>) -> Result<Option<Self>> {
        Ok(stake.enter()?.then(|| Self {
            engine: engine.clone(),
            stake,
            duty: Duty::Leave,
        }))
    }

    /// Fails if the claim was lost before.
    fn leave(&mut self) -> Result<()> {
        let (hold_count, held) = self.stake.leave();
        self.duty = if hold_count == 0 {
            Duty::RemoveClaim
        } else {
            Duty::RecordCount
        };
        held
    }

    /// Whatever this fails to do, or is cancelled in, is finished in the background.
    pub(super) async fn release(mut self, within: Duration) -> Result<()> {
        self.leave()?;
        let (engine, stake) = (&self.engine, &self.stake);
        if self.duty == Duty::RecordCount {
            let recorded = engine.renew(&engine.foreground, stake, within).await;
            // The owner's other guards may all have been released in the meantime.
            return if stake.was_released() {
                Ok(())
            } else {
                recorded
            };
        }
        // A shutdown releases every claim too, and may get there first.
        let removed =
            engine.release(&engine.foreground, stake, within).await? || engine.ledger.is_closed();
        let outcome = if removed {
            Ok(())
        } else {
            Err(Ending::Gone.error(&stake.claim))
        };
        self.forget();
        outcome
    }

    /// For a claim that the store has said it does not have.
    pub(super) fn forget(mut self) {
        if !self.stake.may_leave_ghost() {
            self.engine.ledger.remove(&self.stake);
            self.duty = Duty::Nothing;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.duty == Duty::Leave {
            _ = self.leave();
        }
        match self.duty {
            Duty::RecordCount => self.engine.ledger.schedule(&self.stake),
            Duty::RemoveClaim => {
                self.engine.release_in_background(&self.stake);
                self.engine.releases.wait_at_thread_exit();
            }
            Duty::Leave | Duty::Nothing => {}
        }
    }
}

//! What all the handles of one client share, and how it renews and releases a claim.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::channel::Channel;
use super::ledger::Ledger;
use super::pace::Grid;
use super::releases::Releases;
use super::stake::{Ending, Stake};
use super::telemetry;
use crate::backend::{Released, Renewed};
use crate::{Limits, Result};

/// An acquire that was never answered can arrive after its own release, and leave a ghost claim.
/// So the release is repeated after these pauses. An exiting process waits for the first.
const ECHOES: [Duration; 4] = [
    Duration::from_millis(50),
    Duration::from_millis(200),
    Duration::from_millis(500),
    Duration::from_secs(2),
];

pub(super) struct Engine {
    /// For calls that the user awaits.
    pub(super) foreground: Channel,
    /// For calls on the watchdog's runtime.
    pub(super) background: Channel,
    pub(super) watchdog: Handle,
    pub(super) ledger: Ledger,
    pub(super) releases: Arc<Releases>,
    pub(super) grid: Grid,
    pub(super) limits: Limits,
    pub(super) token_base: i64,
    pub(super) timeout: Duration,
    pub(super) label: Arc<str>,
}

/// Held by everything that can hold or take a lock. The watchdog stops when the last has gone.
pub(super) struct Session(pub(super) Arc<Engine>);

impl Drop for Session {
    fn drop(&mut self) {
        self.0.ledger.close();
    }
}

impl Engine {
    pub(super) async fn renew(
        &self,
        channel: &Channel,
        stake: &Stake,
        within: Duration,
    ) -> Result<()> {
        let send = || async {
            let renewal = stake.renewal()?;
            Ok((channel.store.renew(&renewal).await?, renewal))
        };
        let asking = channel.ask(stake.claim.waiting_lease(), Instant::now() + within, send);
        let answer = tokio::select! {
            biased;
            lost = stake.ended() => Err(lost),
            answer = asking.instrument(telemetry::renew_span(&stake.claim)) => answer,
        };
        let outcome = answer.and_then(|answer| match answer.value {
            (Renewed::ValidFor(validity), renewal) => {
                telemetry::renewed();
                stake.note_renewed(&renewal, answer.sent, validity)
            }
            (Renewed::Gone, _) => {
                stake.end(Ending::Gone);
                stake.valid_for().map(drop)
            }
        });
        self.ledger.schedule(stake);
        outcome.map_err(|error| error.about(stake.claim.name()))
    }

    /// False if the claim had gone before this call could have removed it.
    pub(super) async fn release(
        &self,
        channel: &Channel,
        stake: &Stake,
        within: Duration,
    ) -> Result<bool> {
        let send = || async { channel.store.release(&stake.release()).await };
        let asking = channel.ask(stake.claim.waiting_lease(), Instant::now() + within, send);
        match asking
            .instrument(telemetry::release_span(&stake.claim))
            .await
        {
            Ok(answer) => Ok(answer.value == Released::Removed || answer.resent),
            Err(error) => Err(error.about(stake.claim.name())),
        }
    }

    /// Never blocks, and works outside any runtime.
    pub(super) fn release_in_background(self: &Arc<Self>, stake: &Arc<Stake>) {
        // Counted first, so that a shutdown finds the claim in one place or the other.
        let mut pending = self.releases.begin();
        if !self.ledger.remove(stake) {
            return;
        }
        let echoes = if stake.may_leave_ghost() {
            &ECHOES[..]
        } else {
            &[]
        };
        let (engine, stake) = (self.clone(), stake.clone());
        self.watchdog.spawn(async move {
            let until_expired = stake.claim.granted_lease() + engine.limits.slack;
            let release = || engine.release(&engine.background, &stake, until_expired);
            if let Err(error) = release().await {
                tracing::warn!(%error, "cannot release; the claim is left to expire");
                return pending.fail(error);
            }
            for &pause in echoes {
                sleep(pause).await;
                if release().await.is_err() {
                    break;
                }
                pending.finish();
            }
        });
    }
}

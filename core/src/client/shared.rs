//! What all the handles of one client share, and the renewals and releases that callers await.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::Instrument;

use super::admission::Class;
use super::claim_state::{ClaimState, Ending, Event, Phase};
use super::claims::{Claims, Entry};
use super::local_queue::LocalQueues;
use super::metrics::Group;
use super::requests::Requests;
use super::telemetry;
use super::watchdog_store::WatchdogConnector;
use crate::backend::{Claim, Released};
use crate::{ErrorKind, Result};

/// Held by everything that can hold or take a lock. The watchdog stops when the last has gone.
pub(super) struct Shared {
    pub(super) claims: Arc<Claims>,
    pub(super) requests: Requests,
    pub(super) local_queues: LocalQueues,
    /// `None` if the watchdog uses the callers' connections.
    pub(super) watchdog: Option<WatchdogConnector>,
    pub(super) token_base: i64,
    pub(super) timeout: Duration,
    pub(super) label: Arc<str>,
}

impl Shared {
    /// Renews a claim now, for its lease or for `at_least`, whichever is longer.
    pub(super) async fn renew(
        &self,
        entry: &Arc<Entry>,
        at_least: Duration,
        until: Instant,
    ) -> Result<()> {
        let (claims, claim) = (&self.claims, &entry.claim);
        let request = |sent| async move {
            let mut renewal = claims.renewal_request(entry, sent)?;
            let lease = renewal.claim.lease().max(at_least);
            renewal.claim = renewal.claim.with_lease(lease);
            Ok((self.requests.store.renew(&renewal).await?, renewal))
        };
        let sending = self
            .requests
            .send(Class::Renewal, claim.waiting_lease(), until, request);
        let answer = tokio::select! {
            biased;
            lost = claims.ended(entry) => Err(lost),
            answer = sending.instrument(telemetry::renew_span(claim)) => answer,
        };
        let answer = answer.map_err(|error| error.about(claim.name()))?;
        let (renewed, renewal) = answer.value;
        claims.apply_renewed(entry, &renewal, answer.sent, renewed)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.claims.close();
    }
}

/// Of several names, the loss of one matters more than a failure to release another.
pub(super) fn worst_of(releases: Vec<Result<()>>) -> Result<()> {
    let errors = releases.into_iter().filter_map(Result::err);
    errors
        .min_by_key(|error| error.kind() != ErrorKind::Lost)
        .map_or(Ok(()), Err)
}

/// Counts as one holder of a claim, until it is released or dropped.
///
/// It exists from before the first request is sent, so dropping it also cleans up a cancelled acquire.
pub(super) struct ClaimRef {
    shared: Arc<Shared>,
    pub(super) entry: Arc<Entry>,
    /// A reference, because an event is larger than all the rest.
    on_drop: Option<&'static Event>,
}

impl ClaimRef {
    pub(super) fn new(shared: &Arc<Shared>, claim: Claim, group: Group) -> Result<Self> {
        Ok(Self::counted(shared, shared.claims.add(claim, group)?))
    }

    /// Raises the hold count. `None` if the claim's last guard has already left.
    pub(super) fn reenter(shared: &Arc<Shared>, entry: Arc<Entry>) -> Result<Option<Self>> {
        let (before, _) = shared.claims.apply(&entry, Event::Reentered);
        match before.ending() {
            None => Ok(Some(Self::counted(shared, entry))),
            Some(_) if before.hold_count == 0 => Ok(None),
            Some(ending) => Err(entry.lost(ending)),
        }
    }

    fn counted(shared: &Arc<Shared>, entry: Arc<Entry>) -> Self {
        Self {
            shared: shared.clone(),
            entry,
            on_drop: Some(&Event::Dropped),
        }
    }

    pub(super) fn waive_min_hold(&self) {
        self.shared.claims.apply(&self.entry, Event::MinHoldWaived);
    }

    /// Leaves the claim in the store for good, unless it has ended or has another guard.
    pub(super) fn detach(&mut self) -> bool {
        let (before, _) = self.shared.claims.apply(&self.entry, Event::Detached);
        if before.can_detach() {
            self.on_drop = None;
        }
        before.can_detach()
    }

    /// Whatever this fails to do, or is cancelled in, is left to the watchdog.
    pub(super) async fn release(mut self, within: Duration) -> Result<()> {
        let until = Instant::now() + within;
        let (before, after) = self.shared.claims.apply(&self.entry, Event::ReleaseCalled);
        self.on_drop = Some(match after.hold_count {
            0 => &Event::ReleaseAbandoned,
            _ => &Event::CountAbandoned,
        });
        if let Some(ending) = before.ending() {
            return Err(self.entry.lost(ending));
        }
        match after.phase {
            Phase::Holding(_) => self.record_hold_count(until).await?,
            Phase::Releasing(_) => self.remove_from_store(&before, until).await?,
            Phase::Waiting { .. } | Phase::Ended(_) => {}
        }
        if !self.entry.state().is_pending_release() {
            self.on_drop = None;
        }
        Ok(())
    }

    async fn record_hold_count(&self, until: Instant) -> Result<()> {
        let recorded = self.shared.renew(&self.entry, Duration::ZERO, until).await;
        match self.entry.state().ending() {
            // The owner's other guards have all been released in the meantime.
            Some(Ending::Released) => Ok(()),
            _ => recorded,
        }
    }

    async fn remove_from_store(&self, before: &ClaimState, until: Instant) -> Result<()> {
        let Shared {
            claims, requests, ..
        } = &*self.shared;
        let claim = &self.entry.claim;
        let request = |_| async {
            requests
                .store
                .release(&claims.release_request(&self.entry))
                .await
        };
        let sending = requests.send(Class::Release, claim.waiting_lease(), until, request);
        let answer = sending.instrument(telemetry::release_span(claim)).await;
        let answer = answer.map_err(|error| error.about(claim.name()))?;

        // A first try would have left a minimum hold in the store.
        let first_try_may_have_removed_it =
            answer.resent && claims.release_request(&self.entry).keep_for.is_zero();
        let may_have_expired =
            !matches!(before.phase, Phase::Holding(holding) if answer.sent < holding.valid_until);
        let was_lost = answer.value == Released::Gone
            && !(first_try_may_have_removed_it || may_have_expired || claims.is_closed());
        claims.apply(&self.entry, Event::ReleaseAnswered);
        match was_lost {
            true => Err(self.entry.lost(Ending::Gone)),
            false => Ok(()),
        }
    }
}

impl Drop for ClaimRef {
    fn drop(&mut self) {
        let claims = &self.shared.claims;
        if let Some(&event) = self.on_drop
            && claims.apply(&self.entry, event).1.is_pending_release()
        {
            claims.pending_releases.wait_at_thread_exit();
        }
    }
}

//! Issues, renews and releases tickets.
//!
//! Their claims are in no client's table. Each call first reads them from the store, by id and
//! token, and takes all else that it needs from that answer and the ticket.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::time::Instant;
use tracing::Instrument;

use super::admission::Class;
use super::claim_state::Ending;
use super::claims::Entry;
use super::requests::Answer;
use super::shared::{Shared, worst_of};
use super::telemetry;
use super::ticket::{Issuer, Ticket, TicketClaim, for_another_store};
use super::timing::{drift_margin, whole_millis};
use crate::backend::{Claim, Release, Released, Renewal, Renewed};
use crate::{ClaimStatus, Error, ErrorKind, Limits, Name, Result, Token};

/// The requests of one call, which share its deadline.
pub(super) struct TicketRequests<'a> {
    shared: &'a Shared,
    until: Instant,
}

/// A claim as the store showed it, at some time between `asked` and `answered`.
struct Stored {
    claim: Claim,
    token: Token,
    is_released: bool,
    age: Option<Duration>,
    asked: Instant,
    answered: Instant,
}

impl<'a> TicketRequests<'a> {
    pub(super) fn new(shared: &'a Shared) -> Self {
        let until = Instant::now() + shared.timeout;
        Self { shared, until }
    }

    /// The ticket for these held claims. Renewing them shows that the store gives a whole lease.
    pub(super) async fn issue(&self, entries: &[Arc<Entry>]) -> Result<Ticket> {
        let issued = try_join_all(entries.iter().map(|entry| self.issue_one(entry))).await?;
        Ok(Ticket {
            issuer: self.issuer(),
            lease: entries[0].claim.lease(),
            token_base: self.shared.token_base,
            claims: issued,
        })
    }

    async fn issue_one(&self, entry: &Arc<Entry>) -> Result<TicketClaim> {
        let renewal = self.shared.claims.renewal_request(entry, Instant::now())?;
        let mut own = TicketClaim {
            name: entry.claim.name().clone(),
            id: entry.claim.id(),
            token: renewal.token,
            min_hold_ends: None,
            max_hold_ends: None,
        };
        let stored = self.find(&own, entry.claim.lease()).await?;
        let stored = stored.ok_or_else(|| entry.lost(Ending::Gone))?;
        // The age was read at some time in between, so round the minimum up and the maximum down.
        let (min, max) = entry.state().hold_bounds();
        if let Some(end) = min.filter(|&end| end > stored.answered) {
            own.min_hold_ends = Some(whole_millis(stored.age()? + (end - stored.asked)));
        }
        if let Some(end) = max {
            own.max_hold_ends = Some(whole_millis(stored.age()? + (end - stored.answered)));
        }
        self.renew_one(&own, &stored).await?;
        Ok(own)
    }

    /// Renews all the claims, or none if one is known to be lost. Says how long they are sure to last.
    pub(super) async fn renew(&self, ticket: &Ticket) -> Result<Duration> {
        let found = self.find_all(ticket).await?;
        let held = (ticket.claims.iter().zip(&found))
            .map(|(own, stored)| Ok((own, in_use(own, stored)?)))
            .collect::<Result<Vec<_>>>()?;
        let renewals = held.iter().map(|(own, stored)| self.renew_one(own, stored));
        let first_end = try_join_all(renewals).await?.into_iter().min();
        Ok(first_end.map_or(Duration::ZERO, |end| end - Instant::now()))
    }

    /// Says until when the claim is sure to hold.
    async fn renew_one(&self, own: &TicketClaim, stored: &Stored) -> Result<Instant> {
        let (requests, full) = (&self.shared.requests, stored.claim.lease());
        let request = |sent| async move {
            let left = stored.max_hold_left(own, sent)?;
            // The store must free the lock soon after the maximum hold, with no further request.
            let needed = whole_millis(left.saturating_add(drift_margin(full)));
            let lease = needed.max(self.limits().least_lease).min(full);
            let renewal = Renewal::new(stored.claim.clone().with_lease(lease), stored.token, 1);
            Ok((requests.store.renew(&renewal).await?, lease, left))
        };
        let Answer { value, sent, .. } = self
            .send(Class::Renewal, &own.name, request)
            .instrument(telemetry::renew_span(&stored.claim))
            .await?;
        match value {
            (Renewed::ValidFor(validity), lease, left) if validity >= lease => {
                telemetry::renewed(None);
                Ok(sent + left.min(lease - drift_margin(lease)))
            }
            (Renewed::ValidFor(validity), ..) => Err(Error::invalid(format!(
                "nothing renews a ticket in the background, and this store vouches for only \
                 {validity:?} of its lease of {full:?}; shorten the lease, or raise the store's \
                 limit, which on Redis is restart_grace"
            ))
            .about(&own.name)),
            (Renewed::Gone, ..) => Err(stale(own)),
        }
    }

    /// Releases the claims that are still there, even if another is lost.
    pub(super) async fn release(&self, ticket: &Ticket) -> Result<()> {
        let found = self.find_all(ticket).await?;
        let releases = (ticket.claims.iter().zip(&found)).map(|(own, stored)| async move {
            let stored = in_use(own, stored)?;
            let within_max_hold = stored.max_hold_left(own, stored.answered);
            let keep_for = |sent| stored.min_hold_left(own, sent);
            match self.release_one(&stored.claim, keep_for).await? {
                Released::Removed => within_max_hold.map(drop),
                Released::Gone => Err(stale(own)),
            }
        });
        worst_of(join_all(releases).await)
    }

    /// Removes a claim that was detached for a ticket which could not be completed.
    pub(super) async fn withdraw(&self, claim: &Claim) {
        let claim = claim.clone().for_ticket(claim.id());
        if let Err(error) = self.release_one(&claim, |_| Ok(Duration::ZERO)).await {
            telemetry::release_abandoned(&claim, &error);
        }
    }

    async fn release_one(
        &self,
        claim: &Claim,
        keep_for: impl Fn(Instant) -> Result<Duration> + Copy,
    ) -> Result<Released> {
        let request = |sent| async move {
            let release = Release::new(claim.clone(), keep_for(sent)?);
            let released = self.shared.requests.store.release(&release).await?;
            Ok((released, release.keep_for))
        };
        let Answer { value, resent, .. } = self
            .send(Class::Release, claim.name(), request)
            .instrument(telemetry::release_span(claim))
            .await?;
        Ok(match value {
            // An earlier try may have removed it, unless a minimum hold should have kept it.
            (_, Duration::ZERO) if resent => Released::Removed,
            (released, _) => released,
        })
    }

    /// Another identity is an error only if no claim is found, since one store can have many URLs.
    async fn find_all(&self, ticket: &Ticket) -> Result<Vec<Option<Stored>>> {
        if !self.limits().tickets {
            let cause = "the ticket is for another store, since this one has no tickets";
            return Err(for_another_store(cause));
        }
        let finding = ticket.claims.iter().map(|own| self.find(own, ticket.lease));
        let found = try_join_all(finding).await?;
        // A store that is opened on first use has no identity before that.
        match ticket.issuer.mismatch(&self.issuer()) {
            Some(error) if found.iter().all(Option::is_none) => Err(error),
            _ => Ok(found),
        }
    }

    async fn find(&self, own: &TicketClaim, lease: Duration) -> Result<Option<Stored>> {
        let request = |_| self.shared.requests.store.inspect(&own.name);
        let Answer { value, sent, .. } = self.send(Class::Renewal, &own.name, request).await?;
        let id = own.id.to_string();
        let is_ours = |holder: &ClaimStatus| holder.id == id && holder.token == Some(own.token);
        Ok(value.holders.into_iter().find(is_ours).map(|holder| {
            let label = holder.label.unwrap_or_default().into();
            Stored {
                claim: Claim::new(own.name.clone(), holder.mode, lease, label).for_ticket(own.id),
                token: own.token,
                is_released: holder.hold_count == 0,
                age: holder.age,
                asked: sent,
                answered: Instant::now(),
            }
        }))
    }

    async fn send<T, F: Future<Output = Result<T>>>(
        &self,
        class: Class,
        name: &Name,
        request: impl FnMut(Instant) -> F,
    ) -> Result<Answer<T>> {
        let requests = &self.shared.requests;
        let sending = requests.send(class, Claim::MAX_WAITING_LEASE, self.until, request);
        sending.await.map_err(|error| error.about(name))
    }

    fn issuer(&self) -> Issuer {
        Issuer::new(self.shared.requests.store.identity())
    }

    fn limits(&self) -> &Limits {
        self.shared.claims.limits()
    }
}

impl Stored {
    fn age(&self) -> Result<Duration> {
        self.age.ok_or_else(|| {
            let cause = "this store cannot time a ticket's minimum or maximum hold";
            Error::unsupported(cause).about(self.claim.name())
        })
    }

    fn min_hold_left(&self, own: &TicketClaim, now: Instant) -> Result<Duration> {
        let Some(end) = own.min_hold_ends else {
            return Ok(Duration::ZERO);
        };
        let left = end.saturating_sub(self.age()? + (now - self.answered));
        Ok(whole_millis(left).min(Limits::MAX_LEASE))
    }

    /// `Lost` if nothing is left.
    fn max_hold_left(&self, own: &TicketClaim, now: Instant) -> Result<Duration> {
        let Some(end) = own.max_hold_ends else {
            return Ok(Duration::MAX);
        };
        match end.saturating_sub(self.age()? + (now - self.asked)) {
            Duration::ZERO => Err(lost(own, Ending::MaxHold.reason())),
            left => Ok(left),
        }
    }
}

fn in_use<'s>(own: &TicketClaim, stored: &'s Option<Stored>) -> Result<&'s Stored> {
    match stored {
        Some(stored) if stored.is_released => Err(lost(own, "its ticket was already released")),
        Some(stored) => Ok(stored),
        None => Err(stale(own)),
    }
}

fn stale(own: &TicketClaim) -> Error {
    lost(
        own,
        "its ticket is stale: the lease ran out, or the lock was released",
    )
}

fn lost(own: &TicketClaim, reason: &str) -> Error {
    Error::new(ErrorKind::Lost, reason).about(&own.name)
}

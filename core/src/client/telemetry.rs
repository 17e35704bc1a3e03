//! What the client reports: spans, events and metrics.
//!
//! These run the application's subscriber and recorder, so none may be called under a mutex.

use std::error::Error as _;
use std::time::Duration;

use tracing::{Span, debug, debug_span, info, warn};

use super::claim_state::Ending;
use super::metrics::{self, Gauge, Group};
use crate::backend::Claim;
use crate::{Error, ErrorKind, Mode, Name};

pub(super) fn acquire_span(names: &[Name], mode: Mode) -> Span {
    debug_span!("distlock.acquire", locks = ?names, %mode)
}

pub(super) fn renew_span(claim: &Claim) -> Span {
    debug_span!("distlock.renew", lock = %claim.name(), claim = %claim.id())
}

pub(super) fn release_span(claim: &Claim) -> Span {
    debug_span!("distlock.release", lock = %claim.name(), claim = %claim.id())
}

/// Counts as a waiter until it is dropped.
pub(super) struct Waiter(Gauge);

impl Waiter {
    pub(super) fn new(group: Group) -> Self {
        let gauge = metrics::WAITERS.gauge(group);
        gauge.increment();
        Self(gauge)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.decrement();
    }
}

pub(super) fn wait_ended(outcome: &'static str, waited: Duration, group: Group) {
    debug!(outcome, ?waited, "wait ended");
    metrics::WAIT_SECONDS.record(waited, Some(("outcome", outcome)), group);
}

pub(super) fn hold_ended(
    claim: &Claim,
    ending: Ending,
    held: Duration,
    group: Group,
    loss: impl FnOnce() -> Error,
) {
    let cause = match ending {
        Ending::Released | Ending::Shutdown | Ending::Detached => None,
        Ending::LeaseOver => Some("lease_over"),
        Ending::NotRenewed => Some("not_renewed"),
        Ending::MaxHold => Some("max_hold"),
        Ending::Gone => Some("gone"),
    };
    match cause {
        None => debug!(lock = %claim.name(), ?held, "hold ended"),
        Some(cause) => {
            let loss = loss();
            warn!(lock = %claim.name(), ?held, cause, error = loss.source(), "lock lost: {}", ending.reason());
            metrics::LOSSES.count(Some(("cause", cause)), group);
        }
    }
    metrics::HOLD_SECONDS.record(held, None, group);
}

pub(super) fn renewed(group: Group) {
    metrics::RENEWALS.count(None, group);
}

pub(super) fn renewal_refused(claim: &Claim, error: &Error) {
    warn!(lock = %claim.name(), error = format!("{error:#}"), "cannot renew");
}

pub(super) fn release_abandoned(claim: &Claim, error: &Error) {
    warn!(lock = %claim.name(), error = format!("{error:#}"), "cannot release; the claim is left to expire");
}

pub(super) fn outage_began(cause: &Error) {
    warn!(
        error = format!("{cause:#}"),
        "the lock store is unavailable"
    );
}

pub(super) fn outage_ended(lasted: Duration) {
    info!(?lasted, "the lock store answers again");
}

/// Why a request was not sent.
#[derive(Clone, Copy)]
pub(super) enum Shed {
    Outage,
    Overload,
}

pub(super) fn request_shed(why: Shed) {
    let cause = match why {
        Shed::Outage => "outage",
        Shed::Overload => "overload",
    };
    metrics::SHED.count(Some(("cause", cause)), None);
}

pub(super) fn request_failed(error: &Error) {
    let kind = match error.kind() {
        // These are answers about the lock, not failures of a request.
        ErrorKind::TimedOut | ErrorKind::Lost => return,
        ErrorKind::Unavailable => "unavailable",
        ErrorKind::Denied => "denied",
        ErrorKind::Invalid => "invalid",
        ErrorKind::Unsupported => "unsupported",
    };
    debug!(
        kind,
        error = error as &dyn std::error::Error,
        "request failed"
    );
    metrics::ERRORS.count(Some(("kind", kind)), None);
}

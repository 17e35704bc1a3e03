//! Spans, events and metrics. Lock names go in the first two, and never in a metric's labels.

use std::error::Error as _;
use std::time::Duration;

use tracing::{Span, debug, debug_span, warn};

use super::claim_state::Ending;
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

pub(super) fn wait_ended(outcome: &'static str, waited: Duration) {
    debug!(outcome, ?waited, "wait ended");
    #[cfg(feature = "metrics")]
    metrics::histogram!("distlock_wait_seconds", "outcome" => outcome).record(waited);
}

pub(super) fn hold_ended(
    claim: &Claim,
    ending: Ending,
    held: Duration,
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
            #[cfg(feature = "metrics")]
            metrics::counter!("distlock_losses_total", "cause" => cause).increment(1);
        }
    }
    #[cfg(feature = "metrics")]
    metrics::histogram!("distlock_hold_seconds").record(held);
}

pub(super) fn renewed() {
    #[cfg(feature = "metrics")]
    metrics::counter!("distlock_renewals_total").increment(1);
}

pub(super) fn renewal_refused(claim: &Claim, error: &Error) {
    warn!(lock = %claim.name(), error = format!("{error:#}"), "cannot renew");
}

pub(super) fn release_abandoned(claim: &Claim, error: &Error) {
    warn!(lock = %claim.name(), error = format!("{error:#}"), "cannot release; the claim is left to expire");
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
    #[cfg(feature = "metrics")]
    metrics::counter!("distlock_errors_total", "kind" => kind).increment(1);
}

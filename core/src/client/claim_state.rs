//! The life of one claim, as a state machine. It reads no clock, takes no lock and sends nothing.
//!
//! ```text
//!                   granted
//!   Waiting ---------------------> Holding ------------------+
//!    |   |                            |                      |
//!    |   | gave up                    | released, or lost    | ran out with no
//!    |   |                            v                      | renewal sent, or
//!    |   +-----------------------> Releasing                 | became a ticket
//!    |                                |                      |
//!    | gave up, with nothing          | answered, or expired |
//!    | in the store                   v                      |
//!    +-----------------------------> Ended <-----------------+
//! ```
//!
//! [`ClaimState::next`] gives the state after an event. A state says when time alone will change it
//! ([`deadline`](ClaimState::deadline)), and what the watchdog should send
//! ([`due`](ClaimState::due)).

use std::time::Duration;

use tokio::time::Instant;

use super::timing::{Backoff, RenewalTicks, drift_margin, whole_millis};
use crate::Token;
use crate::backend::{Claim, Grant, Limits, Release, Renewal};

/// An acquire that was never answered can arrive after its own release, and store the claim again.
/// So the release of such a claim is repeated after these pauses.
const RELEASE_REPEATS: [Duration; 4] = [
    Duration::from_millis(50),
    Duration::from_millis(200),
    Duration::from_millis(500),
    Duration::from_secs(2),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ClaimState {
    pub(super) phase: Phase,
    /// How many guards the claim has. An acquisition under way counts as one.
    pub(super) hold_count: u32,
    /// Acquires that were sent and not answered. Each may still arrive.
    unanswered: u32,
    /// Set when the hold starts. It outlives the hold, so that a late release keeps it too.
    min_hold_ends: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Waiting { in_store: bool },
    Holding(Holding),
    Releasing(Releasing),
    Ended(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Holding {
    pub(super) token: Token,
    pub(super) granted_at: Instant,
    /// Guards are valid until then. It is a margin short of what the store has promised.
    pub(super) valid_until: Instant,
    /// What the store promised in its last answer.
    validity: Duration,
    /// `None` while the watchdog renews the claim without end.
    fixed_lease_ends: Option<Instant>,
    max_hold_ends: Option<Instant>,
    renewal: NextRequest,
    backoff: Backoff,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Releasing {
    ending: Ending,
    /// By then the store has dropped the claim by itself.
    expires_at: Instant,
    /// How many releases the store has answered.
    answered: usize,
    release: NextRequest,
    backoff: Backoff,
}

/// Where a claim's next renewal or release stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum NextRequest {
    None,
    At(Instant),
    DueSince(Instant),
    /// A renewal that has been due for so long that its answer may well come too late.
    Overdue,
    SentByWatchdog,
    SentByCaller,
}

/// Why a claim no longer holds or waits. There is no way back from any of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Released,
    LeaseOver,
    NotRenewed,
    MaxHold,
    Gone,
    Shutdown,
    Detached,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    /// Nothing but time has passed.
    Tick,
    AcquireSent,
    /// That acquire failed before it reached the store.
    AcquireUnsent,
    AcquireAnswered {
        in_store: bool,
    },
    /// Ignored if the grant took so long to arrive that nothing is left of it.
    Granted {
        grant: Grant,
        sent: Instant,
        starts_fixed_lease: bool,
    },
    /// The caller has all its names, so the minimum and the maximum hold begin.
    HoldStarted {
        max_hold: Option<Duration>,
    },
    /// A fixed lease is to run from now, once a renewal has been acknowledged.
    LeaseRestarted,
    Reentered,
    /// The release is not to keep the minimum hold. Ignored unless this is the last guard.
    MinHoldWaived,
    /// A ticket takes the claim over, so it stays in the store. Ignored unless this is the last guard.
    Detached,
    /// A guard or an acquisition has gone, and the watchdog is to tell the store.
    Dropped,
    /// The same, but the caller tells the store itself.
    ReleaseCalled,
    /// That caller failed, or was cancelled, while it recorded a lower hold count.
    CountAbandoned,
    /// That caller failed, or was cancelled, while it removed the claim.
    ReleaseAbandoned,
    /// The watchdog has taken the request that was [due](ClaimState::due).
    WatchdogSent,
    Renewed {
        sent: Instant,
        validity: Duration,
        hold_count: u32,
    },
    /// A renewal found that the store no longer has the claim.
    Gone,
    RenewalFailed(Failure),
    ReleaseAnswered,
    ReleaseFailed(Failure),
    Shutdown,
}

/// How one try of a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    TimedOut,
    Unavailable,
    /// With an error that sending it again will not mend.
    Refused,
}

/// A request for the watchdog to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Due {
    /// After `behind_at`, renewals are falling due faster than they are sent.
    Renewal {
        valid_until: Instant,
        behind_at: Instant,
    },
    /// A renewal whose answer may well come too late.
    OverdueRenewal {
        valid_until: Instant,
    },
    Release {
        since: Instant,
    },
}

/// What a transition depends on, besides the state and the event.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) claim: &'a Claim,
    pub(super) limits: &'a Limits,
    pub(super) ticks: RenewalTicks,
    pub(super) now: Instant,
}

impl ClaimState {
    pub(super) const NEW: Self = Self {
        phase: Phase::Waiting { in_store: false },
        hold_count: 1,
        unanswered: 0,
        min_hold_ends: None,
    };

    /// Time is applied first, so no late answer can extend a validity that has run out.
    pub(super) fn next(self, event: Event, cx: Context<'_>) -> Self {
        let mut state = self;
        state.apply_time(cx);
        match event {
            Event::Reentered if state.ending().is_none() => state.hold_count += 1,
            Event::Dropped | Event::ReleaseCalled => state.hold_count -= 1,
            Event::AcquireSent if state.ending().is_none() => state.unanswered += 1,
            Event::AcquireAnswered { .. } | Event::AcquireUnsent => state.unanswered -= 1,
            Event::HoldStarted { .. } if state.ending().is_none() => {
                state.min_hold_ends = Some(cx.now + cx.claim.min_hold());
            }
            Event::MinHoldWaived if state.hold_count == 1 => state.min_hold_ends = None,
            Event::Detached if state.can_detach() => state.hold_count = 0,
            _ => {}
        }
        state.phase = match state.phase {
            Phase::Waiting { in_store } => state.waiting_next(in_store, event, cx),
            Phase::Holding(holding) => holding.next(event, state.hold_count, cx),
            Phase::Releasing(releasing) => releasing.next(event, &state, cx),
            ended @ Phase::Ended(_) => ended,
        };
        state.apply_time(cx);
        state
    }

    pub(super) fn apply_time(&mut self, cx: Context<'_>) {
        if self.deadline().is_none_or(|deadline| cx.now < deadline) {
            return;
        }
        match &self.phase {
            Phase::Holding(holding) => self.phase = holding.at_time(cx),
            Phase::Releasing(releasing) => self.phase = releasing.at_time(cx.now),
            Phase::Waiting { .. } | Phase::Ended(_) => {}
        }
    }

    fn waiting_next(&self, in_store: bool, event: Event, cx: Context<'_>) -> Phase {
        let give_up = |ending, release| match in_store || self.unanswered > 0 {
            true => Phase::Releasing(Releasing::new(ending, release, cx)),
            false => Phase::Ended(ending),
        };
        match event {
            Event::AcquireAnswered { in_store } => Phase::Waiting { in_store },
            Event::Granted {
                grant,
                sent,
                starts_fixed_lease,
            } => {
                let holding = Holding::new(grant, sent, starts_fixed_lease, cx);
                match cx.now < holding.valid_until {
                    true => Phase::Holding(holding),
                    false => self.phase,
                }
            }
            Event::Dropped => give_up(Ending::Released, NextRequest::At(cx.now)),
            Event::ReleaseCalled => give_up(Ending::Released, NextRequest::SentByCaller),
            Event::Shutdown => give_up(Ending::Shutdown, NextRequest::At(cx.now)),
            _ => self.phase,
        }
    }

    /// `None` while the claim waits or holds.
    pub(super) fn ending(&self) -> Option<Ending> {
        match self.phase {
            Phase::Waiting { .. } | Phase::Holding(_) => None,
            Phase::Releasing(Releasing { ending, .. }) | Phase::Ended(ending) => Some(ending),
        }
    }

    pub(super) fn can_detach(&self) -> bool {
        matches!(self.phase, Phase::Holding(_)) && self.hold_count == 1
    }

    /// When the minimum hold ends, and the maximum.
    pub(super) fn hold_bounds(&self) -> (Option<Instant>, Option<Instant>) {
        match self.phase {
            Phase::Holding(holding) => (self.min_hold_ends, holding.max_hold_ends),
            _ => (self.min_hold_ends, None),
        }
    }

    /// The validity that the store last gave, or the maximum hold if that is less. Zero unless it holds.
    pub(super) fn full_validity(&self) -> Duration {
        let Phase::Holding(holding) = self.phase else {
            return Duration::ZERO;
        };
        let max_hold = (holding.max_hold_ends).map(|end| end - holding.granted_at);
        holding.validity.min(max_hold.unwrap_or(Duration::MAX))
    }

    /// When time alone will next change the state.
    pub(super) fn deadline(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Holding(holding) => Some(match holding.renewal {
                NextRequest::At(time) => time.min(holding.valid_until),
                NextRequest::DueSince(_) => holding.overdue_at(),
                _ => holding.valid_until,
            }),
            Phase::Releasing(releasing) => Some(match releasing.release {
                NextRequest::At(time) => time.min(releasing.expires_at),
                _ => releasing.expires_at,
            }),
            Phase::Waiting { .. } | Phase::Ended(_) => None,
        }
    }

    /// What the watchdog should send now, and how that has fared so far.
    pub(super) fn due(&self) -> Option<(Due, Backoff)> {
        match self.phase {
            Phase::Holding(Holding {
                renewal,
                valid_until,
                validity,
                backoff,
                ..
            }) => match renewal {
                NextRequest::DueSince(since) => {
                    let behind_at = since + RenewalTicks::max_interval(validity);
                    Some((
                        Due::Renewal {
                            valid_until,
                            behind_at,
                        },
                        backoff,
                    ))
                }
                NextRequest::Overdue => Some((Due::OverdueRenewal { valid_until }, backoff)),
                _ => None,
            },
            Phase::Releasing(Releasing {
                release: NextRequest::DueSince(since),
                backoff,
                ..
            }) => Some((Due::Release { since }, backoff)),
            _ => None,
        }
    }

    /// Whether an exiting process should wait for the watchdog to release the claim. It waits for
    /// the first repeat too, but not for the rest.
    pub(super) fn is_pending_release(&self) -> bool {
        matches!(self.phase, Phase::Releasing(releasing)
            if releasing.release != NextRequest::SentByCaller && releasing.answered < 2)
    }

    /// The release to send now. It keeps what is left of the minimum hold.
    pub(super) fn release_request(&self, cx: Context<'_>) -> Release {
        let keep_for = self
            .min_hold_ends
            .map_or(Duration::ZERO, |end| end - cx.now);
        Release::new(cx.claim.clone(), whole_millis(keep_for))
    }

    /// The renewal to send now, if the claim holds.
    ///
    /// It asks for no time past the end of a fixed lease or a maximum hold, so that the store frees
    /// the lock then even if this process has stopped.
    pub(super) fn renewal_request(&self, cx: Context<'_>) -> Option<Renewal> {
        let Phase::Holding(holding) = self.phase else {
            return None;
        };
        let full = cx.claim.lease();
        let max_hold_ends =
            (holding.max_hold_ends).and_then(|end| end.checked_add(drift_margin(full)));
        let lease = (holding.fixed_lease_ends.into_iter().chain(max_hold_ends))
            .map(|end| whole_millis(end - cx.now).max(cx.limits.least_lease))
            .fold(full, Duration::min);
        let claim = cx.claim.clone().with_lease(lease);
        Some(Renewal::new(claim, holding.token, self.hold_count))
    }
}

impl Holding {
    fn new(grant: Grant, sent: Instant, starts_fixed_lease: bool, cx: Context<'_>) -> Self {
        let mut holding = Self {
            token: grant.token,
            granted_at: cx.now,
            valid_until: cx.now,
            validity: Duration::ZERO,
            fixed_lease_ends: starts_fixed_lease.then(|| sent + cx.claim.lease()),
            max_hold_ends: None,
            renewal: NextRequest::None,
            backoff: Backoff::default(),
        };
        holding.extend(sent, grant.validity, cx);
        holding
    }

    fn next(mut self, event: Event, hold_count: u32, cx: Context<'_>) -> Phase {
        let now = NextRequest::At(cx.now);
        match event {
            Event::Dropped if hold_count == 0 => return self.end(Ending::Released, now, cx),
            Event::ReleaseCalled if hold_count == 0 => {
                return self.end(Ending::Released, NextRequest::SentByCaller, cx);
            }
            Event::Detached if hold_count == 0 => return Phase::Ended(Ending::Detached),
            Event::Shutdown => return self.end(Ending::Shutdown, now, cx),
            Event::Gone => return self.lose(Ending::Gone, cx),
            Event::HoldStarted { max_hold } => {
                self.max_hold_ends = max_hold.and_then(|max_hold| cx.now.checked_add(max_hold));
                self.valid_until = earlier(self.valid_until, self.max_hold_ends);
            }
            Event::LeaseRestarted | Event::Reentered | Event::ReleaseCalled => {
                self.restart_lease(cx)
            }
            Event::Dropped => {
                self.restart_lease(cx);
                self.renewal = now;
            }
            Event::CountAbandoned => self.renewal = now,
            Event::WatchdogSent if self.renewal.is_due() => {
                self.renewal = NextRequest::SentByWatchdog
            }
            Event::Renewed {
                sent,
                validity,
                hold_count: recorded,
            } => {
                self.extend(sent, validity, cx);
                if recorded != hold_count {
                    // This renewal may have overwritten a newer count.
                    self.renewal = now;
                }
            }
            Event::RenewalFailed(failure) if self.renewal == NextRequest::SentByWatchdog => {
                self.renewal = retry(&mut self.backoff, failure, cx);
            }
            _ => {}
        }
        Phase::Holding(self)
    }

    fn at_time(mut self, cx: Context<'_>) -> Phase {
        self.renewal = self.renewal.at_time(cx.now);
        if cx.now >= self.valid_until {
            let ending = match self.renewal {
                _ if self.max_hold_ends == Some(self.valid_until) => Ending::MaxHold,
                NextRequest::None => Ending::LeaseOver,
                // It needs no release, which would only delay other renewals.
                _ if self.expires_by_itself(cx) => {
                    return Phase::Ended(Ending::NotRenewed);
                }
                _ => Ending::NotRenewed,
            };
            return self.lose(ending, cx);
        }
        if self.renewal.is_due() && cx.now >= self.overdue_at() {
            self.renewal = NextRequest::Overdue;
        }
        Phase::Holding(self)
    }

    /// Whether the store drops the claim as its validity ends. One that promised much less than the
    /// lease, or was sent a renewal that it did not answer, may keep it for longer.
    fn expires_by_itself(&self, cx: Context<'_>) -> bool {
        let no_renewal_sent = self.renewal.is_due() && !self.backoff.has_failed();
        no_renewal_sent && self.validity + cx.limits.slack >= cx.claim.lease()
    }

    fn overdue_at(&self) -> Instant {
        self.valid_until - self.validity / 6
    }

    fn restart_lease(&mut self, cx: Context<'_>) {
        self.fixed_lease_ends = cx.claim.is_fixed().then(|| cx.now + cx.claim.lease());
    }

    /// Takes in the store's promise to keep the claim for `validity` from `sent`.
    fn extend(&mut self, sent: Instant, validity: Duration, cx: Context<'_>) {
        self.validity = validity.min(cx.claim.lease());
        let expires = sent + self.validity;
        let usable = earlier(expires, self.fixed_lease_ends) - drift_margin(self.validity);
        self.valid_until = self.valid_until.max(earlier(usable, self.max_hold_ends));
        self.backoff = Backoff::default();
        self.renewal = if self.fixed_lease_ends.is_some_and(|end| expires >= end) {
            NextRequest::None
        } else if self.max_hold_ends == Some(self.valid_until) {
            // It needs no more time, but should still hear of a forced release.
            NextRequest::At(cx.ticks.renewal_time(sent, cx.claim.lease()))
        } else {
            NextRequest::At(cx.ticks.renewal_time(sent, self.validity))
        };
    }

    /// The holder gets its margin to stop in, before the release lets the next one in.
    fn lose(self, ending: Ending, cx: Context<'_>) -> Phase {
        let margin = drift_margin(match ending {
            Ending::MaxHold => self.validity.min(cx.claim.waiting_lease()),
            _ => self.validity,
        });
        let release = NextRequest::At(self.valid_until.min(cx.now) + margin);
        self.end(ending, release, cx)
    }

    fn end(self, ending: Ending, release: NextRequest, cx: Context<'_>) -> Phase {
        Releasing::new(ending, release, cx).at_time(cx.now)
    }
}

impl Releasing {
    fn new(ending: Ending, release: NextRequest, cx: Context<'_>) -> Self {
        Self {
            ending,
            expires_at: cx.now + cx.claim.granted_lease() + cx.limits.slack,
            answered: 0,
            release,
            backoff: Backoff::default(),
        }
    }

    fn next(mut self, event: Event, state: &ClaimState, cx: Context<'_>) -> Phase {
        let first_try_is_planned = matches!(self.release, NextRequest::At(_))
            && self.answered == 0
            && !self.backoff.has_failed();
        let is_callers = self.release == NextRequest::SentByCaller;
        match event {
            Event::Dropped | Event::ReleaseCalled
                if state.hold_count == 0 && first_try_is_planned =>
            {
                self.release = NextRequest::At(cx.now);
            }
            Event::Shutdown if first_try_is_planned || is_callers => {
                self.release = NextRequest::At(cx.now)
            }
            Event::ReleaseAbandoned if is_callers => self.release = NextRequest::At(cx.now),
            Event::WatchdogSent if self.release.is_due() => {
                self.release = NextRequest::SentByWatchdog
            }
            Event::ReleaseAnswered => match RELEASE_REPEATS.get(self.answered) {
                Some(&pause) if state.unanswered > 0 => {
                    self.answered += 1;
                    self.release = NextRequest::At(cx.now + pause);
                    self.backoff = Backoff::default();
                }
                _ => return Phase::Ended(self.ending),
            },
            Event::ReleaseFailed(Failure::Refused) => return Phase::Ended(self.ending),
            Event::ReleaseFailed(failure) => self.release = retry(&mut self.backoff, failure, cx),
            _ => {}
        }
        Phase::Releasing(self)
    }

    fn at_time(self, now: Instant) -> Phase {
        if now >= self.expires_at {
            return Phase::Ended(self.ending);
        }
        let release = self.release.at_time(now);
        Phase::Releasing(Self { release, ..self })
    }
}

impl NextRequest {
    fn at_time(self, now: Instant) -> Self {
        match self {
            Self::At(time) if time <= now => Self::DueSince(time),
            other => other,
        }
    }

    fn is_due(self) -> bool {
        matches!(self, Self::DueSince(_) | Self::Overdue)
    }
}

impl Ending {
    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::Released => "it was released",
            Self::LeaseOver => "its fixed lease ran out",
            Self::NotRenewed => "its lease could not be renewed in time",
            Self::MaxHold => "its maximum hold was reached",
            Self::Gone => "the store no longer has its claim",
            Self::Shutdown => "the client was shut down",
            Self::Detached => "its guard became a ticket",
        }
    }
}

fn retry(backoff: &mut Backoff, failure: Failure, cx: Context<'_>) -> NextRequest {
    let lease = cx.claim.waiting_lease();
    if failure == Failure::TimedOut {
        backoff.note_timeout();
    }
    let pause = backoff.next_pause(lease);
    NextRequest::At(
        cx.now
            + if failure == Failure::Refused {
                lease / 10
            } else {
                pause
            },
    )
}

fn earlier(time: Instant, limit: Option<Instant>) -> Instant {
    limit.map_or(time, |limit| limit.min(time))
}

//! What the client knows of one claim: whether it holds, until when, and what is due next.

use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::pace::{Grid, drift_margin, whole_millis};
use super::telemetry;
use crate::backend::{Claim, Grant, Release, Renewal};
use crate::{Error, ErrorKind, Result, Token};

/// Why a claim no longer holds. There is no way back from any of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Released,
    LeaseOver,
    NotRenewed,
    MaxHold,
    Gone,
    Shutdown,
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
        }
    }

    pub(super) fn error(self, claim: &Claim) -> Error {
        Error::new(ErrorKind::Lost, self.reason()).about(claim.name())
    }
}

pub(super) struct Stake {
    pub(super) claim: Claim,
    grid: Grid,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    /// The store's token and the time of the grant; `None` while the claim is being acquired.
    granted: Option<(Token, Instant)>,
    ending: Option<Ending>,
    hold_count: u32,
    valid_until: Instant,
    /// How long after `valid_until` the store is sure to keep the claim.
    margin: Duration,
    renew_at: Option<Instant>,
    /// `None` while the watchdog renews the claim without end.
    lease_ends: Option<Instant>,
    min_hold_ends: Option<Instant>,
    max_hold_ends: Option<Instant>,
    /// Acquires that were sent and not answered. Each may still arrive and leave a ghost.
    unanswered: u32,
}

impl Stake {
    pub(super) fn new(claim: Claim, grid: Grid) -> Self {
        let state = State {
            granted: None,
            ending: None,
            hold_count: 1,
            valid_until: Instant::now(),
            margin: Duration::ZERO,
            renew_at: None,
            lease_ends: None,
            min_hold_ends: None,
            max_hold_ends: None,
            unanswered: 0,
        };
        Self {
            claim,
            grid,
            state: Mutex::new(state),
            changed: Notify::new(),
        }
    }

    /// The state, after reading the clock under the lock: once anyone has seen the validity run
    /// out, no late acknowledgement can extend it.
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if state.granted.is_some() && state.ending.is_none() && Instant::now() >= state.valid_until
        {
            let ending = if state.max_hold_ends == Some(state.valid_until) {
                Ending::MaxHold
            } else if state.renew_at.is_none() {
                Ending::LeaseOver
            } else {
                Ending::NotRenewed
            };
            self.end_with(&mut state, ending);
        }
        state
    }

    fn live_state(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.state();
        match state.ending {
            None => Ok(state),
            Some(ending) => Err(ending.error(&self.claim)),
        }
    }

    fn end_with(&self, state: &mut State, ending: Ending) {
        if state.ending.is_none() {
            state.ending = Some(ending);
            state.valid_until = state.valid_until.min(Instant::now());
            if let Some((_, since)) = state.granted {
                telemetry::hold_ended(&self.claim, ending, since.elapsed());
            }
            self.changed.notify_waiters();
        }
    }

    pub(super) fn end(&self, ending: Ending) {
        self.end_with(&mut self.state(), ending);
    }

    pub(super) fn valid_for(&self) -> Result<Duration> {
        Ok(self.live_state()?.valid_until - Instant::now())
    }

    pub(super) fn was_released(&self) -> bool {
        self.state.lock().ending == Some(Ending::Released)
    }

    pub(super) fn hold_count(&self) -> u32 {
        self.state.lock().hold_count
    }

    /// Ends once the claim has ended, holds with at most `warning` left, or `abandoned` says so.
    pub(super) async fn expiring(&self, warning: Duration, abandoned: impl Fn() -> bool) {
        loop {
            let changed = self.changed.notified();
            let left = match self.live_state() {
                Ok(state) => state.granted.map(|_| state.valid_until - Instant::now()),
                Err(_) => return,
            };
            match left {
                _ if abandoned() => return,
                Some(left) if left <= warning => return,
                Some(left) => _ = timeout_at(Instant::now() + (left - warning), changed).await,
                None => changed.await,
            }
        }
    }

    pub(super) async fn ended(&self) -> Error {
        loop {
            self.expiring(Duration::ZERO, || false).await;
            if let Err(error) = self.valid_for() {
                return error;
            }
        }
    }

    pub(super) fn note_acquire_sent(&self) -> Result<()> {
        self.live_state()?.unanswered += 1;
        Ok(())
    }

    pub(super) fn note_acquire_answered(&self) {
        self.state.lock().unanswered -= 1;
    }

    pub(super) fn may_leave_ghost(&self) -> bool {
        self.state.lock().unanswered > 0
    }

    /// Starts to hold, unless the grant took so long to arrive that nothing is left of it.
    pub(super) fn accept(&self, grant: Grant, sent: Instant, fixed: bool) -> Result<bool> {
        let mut state = self.live_state()?;
        state.lease_ends = fixed.then(|| sent + self.claim.lease());
        self.extend(&mut state, sent, grant.validity);
        let now = Instant::now();
        state.granted = (now < state.valid_until).then_some((grant.token, now));
        Ok(state.granted.is_some())
    }

    /// Starts the clocks of the minimum and the maximum hold.
    pub(super) fn start_hold(&self, max_hold: Option<Duration>) {
        let (mut state, now) = (self.state(), Instant::now());
        state.min_hold_ends = Some(now + self.claim.min_hold());
        state.max_hold_ends = max_hold.and_then(|max_hold| now.checked_add(max_hold));
        state.valid_until = state
            .valid_until
            .min(state.max_hold_ends.unwrap_or(state.valid_until));
    }

    /// Lets a fixed lease run from now, once a renewal has been acknowledged.
    pub(super) fn restart_lease(&self) {
        self.restart(&mut self.state());
    }

    fn restart(&self, state: &mut State) {
        state.lease_ends = self
            .claim
            .is_fixed()
            .then(|| Instant::now() + self.claim.lease());
    }

    pub(super) fn renewal(&self) -> Result<Renewal> {
        let state = self.live_state()?;
        let (token, _) = state
            .granted
            .ok_or_else(|| Ending::Gone.error(&self.claim))?;
        Ok(Renewal::new(self.claim.clone(), token, state.hold_count))
    }

    pub(super) fn note_renewed(
        &self,
        renewal: &Renewal,
        sent: Instant,
        validity: Duration,
    ) -> Result<()> {
        let mut state = self.live_state()?;
        self.extend(&mut state, sent, validity);
        if state.hold_count != renewal.hold_count {
            // This renewal may have overwritten a newer count.
            state.renew_at = Some(Instant::now());
        }
        Ok(())
    }

    pub(super) fn postpone_renewal(&self) {
        self.state().renew_at = Some(Instant::now() + self.claim.waiting_lease() / 10);
    }

    fn extend(&self, state: &mut State, sent: Instant, validity: Duration) {
        let validity = validity.min(self.claim.lease());
        let expires = sent + validity;
        state.margin = drift_margin(validity);
        let usable = expires.min(state.lease_ends.unwrap_or(expires)) - state.margin;
        let allowed = usable.min(state.max_hold_ends.unwrap_or(usable));
        state.valid_until = state.valid_until.max(allowed);
        let needs_more = state
            .lease_ends
            .is_none_or(|lease_ends| expires < lease_ends);
        state.renew_at = needs_more.then(|| self.grid.renewal_time(sent, validity));
    }

    /// Raises the hold count. False if the last guard has already left.
    pub(super) fn enter(&self) -> Result<bool> {
        let mut state = self.state();
        match state.ending {
            _ if state.hold_count == 0 => return Ok(false),
            Some(ending) => return Err(ending.error(&self.claim)),
            None => state.hold_count += 1,
        }
        self.restart(&mut state);
        Ok(true)
    }

    /// Lowers the hold count. Returns what is left of it, and whether the claim still held.
    pub(super) fn leave(&self) -> (u32, Result<()>) {
        let mut state = self.state();
        let held = state
            .ending
            .map_or(Ok(()), |ending| Err(ending.error(&self.claim)));
        state.hold_count -= 1;
        if state.hold_count == 0 {
            self.end_with(&mut state, Ending::Released);
        } else {
            self.restart(&mut state);
            state.renew_at = Some(Instant::now());
            self.changed.notify_waiters();
        }
        (state.hold_count, held)
    }

    pub(super) fn release(&self) -> Release {
        let keep_for = self
            .state
            .lock()
            .min_hold_ends
            .map(|ends| ends - Instant::now());
        Release::new(
            self.claim.clone(),
            whole_millis(keep_for.unwrap_or_default()),
        )
    }

    /// When the watchdog should next look at the claim.
    pub(super) fn due(&self) -> Option<Instant> {
        let state = self.state();
        // A holder that has lost its lock gets the margin to stop in, before the next is let in.
        let margin = match state.max_hold_ends == Some(state.valid_until) {
            true => state.margin.min(drift_margin(self.claim.waiting_lease())),
            false => state.margin,
        };
        let removal = state.valid_until + margin;
        match state.ending {
            _ if state.granted.is_none() || state.hold_count == 0 => None,
            None => Some(
                state
                    .renew_at
                    .map_or(removal, |renew_at| renew_at.min(removal)),
            ),
            Some(_) => Some(removal),
        }
    }
}

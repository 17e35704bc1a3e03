//! A client's claims, and the one place that applies an event to them.
//!
//! A claim's mutex is taken before the table's. Nothing is logged or recorded under either.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::admission::Class;
use super::claim_state::{ClaimState, Context, Due, Ending, Event, Phase};
use super::metrics::{self, Gauge, Group};
use super::pending_releases::PendingReleases;
use super::schedule::{NextDeadline, Position, Schedule};
use super::telemetry;
use super::timing::{Backoff, RenewalTicks};
use crate::backend::{Claim, Limits, Release, Renewal, Renewed};
use crate::{Error, ErrorKind, Result};

/// One claim and its state. Guards keep it after it has left the table.
pub(super) struct Entry {
    pub(super) claim: Claim,
    /// Keeps entries with one deadline apart.
    number: u64,
    state: Mutex<ClaimState>,
    /// Notified when the claim ends, or a guard leaves it.
    changed: Notify,
    /// Why the latest renewal failed, if it did.
    renewal_error: Mutex<Option<Error>>,
    group: Group,
    held_locks: Gauge,
}

pub(super) struct Claims {
    first_limits: Limits,
    /// Replaces first limits that were provisional.
    final_limits: OnceLock<Limits>,
    pub(super) ticks: RenewalTicks,
    pub(super) pending_releases: Arc<PendingReleases>,
    table: Mutex<Table>,
    earlier_deadline: Notify,
    more_due: Notify,
    closed: Notify,
}

struct Table {
    schedule: Schedule<Arc<Entry>>,
    added: u64,
    closed: bool,
}

impl Entry {
    pub(super) fn state(&self) -> ClaimState {
        *self.state.lock()
    }

    /// The error for a claim that has ended.
    pub(super) fn lost(&self, ending: Ending) -> Error {
        let error = Error::new(ErrorKind::Lost, ending.reason()).about(self.claim.name());
        match self
            .renewal_error()
            .filter(|_| ending == Ending::NotRenewed)
        {
            Some(cause) => error.with_source(cause),
            None => error,
        }
    }

    pub(super) fn renewal_error(&self) -> Option<Error> {
        self.renewal_error.lock().clone()
    }

    pub(super) fn set_renewal_error(&self, error: Option<Error>) {
        // Dropped after the lock, as its source is the store's own type.
        let _previous = std::mem::replace(&mut *self.renewal_error.lock(), error);
    }
}

impl Claims {
    pub(super) fn new(limits: Limits, pending_releases: PendingReleases) -> Self {
        let origin = Instant::now();
        Self {
            first_limits: limits,
            final_limits: OnceLock::new(),
            ticks: RenewalTicks { origin },
            pending_releases: Arc::new(pending_releases),
            table: Mutex::new(Table {
                schedule: Schedule::new(origin),
                added: 0,
                closed: false,
            }),
            earlier_deadline: Notify::new(),
            more_due: Notify::new(),
            closed: Notify::new(),
        }
    }

    pub(super) fn limits(&self) -> &Limits {
        self.final_limits.get().unwrap_or(&self.first_limits)
    }

    /// Only the first call counts.
    pub(super) fn set_final_limits(&self, mut limits: Limits) {
        limits.provisional = false;
        _ = self.final_limits.set(limits);
    }

    pub(super) fn add(&self, claim: Claim, group: Group) -> Result<Arc<Entry>> {
        let held_locks = metrics::HELD_LOCKS.gauge(group);
        let mut table = self.table.lock();
        if table.closed {
            return Err(shut_down());
        }
        table.added += 1;
        let entry = Arc::new(Entry {
            claim,
            number: table.added,
            state: Mutex::new(ClaimState::NEW),
            changed: Notify::new(),
            renewal_error: Mutex::default(),
            group,
            held_locks,
        });
        table.schedule.insert(entry.number, &entry, Position::NEW);
        Ok(entry)
    }

    /// Gives the claim's new state, or `Lost` if it had ended before the event.
    pub(super) fn apply_if_live(&self, entry: &Arc<Entry>, event: Event) -> Result<ClaimState> {
        let (before, after) = self.apply(entry, event);
        before
            .ending()
            .map_or(Ok(after), |ending| Err(entry.lost(ending)))
    }

    /// Gives the claim's state just before the event, and after it.
    pub(super) fn apply(&self, entry: &Arc<Entry>, event: Event) -> (ClaimState, ClaimState) {
        let mut state = entry.state.lock();
        // Read under the lock, so that no event is applied at an earlier time than anyone has seen.
        let cx = self.context(entry, Instant::now());
        let old = *state;
        let mut before = old;
        before.apply_time(cx);
        if event == Event::Tick && before == old {
            return (old, old);
        }
        let new = before.next(event, cx);
        *state = new;
        self.move_in_table(entry, &old, &new);
        let unreleased = (old.is_pending_release() && !before.is_pending_release())
            .then(|| Error::unavailable("no release was answered").about(entry.claim.name()));
        if let Some(error) = &unreleased {
            self.pending_releases.note_failure(error);
        }
        match (old.is_pending_release(), new.is_pending_release()) {
            (false, true) => self.pending_releases.add(entry.number),
            (true, false) => self
                .pending_releases
                .remove(entry.number, event == Event::ReleaseAnswered),
            _ => {}
        }
        drop(state);

        if new.ending() != old.ending() || new.hold_count < old.hold_count {
            entry.changed.notify_waiters();
        }
        if let (Phase::Waiting { .. }, Phase::Holding(_)) = (old.phase, new.phase) {
            entry.held_locks.increment();
        }
        if let (Phase::Holding(holding), Some(ending)) = (old.phase, new.ending()) {
            entry.held_locks.decrement();
            let (held, loss) = (cx.now - holding.granted_at, || entry.lost(ending));
            telemetry::hold_ended(&entry.claim, ending, held, entry.group, loss);
        }
        if let Some(error) = &unreleased {
            telemetry::release_abandoned(&entry.claim, error);
        }
        (before, new)
    }

    fn move_in_table(&self, entry: &Arc<Entry>, old: &ClaimState, new: &ClaimState) {
        let (old, new) = (Position::of(old), Position::of(new));
        if old == new {
            return;
        }
        let schedule = &mut self.table.lock().schedule;
        if let Some(old) = old {
            schedule.remove(entry.number, old);
        }
        let Some(new) = new else { return };
        let must_wake_earlier = schedule.insert(entry.number, entry, new);
        if must_wake_earlier {
            self.earlier_deadline.notify_one();
        }
        if new.is_due() {
            self.more_due.notify_waiters();
        }
    }

    fn context<'a>(&'a self, entry: &'a Entry, now: Instant) -> Context<'a> {
        Context {
            claim: &entry.claim,
            limits: self.limits(),
            ticks: self.ticks,
            now,
        }
    }

    /// How long the claim's guards stay valid, or `None` while it waits.
    pub(super) fn valid_for(&self, entry: &Arc<Entry>) -> Result<Option<Duration>> {
        Ok(match self.apply_if_live(entry, Event::Tick)?.phase {
            Phase::Holding(holding) => Some(holding.valid_until - Instant::now()),
            _ => None,
        })
    }

    /// Ends once the claim has ended, holds with at most `warning` left, or `abandoned` says so.
    pub(super) async fn expiring(
        &self,
        entry: &Arc<Entry>,
        warning: Duration,
        abandoned: impl Fn() -> bool,
    ) {
        loop {
            let changed = entry.changed.notified();
            match self.valid_for(entry) {
                Ok(None) if !abandoned() => changed.await,
                Ok(Some(left)) if left > warning && !abandoned() => {
                    _ = timeout_at(Instant::now() + (left - warning), changed).await;
                }
                _ => return,
            }
        }
    }

    pub(super) async fn ended(&self, entry: &Arc<Entry>) -> Error {
        loop {
            self.expiring(entry, Duration::ZERO, || false).await;
            if let Err(error) = self.valid_for(entry) {
                return error;
            }
        }
    }

    /// The renewal for a try that begins at `sent`.
    pub(super) fn renewal_request(&self, entry: &Arc<Entry>, sent: Instant) -> Result<Renewal> {
        let renewal = self
            .apply_if_live(entry, Event::Tick)?
            .renewal_request(self.context(entry, sent));
        renewal.ok_or_else(|| entry.lost(Ending::Gone))
    }

    /// Applies the store's answer to a renewal, and fails unless the claim then holds.
    pub(super) fn apply_renewed(
        &self,
        entry: &Arc<Entry>,
        renewal: &Renewal,
        sent: Instant,
        answer: Renewed,
    ) -> Result<()> {
        let Renewed::ValidFor(validity) = answer else {
            self.apply_if_live(entry, Event::Gone)?;
            return Err(entry.lost(Ending::Gone));
        };
        telemetry::renewed(entry.group);
        entry.set_renewal_error(None);
        let hold_count = renewal.hold_count;
        self.apply_if_live(
            entry,
            Event::Renewed {
                sent,
                validity,
                hold_count,
            },
        )
        .map(drop)
    }

    pub(super) fn release_request(&self, entry: &Entry) -> Release {
        entry
            .state()
            .release_request(self.context(entry, Instant::now()))
    }

    /// Applies each deadline when it comes. It never ends.
    pub(super) async fn run_deadlines(&self) {
        loop {
            let next = self.table.lock().schedule.next_deadline(Instant::now());
            match next {
                NextDeadline::Reached(entry) => _ = self.apply(&entry, Event::Tick),
                NextDeadline::At(time) => {
                    _ = timeout_at(time, self.earlier_deadline.notified()).await
                }
                NextDeadline::None => self.earlier_deadline.notified().await,
            }
        }
    }

    pub(super) fn has_due(&self, class: Class) -> bool {
        self.table.lock().schedule.first_due(class).is_some()
    }

    pub(super) async fn wait_for_due(&self, class: Class) {
        loop {
            let more_due = self.more_due.notified();
            if self.has_due(class) {
                return;
            }
            more_due.await;
        }
    }

    /// The most urgent request of a class. The watchdog must send it, and apply its outcome.
    pub(super) fn take_due(&self, class: Class) -> Option<(Arc<Entry>, Due, Backoff)> {
        loop {
            let entry = self.table.lock().schedule.first_due(class)?.clone();
            let (before, _) = self.apply(&entry, Event::WatchdogSent);
            if let Some((due, backoff)) = before.due() {
                return Some((entry, due, backoff));
            }
        }
    }

    /// Refuses new claims from now on, and has the watchdog release those there are.
    pub(super) fn close(&self) {
        let entries: Vec<_> = {
            let mut table = self.table.lock();
            table.closed = true;
            table.schedule.claims().cloned().collect()
        };
        for entry in &entries {
            self.apply(entry, Event::Shutdown);
        }
        self.closed.notify_one();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.table.lock().closed
    }

    /// Ends once `close` has made every release pending. Only one task may wait.
    pub(super) async fn closed(&self) {
        self.closed.notified().await;
    }
}

pub(super) fn shut_down() -> Error {
    Error::invalid("the client was shut down")
}

//! Which requests may leave for the store now.
//!
//! A request that waits here has cost nothing: it has no timeout running, and needs no release.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::telemetry::{self, Shed};
use super::timing::{Backoff, MIN_TRY_TIMEOUT, jittered};
use crate::Error;

/// How many requests of one class may be in flight. It fills any store's batches, and is few enough
/// that each is answered soon.
pub(super) const WINDOW: usize = 256;

/// The window for new claims shrinks no further than this.
const LEAST_WINDOW: usize = 8;

/// With no timeout for this long, an idle client starts again with the full window.
const FORGET_TIMEOUTS_AFTER: Duration = Duration::from_secs(30);

/// The least time after which a full window counts as stuck, as on one dead server of a cluster.
const MIN_STUCK_TIME: Duration = Duration::from_millis(100);

/// Each class has a window and a queue of its own, so that none waits behind another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    /// Keeps a claim alive, holding or waiting.
    Renewal,
    /// Releases, and operators' calls.
    Release,
    NewClaim,
    /// Reads the locks that are watched.
    Watch,
    /// Any request after its first try has failed.
    Retry,
}

const CLASSES: usize = 5;

#[derive(Default)]
pub(super) struct Admission {
    state: Mutex<State>,
    /// Held by the first in each class's queue, which alone waits for `changed`.
    first_in_queue: [tokio::sync::Mutex<()>; CLASSES],
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// See [`Limits::sharded`](crate::Limits::sharded).
    sharded: bool,
    windows: [Window; CLASSES],
    new_claim_limit: NewClaimLimit,
    admitted: u64,
    last_answer: Option<Instant>,
    /// Why the store is taken to be down. Any answer ends that.
    outage: Option<Error>,
    /// Since when the watchdog has been behind with its renewals.
    overloaded_since: Option<Instant>,
}

/// How many new claims may be in flight. Timeouts lower it: a store that needs longer than a try
/// for a full window would spend all its time on requests that nobody waits for any more.
struct NewClaimLimit {
    size: usize,
    halved_at: Option<Instant>,
    /// How many new claims have been answered slowly since it last grew.
    slow_answers: usize,
}

#[derive(Default)]
struct Window {
    /// Each request's number and the time it left, oldest first.
    in_flight: VecDeque<(u64, Instant)>,
    queued: usize,
    /// How long the latest answer took.
    round_trip: Duration,
    /// In an outage: when the next probe may leave, and how the pauses between probes grow.
    next_probe: Option<(Instant, Backoff)>,
}

/// When a request that was held back should ask again.
enum AskAgain {
    At(Instant),
    OnChange,
}

impl Admission {
    pub(super) fn new(sharded: bool) -> Self {
        Self {
            state: Mutex::new(State {
                sharded,
                ..State::default()
            }),
            ..Self::default()
        }
    }

    /// A permit, if a request of this class may leave now and none is waiting.
    pub(super) fn try_admit(self: &Arc<Self>, class: Class) -> Option<Permit> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if state.window(class).queued > 0 {
            return None;
        }
        Some(self.permit(class, state.admit(class, now).ok()?, now))
    }

    /// Waits until a request of this class may leave. Callers are served in arrival order.
    pub(super) async fn admit(self: &Arc<Self>, class: Class) -> Permit {
        if let Some(permit) = self.try_admit(class) {
            return permit;
        }
        self.state.lock().window(class).queued += 1;
        let _queued = Queued(self, class);
        let _first = self.first_in_queue[class as usize].lock().await;
        loop {
            let (changed, now) = (self.changed.notified(), Instant::now());
            let admitted = self.state.lock().admit(class, now);
            match admitted {
                Ok(number) => return self.permit(class, number, now),
                Err(AskAgain::At(time)) => _ = timeout_at(time, changed).await,
                Err(AskAgain::OnChange) => changed.await,
            }
        }
    }

    fn permit(self: &Arc<Self>, class: Class, number: u64, sent: Instant) -> Permit {
        Permit {
            admission: self.clone(),
            class,
            number,
            sent,
        }
    }

    /// Why a request that began to wait at `since` was not admitted. It counts as shed.
    pub(super) fn refusal(&self, class: Class, since: Instant) -> Error {
        let state = self.state.lock();
        let (why, error) = match &state.outage {
            Some(cause) => (Shed::Outage, cause.clone()),
            None if class == Class::NewClaim && state.overloaded_since.is_some() => {
                (Shed::Overload, too_many_locks())
            }
            None if state.last_answer > Some(since) => (Shed::Overload, too_many_requests()),
            None => (Shed::Outage, Error::no_answer()),
        };
        drop(state);
        telemetry::request_shed(why);
        error
    }

    /// No new claim is admitted while the client is overloaded.
    pub(super) fn set_overloaded(&self, overloaded: bool) {
        self.update(|state| state.overloaded_since = overloaded.then(Instant::now));
    }

    pub(super) fn in_outage(&self) -> bool {
        self.state.lock().outage.is_some()
    }

    pub(super) fn overloaded_for(&self) -> Option<Duration> {
        self.state
            .lock()
            .overloaded_since
            .map(|since| since.elapsed())
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let any_queued = state.windows.iter().any(|window| window.queued > 0);
        drop(state);
        if any_queued {
            self.changed.notify_waiters();
        }
    }
}

impl State {
    fn window(&mut self, class: Class) -> &mut Window {
        &mut self.windows[class as usize]
    }

    fn admit(&mut self, class: Class, now: Instant) -> Result<u64, AskAgain> {
        if class == Class::NewClaim && self.overloaded_since.is_some() {
            return Err(AskAgain::OnChange);
        }
        let window = &mut self.windows[class as usize];
        if class == Class::NewClaim && window.in_flight.is_empty() {
            self.new_claim_limit.forget_old_timeouts(now);
        }
        let waits_out_outage = match class {
            // A held lock is worth a try, whatever happened to other requests.
            Class::Renewal => false,
            // The server that is down may not be this lock's.
            Class::Release | Class::NewClaim | Class::Watch => !self.sharded,
            Class::Retry => true,
        };
        if self.outage.is_some() && waits_out_outage {
            window.take_probe(now)?;
        } else if class == Class::NewClaim && window.in_flight.len() >= self.new_claim_limit.size {
            // More new claims on a silent link would only be more to release afterwards.
            return Err(AskAgain::OnChange);
        } else if window.in_flight.len() >= WINDOW {
            window.forget_stuck_requests(now)?;
        }
        self.admitted += 1;
        window.in_flight.push_back((self.admitted, now));
        Ok(self.admitted)
    }
}

impl Default for NewClaimLimit {
    fn default() -> Self {
        Self {
            size: WINDOW,
            halved_at: None,
            slow_answers: 0,
        }
    }
}

impl NewClaimLimit {
    /// Each quick answer adds one, and so does a whole window of slow ones.
    fn grow(&mut self, round_trip: Duration) {
        self.slow_answers += 1;
        if round_trip < MIN_TRY_TIMEOUT / 4 || self.slow_answers >= self.size {
            (self.size, self.slow_answers) = ((self.size + 1).min(WINDOW), 0);
        }
    }

    fn halve(&mut self) {
        self.halved_at = Some(Instant::now());
        self.size = (self.size / 2).max(LEAST_WINDOW);
    }

    fn forget_old_timeouts(&mut self, now: Instant) {
        if (self.halved_at).is_some_and(|time| now - time > FORGET_TIMEOUTS_AFTER) {
            *self = Self::default();
        }
    }
}

impl Window {
    /// A probe does not wait for the one before, which on a silent link takes seconds to fail.
    fn take_probe(&mut self, now: Instant) -> Result<(), AskAgain> {
        let (time, mut backoff) = self.next_probe.unwrap_or((now, Backoff::default()));
        if now < time {
            return Err(AskAgain::At(time));
        }
        let pause = jittered(backoff.next_pause(Duration::MAX));
        self.next_probe = Some((now + pause, backoff));
        Ok(())
    }

    fn forget_stuck_requests(&mut self, now: Instant) -> Result<(), AskAgain> {
        let newest = self.in_flight.back().map_or(now, |&(_, sent)| sent);
        let stuck_at = newest + (3 * self.round_trip).max(MIN_STUCK_TIME);
        if now < stuck_at {
            return Err(AskAgain::At(stuck_at));
        }
        self.in_flight.clear();
        Ok(())
    }
}

/// Counts one caller in its class's queue.
struct Queued<'a>(&'a Admission, Class);

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.0.state.lock().window(self.1).queued -= 1;
    }
}

/// The right to send one try. Dropping it makes room for another.
pub(super) struct Permit {
    admission: Arc<Admission>,
    pub(super) class: Class,
    number: u64,
    /// No later than the request left, so validity can count from here.
    pub(super) sent: Instant,
}

impl Permit {
    pub(super) fn note_answer(&self) {
        let now = Instant::now();
        let mut ended_outage = None;
        self.admission.update(|state| {
            state.last_answer = Some(now);
            ended_outage = state.outage.take();
            if ended_outage.is_some() {
                state
                    .windows
                    .iter_mut()
                    .for_each(|window| window.next_probe = None);
            }
            if self.class == Class::NewClaim {
                state.new_claim_limit.grow(now - self.sent);
            }
            let window = state.window(self.class);
            window.round_trip = now - self.sent;
            // Earlier requests that it has overtaken are stuck, and say nothing of the store's load.
            let passed = window
                .in_flight
                .partition_point(|&(number, _)| number <= self.number);
            window.in_flight.drain(..passed);
        });
    }

    /// An outage begins if nothing else was answered meanwhile. Says whether that is so.
    pub(super) fn note_failure(&self, cause: &Error) -> bool {
        let (mut cause, mut is_outage) = (Some(cause.clone()), false);
        self.admission.update(|state| {
            // One silent shard says nothing of the load on the others.
            if !state.sharded && self.sent.elapsed() >= MIN_TRY_TIMEOUT {
                state.new_claim_limit.halve();
            }
            is_outage = state.last_answer <= Some(self.sent);
            if is_outage {
                std::mem::swap(&mut state.outage, &mut cause);
            }
        });
        is_outage
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.admission.update(|state| {
            let in_flight = &mut state.window(self.class).in_flight;
            if let Ok(index) = in_flight.binary_search(&(self.number, self.sent)) {
                in_flight.remove(index);
            }
        });
    }
}

/// The error for a new claim that is refused in an overload. It counts as shed.
pub(super) fn shed_new_claim() -> Error {
    telemetry::request_shed(Shed::Overload);
    too_many_locks()
}

fn too_many_locks() -> Error {
    Error::unavailable(
        "the client is overloaded: it holds as many locks as it can renew; \
         hold fewer, or give them a longer ttl",
    )
}

fn too_many_requests() -> Error {
    Error::unavailable(
        "the client is overloaded: it is given requests faster than the store answers them",
    )
}

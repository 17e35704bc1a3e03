//! A client's claims in two orders: by deadline, and by how urgently the watchdog is needed.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::admission::Class;
use super::claim_state::{ClaimState, Due, Phase};

/// Nanoseconds since the client began. It takes half the memory of an `Instant`.
type Time = u64;
const NEVER: Time = Time::MAX;

/// Each claim has a number, which keeps those with one deadline apart.
pub(super) struct Schedule<C> {
    origin: Instant,
    /// Every claim that has not ended.
    by_deadline: BTreeMap<(Time, u64), C>,
    /// Those for which the watchdog has a request to send, the most urgent of each class first.
    due: BTreeMap<(Class, Urgency, Time, u64), C>,
    /// When the watchdog will wake by itself. Most new deadlines are later, and need not wake it.
    wakes_at: Option<Instant>,
}

/// Renewals that can still succeed go first, so that overload loses only the overdue ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    Renewal,
    OverdueRenewal,
    Release,
}

impl Urgency {
    const HIGHEST: Self = Self::Renewal;
}

/// Where a claim in some state is kept.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Position {
    deadline: Option<Instant>,
    due: Option<(Class, Urgency, Instant)>,
}

pub(super) enum NextDeadline<C> {
    Reached(C),
    At(Instant),
    None,
}

impl Position {
    /// That of [`ClaimState::NEW`].
    pub(super) const NEW: Self = Self {
        deadline: None,
        due: None,
    };

    /// `None` once the claim has ended.
    pub(super) fn of(state: &ClaimState) -> Option<Self> {
        let due = state.due().map(|(due, backoff)| {
            let (class, urgency, time) = match due {
                Due::Renewal { valid_until, .. } => (Class::Renewal, Urgency::Renewal, valid_until),
                Due::OverdueRenewal { valid_until } => {
                    (Class::Renewal, Urgency::OverdueRenewal, valid_until)
                }
                Due::Release { since } => (Class::Release, Urgency::Release, since),
            };
            match backoff.has_failed() {
                true => (Class::Retry, urgency, time),
                false => (class, urgency, time),
            }
        });
        let deadline = state.deadline();
        (!matches!(state.phase, Phase::Ended(_))).then_some(Self { deadline, due })
    }

    pub(super) fn is_due(&self) -> bool {
        self.due.is_some()
    }
}

impl<C: Clone> Schedule<C> {
    pub(super) fn new(origin: Instant) -> Self {
        Self {
            origin,
            by_deadline: BTreeMap::new(),
            due: BTreeMap::new(),
            wakes_at: None,
        }
    }

    /// Says whether the watchdog must now wake earlier than it had planned.
    pub(super) fn insert(&mut self, number: u64, claim: &C, position: Position) -> bool {
        let deadline = position.deadline.map_or(NEVER, |it| self.time(it));
        self.by_deadline.insert((deadline, number), claim.clone());
        if let Some((class, urgency, time)) = position.due {
            (self.due).insert((class, urgency, self.time(time), number), claim.clone());
        }
        let is_earlier = |deadline| self.wakes_at.is_none_or(|wakes_at| deadline < wakes_at);
        let wakes_earlier = position.deadline.is_some_and(is_earlier);
        if wakes_earlier {
            self.wakes_at = position.deadline;
        }
        wakes_earlier
    }

    pub(super) fn remove(&mut self, number: u64, position: Position) {
        let deadline = position.deadline.map_or(NEVER, |it| self.time(it));
        self.by_deadline.remove(&(deadline, number));
        if let Some((class, urgency, time)) = position.due {
            self.due.remove(&(class, urgency, self.time(time), number));
        }
    }

    pub(super) fn claims(&self) -> impl Iterator<Item = &C> {
        self.by_deadline.values()
    }

    pub(super) fn first_due(&self, class: Class) -> Option<&C> {
        let (key, claim) = self.due.range((class, Urgency::HIGHEST, 0, 0)..).next()?;
        (key.0 == class).then_some(claim)
    }

    pub(super) fn next_deadline(&mut self, now: Instant) -> NextDeadline<C> {
        let deadline = match self.by_deadline.first_key_value() {
            None | Some((&(NEVER, _), _)) => None,
            Some((&(time, _), claim)) if time <= self.time(now) => {
                return NextDeadline::Reached(claim.clone());
            }
            Some((&(time, _), _)) => Some(self.origin + Duration::from_nanos(time)),
        };
        // A planned wake-up is kept even if its claim has gone, or each short hold would wake the thread.
        let planned = self.wakes_at.filter(|&time| time > now);
        self.wakes_at = planned.into_iter().chain(deadline).min();
        self.wakes_at.map_or(NextDeadline::None, NextDeadline::At)
    }

    fn time(&self, instant: Instant) -> Time {
        Time::try_from((instant - self.origin).as_nanos()).unwrap_or(NEVER)
    }
}

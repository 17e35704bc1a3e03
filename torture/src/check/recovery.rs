//! Whether, and how soon, everything works again once the faults are over.

use super::attempt::Attempt;
use super::{Breach, Finding, Recovery, Verdict};
use crate::Fault;
use crate::history::{Moment, Name, Terms};

/// The signs of life of each hot lock, and of each worker on it.
///
/// A lock works when it is granted or renewed. A worker also works when the store tells it to wait.
pub(super) struct Progress {
    terms: Terms,
    /// When each lock last worked.
    locks: Vec<Moment>,
    /// When the faults last ended.
    healed: Option<Moment>,
    /// The locks, and the workers on them, that have not worked since.
    idle: Vec<(usize, Option<usize>)>,
    is_overdue: bool,
    /// There is none while the run starts up.
    episode: Option<Recovery>,
}

impl Progress {
    pub(super) fn new(terms: Terms) -> Self {
        Self {
            terms,
            locks: vec![terms.start; terms.hot_names],
            healed: None,
            idle: Vec::new(),
            is_overdue: false,
            episode: None,
        }
    }

    pub(super) fn advance(&mut self, now: Moment, verdict: &mut Verdict) {
        if let (Some(episode), Some(&quietest)) = (&mut self.episode, self.locks.iter().min()) {
            episode.stall = episode.stall.max(now.since(quietest));
        }
        if self
            .healed
            .is_some_and(|then| now > then + self.terms.recovery_limit)
        {
            self.give_up(verdict);
        }
    }

    pub(super) fn fault_began(&mut self, fault: Fault) {
        let episode = self.episode.get_or_insert_default();
        if let Fault::Server(..) = fault {
            episode.server_fault = Some(fault);
        }
    }

    pub(super) fn healed(&mut self, now: Moment) {
        let workers = (0..self.terms.workers).map(Some).chain([None]);
        let on_lock = |lock| workers.clone().map(move |worker| (lock, worker));
        self.idle = (0..self.terms.hot_names).flat_map(on_lock).collect();
        (self.healed, self.is_overdue) = (Some(now), false);
    }

    /// The attempt has just been placed, granted or renewed.
    pub(super) fn note_life(&mut self, now: Moment, attempt: &Attempt, verdict: &mut Verdict) {
        let was_idle = !self.idle.is_empty();
        for &(name, _) in &attempt.names {
            let Name::Hot(lock) = name else { continue };
            self.idle
                .retain(|&it| it != (lock, Some(attempt.id.worker)));
            if attempt.hold.is_some() {
                self.locks[lock] = now;
                self.idle.retain(|&it| it != (lock, None));
            }
        }
        if let Some(then) = self.healed.filter(|_| was_idle && self.idle.is_empty()) {
            let time = now.since(then);
            verdict
                .recoveries
                .extend(self.episode.take().map(|it| Recovery { time, ..it }));
        }
    }

    pub(super) fn has_recovered(&self, healed: Moment) -> Option<bool> {
        (self.healed == Some(healed) && self.idle.is_empty()).then_some(!self.is_overdue)
    }

    /// Reports whatever is still idle.
    pub(super) fn give_up(&mut self, verdict: &mut Verdict) {
        let Some(healed) = self.healed.filter(|_| !self.idle.is_empty()) else {
            return;
        };
        let idle = self.idle.drain(..).map(|(lock, worker)| match worker {
            Some(worker) => format!("worker {worker} on {}", Name::Hot(lock)),
            None => format!("lock {}", Name::Hot(lock)),
        });
        let (idle, limit) = (Vec::from_iter(idle).join(", "), self.terms.recovery_limit);
        let detail = format!("still idle {limit:?} after the faults ended: {idle}");
        verdict.add(Finding::new(
            Breach::NoRecovery,
            healed,
            healed + limit,
            detail,
        ));
        self.is_overdue = true;
    }
}

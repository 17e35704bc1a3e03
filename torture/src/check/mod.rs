//! Judges a history, one record at a time. It knows nothing of any store, and uses no code of the
//! client's.
//!
//! It remembers the claims that are under way, the highest tokens of each name, and the faults.

mod attempt;
mod lock;
mod recovery;
mod verdict;

use std::collections::HashMap;

use self::attempt::{Attempt, Hold};
use self::lock::Lock;
use self::recovery::Progress;
use self::verdict::FaultSpan;
pub(crate) use self::verdict::Recovery;
pub use self::verdict::{Breach, Counts, Finding, Findings, Verdict};
use crate::history::{AttemptId, Event, Moment, Name, Record, Step, Terms, Uses};

/// Judges the records that it is given.
pub struct Checker {
    attempts: HashMap<AttemptId, Attempt>,
    locks: HashMap<Name, Lock>,
    uses: HashMap<usize, Uses>,
    progress: Progress,
    verdict: Verdict,
}

impl Checker {
    /// A checker that has seen nothing yet.
    pub fn new(terms: Terms) -> Self {
        Self {
            attempts: HashMap::new(),
            locks: HashMap::new(),
            uses: HashMap::new(),
            progress: Progress::new(terms),
            verdict: Verdict::new(terms),
        }
    }

    /// Takes the next record. They must come in order of time.
    pub fn note(&mut self, &Record { at, ref event }: &Record) {
        assert!(at >= self.verdict.end, "{event:?} came out of order");
        self.verdict.end = at;
        self.progress.advance(at, &mut self.verdict);
        match *event {
            Event::Step(id, ref step) => self.step(at, id, step),
            Event::Began(fault, loss) => {
                self.progress.fault_began(fault);
                let (began, ended) = (at, Moment::NEVER);
                let faults = &mut self.verdict.faults;
                faults.push(FaultSpan {
                    fault,
                    loss,
                    began,
                    ended,
                });
            }
            Event::Ended(fault) => {
                if let Some(span) = self.verdict.faults.iter_mut().rfind(|it| it.fault == fault) {
                    span.ended = at;
                }
            }
            Event::Healed => self.progress.healed(at),
            Event::Started { worker, uses } => {
                self.uses.insert(worker, uses);
                let ids = self.attempts.keys().filter(|id| id.worker == worker);
                for id in Vec::from_iter(ids.copied()) {
                    self.end(id, Moment::NEVER);
                }
            }
            Event::Crashed { worker, ref status } => {
                self.found(
                    Breach::Failure,
                    format!("worker {worker} ended with {status}"),
                );
            }
            Event::MoveFinished | Event::Tick => {}
        }
    }

    /// What it has found so far.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// What it has found, if the history ends here.
    pub fn finish(&mut self) -> Verdict {
        self.progress.give_up(&mut self.verdict);
        self.verdict.clone()
    }

    /// How many attempts, holders and waiters it remembers.
    pub fn claims_in_memory(&self) -> usize {
        self.attempts.len() + self.locks.values().map(Lock::claims).sum::<usize>()
    }

    /// Whether everything has worked again since the faults ended at `healed`. `None` until that
    /// is known.
    pub(crate) fn has_recovered(&self, healed: Moment) -> Option<bool> {
        self.progress.has_recovered(healed)
    }

    fn step(&mut self, at: Moment, id: AttemptId, step: &Step) {
        let counts = &mut self.verdict.counts;
        match *step {
            Step::Asked {
                ref names,
                mode,
                min_hold,
            } => {
                let floor = |name| self.locks.get(&name)?.highest_token_against(mode);
                let attempt = Attempt {
                    id,
                    names: names.iter().map(|&name| (name, floor(name))).collect(),
                    mode,
                    min_hold,
                    uses: self.uses.get(&id.worker).copied().unwrap_or_default(),
                    asked: at,
                    left: Vec::new(),
                    hold: None,
                };
                self.attempts.insert(id, attempt);
            }
            Step::Wrote {
                accepted: false, ..
            } => counts.refused_writes += 1,
            // Each accepted write adds one to what its holder read, so the values must count up.
            Step::Wrote { name, value, .. } => {
                counts.accepted_writes += 1;
                let lock = self.locks.entry(name).or_default();
                let before = std::mem::replace(&mut lock.counter, value);
                if value != before + 1 {
                    let detail = format!("{id} wrote {value} over {before} in {name}");
                    self.found(Breach::LostUpdate, detail);
                }
            }
            Step::Failed { ref reason } => {
                self.found(Breach::Failure, format!("{id}: {reason}"));
                if self.attempts.get(&id).is_some_and(|it| it.hold.is_none()) {
                    self.end(id, at);
                }
            }
            Step::Busy | Step::GaveUp { .. } => {
                counts.given_up += 1;
                if let (Some(name @ Name::Unused(..)), Step::Busy) = (self.end(id, at), step) {
                    let detail =
                        format!("{id} found {name} busy, and nobody else ever asked for it");
                    self.found(Breach::FalseConflict, detail);
                }
            }
            Step::Releasing => _ = self.end(id, at),
            _ => self.step_under_way(at, id, step),
        }
    }

    fn step_under_way(&mut self, at: Moment, id: AttemptId, step: &Step) {
        let Self {
            locks,
            progress,
            verdict,
            ..
        } = self;
        // A claim can leave the store after its call has returned.
        let Some(attempt) = self.attempts.get_mut(&id) else {
            return;
        };
        match *step {
            Step::Placed { name, token, until } if !attempt.left.contains(&name) => {
                locks
                    .entry(name)
                    .or_default()
                    .place(attempt, token, at..until);
                if until > at {
                    progress.note_life(at, attempt, verdict);
                }
            }
            Step::Leaving { name } if attempt.hold.is_none() => {
                attempt.left.push(name);
                locks.entry(name).or_default().leave(id);
            }
            Step::Granted { ref tokens, until } => {
                attempt.hold = Some(Hold::new(tokens[0], at..until));
                verdict.counts.grants += 1;
                verdict.counts.hot_grants += u64::from(matches!(attempt.name(), Name::Hot(_)));
                for (&(name, floor), &token) in attempt.names.iter().zip(tokens) {
                    let lock = locks.entry(name).or_default();
                    lock.grant(name, attempt, (token, floor), at..until, verdict);
                }
                if until > at {
                    progress.note_life(at, attempt, verdict);
                }
            }
            Step::Extended { until } => {
                attempt.check_word(at, step, verdict);
                for (name, _) in &attempt.names {
                    locks.entry(*name).or_default().extend(id, until, verdict);
                }
                progress.note_life(at, attempt, verdict);
            }
            Step::Evicting => {
                attempt.check_word(at, step, verdict);
                for (name, _) in &attempt.names {
                    locks.entry(*name).or_default().close(id, at);
                }
            }
            _ => attempt.check_word(at, step, verdict),
        }
    }

    /// Forgets an attempt, and gives its first name. If its process was killed, `at` is never, and
    /// its claims last for as long as the store promised.
    fn end(&mut self, id: AttemptId, at: Moment) -> Option<Name> {
        let attempt = self.attempts.remove(&id)?;
        for &(name, _) in &attempt.names {
            if let Name::Unused(..) = name {
                self.locks.remove(&name);
            } else if let Some(lock) = self.locks.get_mut(&name) {
                lock.close(id, at);
            }
            if let (Name::Hot(number), Some(hold)) = (name, &attempt.hold) {
                let span = hold.valid.start..hold.valid.end.min(hold.evicting).min(at);
                self.verdict
                    .add_hold((number, id.worker, attempt.mode), span);
            }
        }
        Some(attempt.name())
    }

    fn found(&mut self, breach: Breach, detail: String) {
        let now = self.verdict.end;
        self.verdict.add(Finding::new(breach, now, now, detail));
    }
}

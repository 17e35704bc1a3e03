//! One lock: exclusion, the order of tokens, and fairness.

use std::ops::Range;

use super::attempt::{Attempt, Highest};
use super::{Breach, Finding, Verdict};
use crate::history::{AttemptId, Mode, Moment, Name, Uses};

#[derive(Default)]
pub(super) struct Lock {
    holders: Vec<Holder>,
    waiters: Vec<Waiter>,
    /// For each mode that has been granted.
    highest: Vec<(Mode, Highest)>,
    /// The last value that the register accepted.
    pub(super) counter: u64,
}

struct Holder {
    id: AttemptId,
    mode: Mode,
    token: i64,
    /// While the guard said that it was valid, and had not been given up. This runs on after its
    /// process was paused or killed.
    valid_until: Moment,
    /// The end of its minimum hold.
    kept_until: Moment,
    /// Whether its guard can still report a renewal.
    is_open: bool,
    /// A conflicting grant from after `valid_until`. A guard that has been invalid stays so, and
    /// so a later renewal shows that the two overlapped.
    successor: Option<AttemptId>,
}

impl Holder {
    fn end(&self) -> Moment {
        self.valid_until.max(self.kept_until)
    }
}

struct Waiter {
    id: AttemptId,
    mode: Mode,
    uses: Uses,
    asked: Moment,
    token: Option<i64>,
    /// From when to when it is sure to be in the queue.
    placed: Range<Moment>,
}

impl Lock {
    pub(super) fn claims(&self) -> usize {
        self.holders.len() + self.waiters.len()
    }

    pub(super) fn highest_token_against(&self, mode: Mode) -> Highest {
        let conflicting = self.highest.iter().filter(|it| it.0.conflicts_with(mode));
        conflicting.map(|it| it.1).max()?
    }

    /// A new token is a new place, and so is one that was confirmed too late.
    pub(super) fn place(&mut self, attempt: &Attempt, token: Option<i64>, placed: Range<Moment>) {
        let Attempt {
            id,
            mode,
            uses,
            asked,
            ..
        } = *attempt;
        self.waiters
            .retain(|it| it.placed.end >= placed.start && (it.id != id || it.token == token));
        match self.waiters.iter_mut().find(|it| it.id == id) {
            Some(waiter) => waiter.placed.end = waiter.placed.end.max(placed.end),
            None => self.waiters.push(Waiter {
                id,
                mode,
                uses,
                asked,
                token,
                placed,
            }),
        }
    }

    pub(super) fn leave(&mut self, id: AttemptId) {
        self.waiters.retain(|waiter| waiter.id != id);
    }

    /// `floor` is the highest conflicting token from before the call began. `valid` is empty if
    /// the guard was lost when it was first read.
    pub(super) fn grant(
        &mut self,
        name: Name,
        attempt: &Attempt,
        (token, floor): (i64, Highest),
        valid: Range<Moment>,
        verdict: &mut Verdict,
    ) {
        let (id, mode, now) = (attempt.id, attempt.mode, valid.start);
        let holder = Holder {
            id,
            mode,
            token,
            valid_until: valid.end,
            kept_until: attempt.kept_until(),
            is_open: true,
            successor: None,
        };
        if holder.end() > now {
            self.check_exclusion(name, &holder, now, verdict);
        }
        self.holders.push(holder);

        // A guard that was never seen valid may have been granted at any time during the call.
        let floor = match valid.is_empty() {
            true => floor,
            false => self.highest_token_against(mode),
        };
        if let Some((before, other)) = floor.filter(|(before, _)| *before >= token) {
            let detail = format!("{id} got {name} with token {token}, after {other} with {before}");
            verdict.add(Finding::new(Breach::TokenOrder, now, now, detail));
        }
        match self.highest.iter_mut().find(|it| it.0 == mode) {
            Some((_, highest)) => *highest = Some((token, id)).max(*highest),
            None => self.highest.push((mode, Some((token, id)))),
        }

        self.leave(id);
        self.check_fairness(name, attempt, now, verdict);
    }

    fn check_exclusion(&mut self, name: Name, new: &Holder, now: Moment, verdict: &mut Verdict) {
        self.holders.retain(|it| it.is_open || it.end() > now);
        for lapsed in self.holders.iter_mut().filter(|it| it.end() <= now) {
            if lapsed.mode.conflicts_with(new.mode) {
                lapsed.successor = Some(new.id);
            }
        }
        let inside = || self.holders.iter().filter(|it| it.end() > now);
        let is_full = matches!(new.mode, Mode::Permits(n) if inside().count() >= n as usize);
        if is_full || inside().any(|it| it.mode.conflicts_with(new.mode)) {
            let describe = |it: &Holder| {
                let left = it.end().since(now);
                format!(
                    "{} as {:?} with token {} for {left:?}",
                    it.id, it.mode, it.token
                )
            };
            let others = Vec::from_iter(inside().take(4).map(describe)).join(" and ");
            let detail = format!("{name} went to {}, while held by {others}", describe(new));
            verdict.add(Finding::new(Breach::Overlap, now, now, detail));
        }
    }

    /// Finds those that were known to wait before the winner began, and still have their places.
    fn check_fairness(&mut self, name: Name, winner: &Attempt, now: Moment, verdict: &mut Verdict) {
        self.waiters.retain(|waiter| {
            let is_overtaken = waiter.placed.start < winner.asked
                && now < waiter.placed.end
                && waiter.mode.conflicts_with(winner.mode)
                // Its place may be in the old store, which the winner does not use.
                && (waiter.uses, winner.uses) != (Uses::Both, Uses::New);
            if is_overtaken {
                let detail = format!("{} got {name} ahead of {}", winner.id, waiter.id);
                verdict.add(Finding::new(Breach::Overtaken, waiter.asked, now, detail));
            }
            !is_overtaken
        });
    }

    pub(super) fn extend(&mut self, id: AttemptId, until: Moment, verdict: &mut Verdict) {
        for holder in self
            .holders
            .iter_mut()
            .filter(|it| it.id == id && it.is_open)
        {
            holder.valid_until = holder.valid_until.max(until);
            if let Some(other) = holder.successor.take() {
                let detail = format!("{id} still held when {other} was granted");
                verdict.add(Finding::new(
                    Breach::Overlap,
                    verdict.end,
                    verdict.end,
                    detail,
                ));
            }
        }
    }

    /// The attempt's hold and its place end by `at`, and it reports nothing more.
    pub(super) fn close(&mut self, id: AttemptId, at: Moment) {
        for holder in self.holders.iter_mut().filter(|it| it.id == id) {
            (holder.valid_until, holder.is_open) = (holder.valid_until.min(at), false);
        }
        for waiter in self.waiters.iter_mut().filter(|it| it.id == id) {
            waiter.placed.end = waiter.placed.end.min(at);
        }
    }
}

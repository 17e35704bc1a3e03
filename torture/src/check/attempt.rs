//! An attempt that is under way, and guards that do not keep their word.

use std::ops::Range;
use std::time::Duration;

use super::{Breach, Finding, Verdict};
use crate::history::{AttemptId, Mode, Moment, Name, Step, Uses};

/// The highest token that was granted, and to whom.
pub(super) type Highest = Option<(i64, AttemptId)>;

pub(super) struct Attempt {
    pub(super) id: AttemptId,
    /// Each with the highest conflicting token from before the call began.
    pub(super) names: Vec<(Name, Highest)>,
    pub(super) mode: Mode,
    pub(super) min_hold: Duration,
    pub(super) uses: Uses,
    pub(super) asked: Moment,
    /// The names whose queues it has asked to leave.
    pub(super) left: Vec<Name>,
    pub(super) hold: Option<Hold>,
}

pub(super) struct Hold {
    token: i64,
    /// To the latest time that the guard has said it is valid until.
    pub(super) valid: Range<Moment>,
    pub(super) evicting: Moment,
    /// No renewal from before its eviction can have made it valid past this.
    at_most_until: Moment,
}

impl Hold {
    pub(super) fn new(token: i64, valid: Range<Moment>) -> Self {
        Self {
            token,
            valid,
            evicting: Moment::NEVER,
            at_most_until: Moment::NEVER,
        }
    }
}

impl Attempt {
    pub(super) fn name(&self) -> Name {
        self.names[0].0
    }

    /// Until when its minimum hold keeps others out. The grant came after the call began, and the
    /// margin is for the store's clock.
    pub(super) fn kept_until(&self) -> Moment {
        let kept = self.min_hold.mul_f64(0.99);
        self.asked + kept.saturating_sub(Duration::from_millis(10))
    }

    /// What a step of a hold shows by itself.
    pub(super) fn check_word(&mut self, at: Moment, step: &Step, verdict: &mut Verdict) {
        let (id, name) = (self.id, self.name());
        let Some(hold) = &mut self.hold else { return };
        match *step {
            Step::Reentered { token } => {
                verdict.counts.reentries += 1;
                if token != hold.token {
                    let detail = format!("{id} re-entered with token {token}, not {}", hold.token);
                    verdict.add(Finding::new(Breach::TokenOrder, at, at, detail));
                }
            }
            Step::Lost { ref reason } => {
                verdict.counts.lost += 1;
                if at < hold.valid.end && at < hold.evicting {
                    let detail = format!("{id} had {:?} left: {reason}", hold.valid.end.since(at));
                    verdict.add(Finding::new(Breach::LostEarly, self.asked, at, detail));
                }
            }
            Step::Evicting => hold.evicting = at,
            Step::Evicted { at_most_until } => {
                verdict.counts.evictions += 1;
                hold.at_most_until = at_most_until;
            }
            Step::Extended { until } => {
                hold.valid.end = hold.valid.end.max(until);
                if until > hold.at_most_until {
                    hold.at_most_until = Moment::NEVER;
                    let detail = format!("{id} renewed {name} after its eviction");
                    verdict.add(Finding::new(Breach::Revived, hold.evicting, at, detail));
                }
            }
            _ => {}
        }
    }
}

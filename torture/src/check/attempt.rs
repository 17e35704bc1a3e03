//! Gathers the steps of each attempt.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use crate::history::{AttemptId, Event, History, Mode, Moment, Step};

pub(crate) struct Attempt<'a> {
    pub(crate) id: AttemptId,
    pub(crate) names: Vec<&'a str>,
    pub(crate) mode: Mode,
    pub(super) asked: Moment,
    pub(super) steps: Vec<(Moment, &'a Step)>,
    pub(crate) grant: Option<Grant<'a>>,
    min_hold: Duration,
}

pub(crate) struct Grant<'a> {
    pub(super) tokens: &'a [i64],
    /// While the guard said that it was valid, and had not been given up. This runs on after its
    /// process was paused or killed, and is empty if the guard was lost when it was first read.
    pub(crate) valid: Range<Moment>,
    /// The latest time that the guard said it was valid until.
    pub(super) promised: Moment,
}

impl<'a> Attempt<'a> {
    /// When the first step of this kind came.
    pub(super) fn first(&self, is_wanted: impl Fn(&Step) -> bool) -> Moment {
        let found = self.steps.iter().find(|(_, step)| is_wanted(step));
        found.map_or(Moment::NEVER, |(at, _)| *at)
    }

    pub(super) fn token(&self, name: &str) -> Option<i64> {
        let index = self.names.iter().position(|own| *own == name)?;
        Some(self.grant.as_ref()?.tokens[index])
    }

    /// While it kept others out: the guard's validity, and then the rest of its minimum hold.
    pub(crate) fn taken(&self) -> Option<Range<Moment>> {
        let valid = &self.grant.as_ref()?.valid;
        // The grant came after the call began. The margin is for the store's clock.
        let kept = self
            .min_hold
            .mul_f64(0.99)
            .saturating_sub(Duration::from_millis(10));
        let taken = valid.start..valid.end.max(self.asked + kept);
        (!taken.is_empty()).then_some(taken)
    }

    fn find_grant(&self) -> Option<Grant<'a>> {
        let (start, tokens) = self.steps.iter().find_map(|&(at, step)| match step {
            Step::Granted { tokens, .. } => Some((at, tokens)),
            _ => None,
        })?;
        let claims = self.steps.iter().filter_map(|(_, step)| match step {
            Step::Granted { until, .. } | Step::Extended { until } => Some(*until),
            _ => None,
        });
        let promised = claims.max()?;
        let given_up = self.first(|step| matches!(step, Step::Releasing | Step::Evicting));
        Some(Grant {
            tokens,
            valid: start..promised.min(given_up),
            promised,
        })
    }
}

pub(crate) fn attempts(history: &History) -> Vec<Attempt<'_>> {
    let mut attempts = BTreeMap::new();
    for record in &history.records {
        let Event::Step(id, step) = &record.event else {
            continue;
        };
        if let Step::Asked {
            names,
            mode,
            min_hold,
        } = step
        {
            let attempt = Attempt {
                id: *id,
                names: names.iter().map(String::as_str).collect(),
                mode: *mode,
                asked: record.at,
                steps: Vec::new(),
                grant: None,
                min_hold: *min_hold,
            };
            attempts.insert(*id, attempt);
        } else {
            let attempt = attempts.get_mut(id).expect("an attempt begins by asking");
            attempt.steps.push((record.at, step));
        }
    }
    let mut attempts: Vec<_> = attempts.into_values().collect();
    for attempt in &mut attempts {
        attempt.grant = attempt.find_grant();
    }
    attempts
}

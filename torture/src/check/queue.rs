//! Fairness, and conflicts that should not exist.

use super::{Attempt, Breach, Finding};
use crate::history::{Moment, Step};

/// Finds a claim that began after another was known to wait, and was granted while the store's
/// word still kept that one's place.
pub(super) fn overtakings(name: &str, attempts: &[&Attempt]) -> Vec<Finding> {
    let mut granted: Vec<(Moment, &Attempt)> = (attempts.iter())
        .filter_map(|&attempt| Some((attempt.grant.as_ref()?.valid.start, attempt)))
        .collect();
    granted.sort_by_key(|(at, _)| *at);

    let overtaking = |waiter: &&Attempt| {
        places(name, waiter).into_iter().find_map(|(from, until)| {
            let later = &granted[granted.partition_point(|(at, _)| *at <= from)..];
            let (at, winner) = (later.iter().take_while(|(at, _)| *at < until))
                .find(|(_, other)| other.asked > from && other.mode.conflicts_with(waiter.mode))?;
            let detail = format!("{} got {name} ahead of {}", winner.id, waiter.id);
            Some(Finding::new(Breach::Overtaken, waiter.asked, *at, detail))
        })
    };
    attempts.iter().filter_map(overtaking).collect()
}

/// From when to when the attempt was sure to be in the queue. A new token is a new place.
fn places(name: &str, attempt: &Attempt) -> Vec<(Moment, Moment)> {
    let left = attempt.first(|step| match step {
        Step::Leaving { name: leaving } => leaving == name,
        Step::GaveUp { .. } | Step::Granted { .. } => true,
        _ => false,
    });
    let mut places: Vec<(Moment, Moment)> = Vec::new();
    let mut last_token = None;
    for &(at, step) in &attempt.steps {
        if let Step::Placed {
            name: placed,
            token,
            until,
        } = step
            && placed == name
        {
            let until = left.min(*until);
            match places.last_mut() {
                Some((_, end)) if last_token == Some(token) && at <= *end => *end = until.max(*end),
                _ => places.push((at, until)),
            }
            last_token = Some(token);
        }
    }
    places
}

pub(super) fn false_conflict(name: &str, attempts: &[&Attempt]) -> Option<Finding> {
    let [only] = attempts else { return None };
    let at = only.first(|step| matches!(step, Step::Busy));
    let detail = format!(
        "{} found {name} busy, and nobody else ever asked for it",
        only.id
    );
    (at != Moment::NEVER).then(|| Finding::new(Breach::FalseConflict, only.asked, at, detail))
}

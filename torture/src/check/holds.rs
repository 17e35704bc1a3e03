//! Exclusion, the order of tokens, and guards that do not keep their word.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Attempt, Breach, Finding};
use crate::history::{Mode, Moment, Step};

pub(super) fn overlaps(name: &str, attempts: &[&Attempt]) -> Vec<Finding> {
    let mut holds: Vec<(Range<Moment>, &Attempt)> = attempts
        .iter()
        .filter_map(|&attempt| Some((attempt.taken()?, attempt)))
        .collect();
    holds.sort_by_key(|(taken, _)| taken.start);

    let mut findings = Vec::new();
    let mut inside: Vec<(Moment, &Attempt)> = Vec::new();
    for (taken, newcomer) in holds {
        inside.retain(|(end, _)| *end > taken.start);
        let full = matches!(newcomer.mode, Mode::Permits(n) if inside.len() >= n as usize);
        if full
            || inside
                .iter()
                .any(|(_, other)| other.mode.conflicts_with(newcomer.mode))
        {
            let others = inside.iter().map(|(end, other)| {
                format!(
                    "{} as {:?} for {:?} more",
                    other.id,
                    other.mode,
                    end.since(taken.start)
                )
            });
            let others = others.collect::<Vec<_>>().join(" and ");
            let (id, mode) = (newcomer.id, newcomer.mode);
            let detail = format!("{id} got {name} as {mode:?}, held by {others}");
            findings.push(Finding::new(
                Breach::Overlap,
                taken.start,
                taken.start,
                detail,
            ));
        }
        inside.push((taken.end, newcomer));
    }
    findings
}

/// A grant comes after another if that one was returned before this one was seen to be valid, or,
/// where it was never seen valid, before it was asked for.
pub(super) fn token_order(name: &str, attempts: &[&Attempt]) -> Vec<Finding> {
    let mut grants: Vec<_> = (attempts.iter())
        .filter_map(|&attempt| {
            Some((
                &attempt.grant.as_ref()?.valid,
                attempt.token(name)?,
                attempt,
            ))
        })
        .collect();
    grants.sort_by_key(|(valid, ..)| valid.start);
    let mut earlier = grants.clone().into_iter().peekable();
    let not_before = |valid: &Range<Moment>, attempt: &Attempt| match valid.is_empty() {
        true => attempt.asked,
        false => valid.start,
    };
    grants.sort_by_key(|(valid, _, attempt)| not_before(valid, attempt));

    let mut findings = Vec::new();
    let mut highest = BTreeMap::new();
    for (valid, token, attempt) in grants {
        let at = not_before(valid, attempt);
        while let Some((_, token, attempt)) = earlier.next_if(|(valid, ..)| valid.start < at) {
            let known = highest.entry(attempt.mode).or_insert((token, attempt.id));
            *known = (token, attempt.id).max(*known);
        }
        let conflicting = highest
            .iter()
            .filter(|(mode, _)| mode.conflicts_with(attempt.mode));
        if let Some((before, other)) = conflicting.map(|(_, known)| *known).max()
            && before >= token
        {
            let id = attempt.id;
            let detail = format!("{id} got {name} with token {token}, after {other} with {before}");
            findings.push(Finding::new(Breach::TokenOrder, at, valid.start, detail));
        }
    }
    findings
}

/// What one hold shows by itself.
pub(super) fn broken_words(attempt: &Attempt) -> Vec<Finding> {
    let Some(grant) = &attempt.grant else {
        return Vec::new();
    };
    let (id, evicting) = (
        attempt.id,
        attempt.first(|step| matches!(step, Step::Evicting)),
    );
    let findings = attempt.steps.iter().filter_map(|&(at, step)| match step {
        Step::Reentered { token } if *token != grant.tokens[0] => {
            let detail = format!(
                "{id} re-entered with token {token}, not {}",
                grant.tokens[0]
            );
            Some(Finding::new(Breach::TokenOrder, at, at, detail))
        }
        Step::Lost { reason } if at < grant.promised && at < evicting => {
            let detail = format!("{id} had {:?} left: {reason}", grant.promised.since(at));
            Some(Finding::new(Breach::LostEarly, attempt.asked, at, detail))
        }
        Step::Evicted { at_most_until } if grant.promised > *at_most_until => {
            let renewed =
                |step: &Step| matches!(step, Step::Extended { until } if until > at_most_until);
            let detail = format!("{id} renewed {} after its eviction", attempt.names[0]);
            Some(Finding::new(
                Breach::Revived,
                evicting,
                attempt.first(renewed),
                detail,
            ))
        }
        _ => None,
    });
    findings.collect()
}

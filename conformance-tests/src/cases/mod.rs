//! The one list of cases, by topic. Long cases come first in a topic, so that a run ends sooner.

#[cfg(feature = "harness")]
mod crashes;
mod exclusion;
mod fairness;
mod hold_bounds;
mod leases;
mod model;
mod modes;
mod names;
mod operate;
mod reentrancy;
mod release;
mod requests;
mod several;
mod tokens;
mod watchdog;

use crate::case::Case;

const TOPICS: &[&[Case]] = &[
    exclusion::CASES,
    watchdog::CASES,
    leases::CASES,
    reentrancy::CASES,
    tokens::CASES,
    #[cfg(feature = "harness")]
    crashes::CASES,
    operate::CASES,
    several::CASES,
    hold_bounds::CASES,
    modes::CASES,
    fairness::CASES,
    requests::CASES,
    release::CASES,
    names::CASES,
    model::CASES,
];

pub(crate) fn all() -> impl Iterator<Item = &'static Case> {
    TOPICS.iter().copied().flatten()
}

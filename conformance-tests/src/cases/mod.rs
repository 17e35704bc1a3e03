//! The one list of cases, by topic. Long cases come first in a topic, so that a run ends sooner.

mod access;
mod costs;
#[cfg(feature = "harness")]
mod crashes;
mod exclusion;
mod fairness;
mod hold_bounds;
mod interruptions;
mod leases;
mod marker;
mod model;
mod modes;
mod names;
mod operate;
mod outages;
mod overload;
mod reentrancy;
mod release;
mod requests;
mod servers;
mod several;
#[cfg(feature = "harness")]
mod ticket_processes;
mod tickets;
mod tokens;
mod watchdog;
mod watching;

use crate::case::Case;

const TOPICS: &[&[Case]] = &[
    costs::CASES,
    exclusion::CASES,
    watchdog::CASES,
    outages::CASES,
    overload::CASES,
    interruptions::CASES,
    access::CASES,
    servers::CASES,
    leases::CASES,
    reentrancy::CASES,
    tokens::CASES,
    #[cfg(feature = "harness")]
    crashes::CASES,
    #[cfg(feature = "harness")]
    ticket_processes::CASES,
    tickets::CASES,
    watching::CASES,
    operate::CASES,
    several::CASES,
    hold_bounds::CASES,
    modes::CASES,
    fairness::CASES,
    requests::CASES,
    release::CASES,
    names::CASES,
    marker::CASES,
    model::CASES,
];

pub(crate) fn all() -> impl Iterator<Item = &'static Case> {
    TOPICS.iter().copied().flatten()
}

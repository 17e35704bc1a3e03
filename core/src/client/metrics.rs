//! The metrics, which cost nothing without the `metrics` feature. No label holds a lock's name.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables, dead_code))]

use std::time::Duration;

/// The label that the user chose with [`Lock::metrics_group`](crate::Lock::metrics_group).
pub(super) type Group = Option<&'static str>;

type Label = (&'static str, &'static str);

/// A metric's name and description.
#[derive(Clone, Copy)]
pub(super) struct Metric(&'static str, &'static str);

pub(super) const WAIT_SECONDS: Metric = Metric(
    "distlock_wait_seconds",
    "How long acquisitions took, by outcome",
);
pub(super) const HOLD_SECONDS: Metric = Metric("distlock_hold_seconds", "How long locks were held");
pub(super) const HELD_LOCKS: Metric = Metric("distlock_held_locks", "Locks that are held now");
pub(super) const WAITERS: Metric = Metric(
    "distlock_waiters",
    "Acquisitions that are waiting now, for a lock or for the store",
);
pub(super) const RENEWALS: Metric = Metric("distlock_renewals_total", "Leases that were renewed");
pub(super) const LOSSES: Metric = Metric(
    "distlock_losses_total",
    "Locks that were lost before their release, by cause",
);
pub(super) const ERRORS: Metric = Metric(
    "distlock_errors_total",
    "Tries of a request to the store that failed, by kind",
);
pub(super) const SHED: Metric = Metric(
    "distlock_shed_total",
    "Calls that failed because the client held their request back, by cause",
);

/// Tells the recorder what each metric means.
pub(super) fn describe() {
    #[cfg(feature = "metrics")]
    {
        use metrics::Unit;
        for Metric(name, description) in [WAIT_SECONDS, HOLD_SECONDS] {
            metrics::describe_histogram!(name, Unit::Seconds, description);
        }
        for Metric(name, description) in [HELD_LOCKS, WAITERS] {
            metrics::describe_gauge!(name, Unit::Count, description);
        }
        for Metric(name, description) in [RENEWALS, LOSSES, ERRORS, SHED] {
            metrics::describe_counter!(name, Unit::Count, description);
        }
    }
}

impl Metric {
    pub(super) fn count(self, label: Option<Label>, group: Group) {
        #[cfg(feature = "metrics")]
        metrics::counter!(self.0, labels(label, group)).increment(1);
    }

    pub(super) fn record(self, time: Duration, label: Option<Label>, group: Group) {
        #[cfg(feature = "metrics")]
        metrics::histogram!(self.0, labels(label, group)).record(time);
    }

    pub(super) fn gauge(self, group: Group) -> Gauge {
        Gauge {
            #[cfg(feature = "metrics")]
            handle: metrics::gauge!(self.0, labels(None, group)),
        }
    }
}

#[cfg(feature = "metrics")]
fn labels(label: Option<Label>, group: Group) -> Vec<metrics::Label> {
    (label.into_iter().chain(group.map(|group| ("group", group))))
        .map(|(key, value)| metrics::Label::from_static_parts(key, value))
        .collect()
}

/// Kept from a rise to its fall, so that both reach the same recorder.
pub(super) struct Gauge {
    #[cfg(feature = "metrics")]
    handle: metrics::Gauge,
}

impl Gauge {
    pub(super) fn increment(&self) {
        #[cfg(feature = "metrics")]
        self.handle.increment(1);
    }

    pub(super) fn decrement(&self) {
        #[cfg(feature = "metrics")]
        self.handle.decrement(1);
    }
}

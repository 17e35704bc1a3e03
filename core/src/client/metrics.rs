//! The metrics, which cost nothing without the `metrics` feature. No label holds a lock's name.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables, dead_code))]

use std::time::Duration;

#[cfg(feature = "metrics")]
use metrics::{Key, Level, Metadata, Recorder, Unit};

/// The label that the user chose with [`Lock::metrics_group`](crate::Lock::metrics_group).
pub(super) type Group = Option<&'static str>;

type Label = (&'static str, &'static str);

pub(super) struct Metric {
    name: &'static str,
    description: &'static str,
    /// Made once, as most calls have no label.
    #[cfg(feature = "metrics")]
    unlabelled: Key,
}

#[cfg(feature = "metrics")]
static METADATA: Metadata<'_> = Metadata::new(module_path!(), Level::INFO, Some(module_path!()));

pub(super) static WAIT_SECONDS: Metric = Metric::new(
    "distlock_wait_seconds",
    "How long acquisitions took, by outcome",
);
pub(super) static HOLD_SECONDS: Metric =
    Metric::new("distlock_hold_seconds", "How long locks were held");
pub(super) static HELD_LOCKS: Metric =
    Metric::new("distlock_held_locks", "Locks that are held now");
pub(super) static WAITERS: Metric = Metric::new(
    "distlock_waiters",
    "Acquisitions that are waiting now, for a lock or for the store",
);
pub(super) static RENEWALS: Metric =
    Metric::new("distlock_renewals_total", "Leases that were renewed");
pub(super) static LOSSES: Metric = Metric::new(
    "distlock_losses_total",
    "Locks that were lost before their release, by cause",
);
pub(super) static ERRORS: Metric = Metric::new(
    "distlock_errors_total",
    "Tries of a request to the store that failed, by kind",
);
pub(super) static SHED: Metric = Metric::new(
    "distlock_shed_total",
    "Calls that failed because the client held their request back, by cause",
);

/// Tells the recorder what each metric means.
pub(super) fn describe() {
    #[cfg(feature = "metrics")]
    {
        for metric in [&WAIT_SECONDS, &HOLD_SECONDS] {
            metrics::describe_histogram!(metric.name, Unit::Seconds, metric.description);
        }
        for metric in [&HELD_LOCKS, &WAITERS] {
            metrics::describe_gauge!(metric.name, Unit::Count, metric.description);
        }
        for metric in [&RENEWALS, &LOSSES, &ERRORS, &SHED] {
            metrics::describe_counter!(metric.name, Unit::Count, metric.description);
        }
    }
}

impl Metric {
    const fn new(name: &'static str, description: &'static str) -> Self {
        Self {
            name,
            description,
            #[cfg(feature = "metrics")]
            unlabelled: Key::from_static_name(name),
        }
    }

    pub(super) fn count(&self, label: Option<Label>, group: Group) {
        #[cfg(feature = "metrics")]
        (self.series(label, group, |to, key| to.register_counter(key, &METADATA))).increment(1);
    }

    pub(super) fn record(&self, time: Duration, label: Option<Label>, group: Group) {
        #[cfg(feature = "metrics")]
        (self.series(label, group, |to, key| {
            to.register_histogram(key, &METADATA)
        }))
        .record(time);
    }

    pub(super) fn gauge(&self, group: Group) -> Gauge {
        Gauge {
            #[cfg(feature = "metrics")]
            handle: self.series(None, group, |to, key| to.register_gauge(key, &METADATA)),
        }
    }

    #[cfg(feature = "metrics")]
    fn series<T>(
        &self,
        label: Option<Label>,
        group: Group,
        register: impl FnOnce(&dyn Recorder, &Key) -> T,
    ) -> T {
        let labels: Vec<_> = (label.into_iter().chain(group.map(|group| ("group", group))))
            .map(|(key, value)| metrics::Label::from_static_parts(key, value))
            .collect();
        metrics::with_recorder(|recorder| match labels.is_empty() {
            true => register(recorder, &self.unlabelled),
            false => register(recorder, &Key::from_parts(self.name, labels)),
        })
    }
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

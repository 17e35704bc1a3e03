//! The options of one acquisition, and the checks on them.

use std::sync::Arc;
use std::time::Duration;

use super::metrics::Group;
use super::shared::Shared;
use super::timing::{drift_margin, whole_millis};
use crate::backend::Claim;
use crate::name::check_text;
use crate::{Error, Limits, Mode, Name, Result};

const DEFAULT_TTL: Duration = Duration::from_secs(30);

/// A shorter lease could be over before a slow store's grant arrives.
const MIN_SHORTENED_LEASE: Duration = Duration::from_secs(1);

/// As the user gave them.
#[derive(Clone, Debug, Default)]
pub(super) struct Options {
    pub(super) wait: Option<Duration>,
    pub(super) ttl: Option<Duration>,
    pub(super) lease: Option<Duration>,
    pub(super) shared: bool,
    pub(super) permits: Option<u32>,
    pub(super) at_least: Duration,
    pub(super) at_most: Option<Duration>,
    pub(super) label: Option<Arc<str>>,
    pub(super) group: Group,
}

/// Checked against each other and against the store's limits.
pub(super) struct CheckedOptions {
    pub(super) mode: Mode,
    pub(super) fixed: bool,
    pub(super) max_hold: Option<Duration>,
    pub(super) min_hold: Duration,
    pub(super) group: Group,
    asked_fixed: bool,
    lease: Duration,
    label: Arc<str>,
}

impl CheckedOptions {
    pub(super) fn check(options: &Options, shared: &Shared) -> Result<Self> {
        let (mode, lease) = (options.mode()?, options.lease()?);
        let limits = shared.claims.limits();
        options.check_hold_bounds()?;
        if let Some(label) = &options.label {
            check_text("label", label, Claim::MAX_LABEL_BYTES)?;
        }
        if mode != Mode::Exclusive && !limits.all_modes {
            return Err(Error::unsupported("this store has exclusive locks only"));
        }
        if !options.at_least.is_zero() && !limits.min_hold {
            return Err(Error::unsupported(
                "this store cannot keep a lock for a minimum hold after its process has exited",
            ));
        }
        // The store must not keep the lock long past the maximum hold, if this process stops.
        let shortened = options
            .at_most
            .map(lease_for_max_hold)
            .filter(|&it| it < lease);
        let lease = shortened.unwrap_or(lease);
        Ok(Self {
            mode,
            // The maximum hold ends before such a fixed lease would.
            fixed: options.lease.is_some() && shortened.is_none(),
            asked_fixed: options.lease.is_some(),
            max_hold: options.at_most,
            group: options.group,
            lease: whole_millis(lease.max(limits.least_lease)),
            min_hold: whole_millis(options.at_least),
            label: options.label.as_ref().unwrap_or(&shared.label).clone(),
        })
    }

    pub(super) fn claim(&self, name: &Name, queues: bool) -> Claim {
        Claim::new(name.clone(), self.mode, self.lease, self.label.clone())
            .with_queueing(queues)
            .with_fixed_lease(self.fixed)
            .with_asked_fixed(self.asked_fixed)
            .with_min_hold(self.min_hold)
    }
}

fn lease_for_max_hold(max_hold: Duration) -> Duration {
    max_hold
        .saturating_add(2 * drift_margin(max_hold))
        .max(MIN_SHORTENED_LEASE)
}

impl Options {
    fn mode(&self) -> Result<Mode> {
        match (self.shared, self.permits) {
            (false, None) => Ok(Mode::Exclusive),
            (true, None) => Ok(Mode::Shared),
            (true, Some(_)) => Err(Error::invalid(
                "a lock is either shared or has permits, not both",
            )),
            (false, Some(0)) => Err(Error::invalid("the number of permits must be at least 1")),
            (false, Some(permits)) => Ok(Mode::Permits(permits)),
        }
    }

    fn lease(&self) -> Result<Duration> {
        if self.ttl.is_some() && self.lease.is_some() {
            return Err(Error::invalid(
                "set either a ttl, which is renewed, or a fixed lease, not both",
            ));
        }
        let lease = self.ttl.or(self.lease).unwrap_or(DEFAULT_TTL);
        if !(Limits::MIN_LEASE..=Limits::MAX_LEASE).contains(&lease) {
            return Err(Error::invalid(format!(
                "a lease runs from 100 ms to 30 days, so it cannot be {lease:?}"
            )));
        }
        Ok(lease)
    }

    fn check_hold_bounds(&self) -> Result<()> {
        let least = self.at_least;
        let problem = match self.at_most {
            _ if least > Limits::MAX_LEASE => {
                format!("a minimum hold is at most 30 days, so it cannot be {least:?}")
            }
            Some(most) if most < Limits::MIN_LEASE => {
                format!("a maximum hold is at least 100 ms, so it cannot be {most:?}")
            }
            Some(most) if least > most => {
                format!("the minimum hold ({least:?}) is above the maximum ({most:?})")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(problem))
    }
}

//! The job's lease, and how long it gets to stop.

use std::time::Duration;

use distlock::{Hold, Limits};

use crate::args::RunArgs;
use crate::exit::{Failure, USAGE};
use crate::report::roughly;

const DEFAULT_LEASE: Duration = Duration::from_secs(30);
const MAX_DEFAULT_GRACE: Duration = Duration::from_secs(5);
const MIN_DEFAULT_GRACE: Duration = Duration::from_millis(40);

#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub(super) lease: Duration,
    /// The lease is not renewed.
    pub(super) is_fixed: bool,
    /// How long the job may run before TERM.
    pub(super) at_most: Option<Duration>,
    given_grace: Option<Duration>,
    /// The most that the default grace can be, given how long the store grants.
    grace_limit: Duration,
}

impl Timing {
    /// The library cannot check these: it knows no grace, and its maximum hold includes ours.
    pub(super) fn new(args: &RunArgs) -> Result<Self, Failure> {
        let lease = args.ttl.or(args.lease).unwrap_or(DEFAULT_LEASE);
        let problem = match (args.at_least.unwrap_or_default(), args.at_most, args.grace) {
            (_, Some(Duration::ZERO), _) => "--at-most must be above zero".into(),
            (least, Some(most), _) if least > most => {
                format!("--at-least ({least:?}) is above --at-most ({most:?})")
            }
            // A third of the lease passes between renewals, and another is left for retries.
            (.., Some(grace)) if grace > lease / 3 => {
                let flag = if args.lease.is_some() {
                    "--lease"
                } else {
                    "--ttl"
                };
                format!(
                    "a lease of {lease:?} is too short for --grace {grace:?}; pass {flag} {:?} or more, \
                     or a grace of at most a third of the lease",
                    grace.saturating_mul(3)
                )
            }
            _ => {
                return Ok(Self {
                    lease,
                    is_fixed: args.lease.is_some(),
                    at_most: args.at_most,
                    given_grace: args.grace,
                    grace_limit: MAX_DEFAULT_GRACE,
                });
            }
        };
        Err(Failure::new(USAGE, problem))
    }

    pub(super) fn within(self, limits: Limits) -> Self {
        let lease = self.lease.max(limits.least_lease);
        Self { lease, ..self }
    }

    /// The time between TERM and KILL.
    pub(super) fn grace(self) -> Duration {
        self.given_grace.unwrap_or(self.default_grace())
    }

    pub(super) fn eviction_check_interval(self) -> Duration {
        2 * self.default_grace()
    }

    /// A store may grant far less than the lease, and the grace must fit between its renewals.
    pub(super) async fn fitted_to(self, hold: &Hold) -> Result<Self, Failure> {
        if self.covers_whole_job(hold.valid_for()) {
            return Ok(self);
        }
        let Some(grace) = self.given_grace else {
            let grace_limit = (hold.valid_for() / 3).clamp(MIN_DEFAULT_GRACE, MAX_DEFAULT_GRACE);
            return Ok(Self {
                grace_limit,
                ..self
            });
        };
        let fits = |validity: Duration| grace <= validity / 2 || self.covers_whole_job(validity);
        if !fits(hold.valid_for()) {
            // Part of the validity may have gone by during the wait.
            hold.renew().await?;
        }
        match hold.valid_for() {
            validity if fits(validity) => Ok(self),
            validity => Err(Failure::new(
                USAGE,
                format!(
                    "this store grants only {} at a time, which is too short for --grace {grace:?}; \
                     pass a grace of at most a third of that, or have the store grant more",
                    roughly(validity)
                ),
            )),
        }
    }

    fn default_grace(self) -> Duration {
        (self.lease / 6).min(self.grace_limit)
    }

    /// A tenth of the grace allows for the time that has passed since the grant.
    fn covers_whole_job(self, validity: Duration) -> bool {
        self.at_most
            .is_some_and(|at_most| at_most.saturating_add(self.grace() * 9 / 10) <= validity)
    }
}

//! A store's statement of what it can do.

use std::time::Duration;

/// What a store can do. The client refuses the rest as unsupported, and the suite tests no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Shorter leases are rounded up to this.
    pub least_lease: Duration,
    /// The most that the store adds to a lease, or to a release, before the next claim gets in.
    pub slack: Duration,
    /// Whether it has shared locks and permits.
    pub all_modes: bool,
    /// Whether it queues claims, and grants them in arrival order.
    pub fair: bool,
    /// Whether a claim can stay for a minimum hold after its process has exited.
    pub min_hold: bool,
    /// Whether a guard can become a [`Ticket`](crate::Ticket). The store must then serve claims
    /// that are [from a ticket](super::Claim::is_from_ticket), and have `inspect`.
    pub tickets: bool,
    /// Whether its locks are spread over servers that fail apart. A failure then says little about
    /// other locks, so even in an outage the client tries each request once.
    pub sharded: bool,
    /// Whether the store is [yet to be opened](super::LazyStore), so that its servers may still
    /// change these. The client then [pings](super::DistLock::ping) it before it makes a claim, and
    /// reads them again.
    pub provisional: bool,
    /// Whether it is [two stores at once](crate::moving::TwoStores). An acquire then takes several
    /// round trips, and a waiter may be granted a higher token than that of its place.
    pub two_stores: bool,
}

impl Limits {
    /// The shortest lease that any store accepts.
    pub const MIN_LEASE: Duration = Duration::from_millis(100);

    /// The longest lease or minimum hold that any store accepts.
    pub const MAX_LEASE: Duration = Duration::from_secs(30 * 24 * 60 * 60);

    /// A store that can do everything but [`tickets`](Self::tickets), with the given slack.
    pub fn full(slack: Duration) -> Self {
        Self {
            least_lease: Self::MIN_LEASE,
            slack,
            all_modes: true,
            fair: true,
            min_hold: true,
            tickets: false,
            sharded: false,
            provisional: false,
            two_stores: false,
        }
    }

    /// Sets [`tickets`](Self::tickets).
    #[must_use]
    pub fn with_tickets(mut self) -> Self {
        self.tickets = true;
        self
    }
}

impl Default for Limits {
    /// Exclusive locks, granted in no particular order, with a second of slack.
    fn default() -> Self {
        Self {
            all_modes: false,
            fair: false,
            min_hold: false,
            ..Self::full(Duration::from_secs(1))
        }
    }
}

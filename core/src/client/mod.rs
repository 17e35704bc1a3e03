//! The client: everything that is the same on every store.
//!
//! The modules are listed from the top layer down, and import only from those below them.

// What users see.
mod watch;

mod admin;
mod builder;

#[allow(clippy::module_inception)]
mod client;

mod election;

mod lock;

mod guard;

mod hold;

// Taking locks, and keeping them.
mod acquire;
mod ticket_requests;
mod watch_poller;
mod watchdog;

mod options;
mod owner;
mod ticket;
mod wait;

mod schedule;
mod shared;

mod watchdog_store;

// The claims, and the requests for them.
mod claims;
mod local_queue;
mod requests;

mod admission;
mod outage_log;
mod pending_releases;

mod telemetry;

mod metrics;

// No clock, mutex or store is used from here on.
mod claim_state;
#[cfg(test)]
mod claim_state_tests;

mod timing;

pub use self::admin::Listing;
pub use self::builder::ClientBuilder;
pub use self::client::Client;
pub use self::election::Term;
pub use self::guard::Guard;
pub use self::hold::Hold;
pub use self::lock::Lock;
pub use self::owner::Owner;
pub use self::ticket::Ticket;
pub use self::watch::Watch;
pub use self::watchdog::Watchdog;

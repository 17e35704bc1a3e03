//! Tests of core alone. What every store must do is in the conformance suite.

mod batcher;
mod client;
mod connection;
mod lazy;
mod login;
#[cfg(feature = "metrics")]
mod metrics;
mod outage_log;
mod overload;
mod poller;
mod simulation;
mod store_url;
mod test_store;
mod tickets;
mod wrapper;

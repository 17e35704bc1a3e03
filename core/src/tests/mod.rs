//! Tests of core alone. What every store must do is in the conformance suite.

mod batcher;
mod client;
mod connection;
mod elections;
mod login;
#[cfg(feature = "metrics")]
mod metrics;
mod overload;
mod poller;
mod simulation;
mod store_url;
mod tickets;

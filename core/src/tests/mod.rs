//! Tests of core alone. What every store must do is in the conformance suite.

mod batcher;
mod client;
mod lookout;
#[cfg(feature = "metrics")]
mod metrics;
mod overload;
mod simulation;
mod store_url;

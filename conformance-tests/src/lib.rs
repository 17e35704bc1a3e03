//! The conformance suite that every distlock backend is held to.
//!
//! There is one list of cases, and none of them knows which backend it runs on. Only the store's
//! [`Limits`](distlock_core::Limits) and the [`Fixture`]'s hooks differ. A case that does not apply
//! is reported as ignored, with the reason, and a store that cannot be reached fails.
//!
//! - `Suite` is a backend's test binary. It needs the default feature `harness`, and Unix.
//! - `containers`, behind the feature of that name, starts a real server for it from an image.
//! - [`Check`] runs the gentle cases against a store that is in use.
//! - [`broken`] has stores with known flaws, to show that the suite can fail.

// Without the harness, the helpers of the cases that it alone runs are idle.
#![cfg_attr(not(feature = "harness"), allow(dead_code, unused_imports))]

pub mod broken;
mod case;
mod cases;
mod check;
#[cfg(feature = "containers")]
pub mod containers;
mod context;
mod fixture;
#[cfg(feature = "harness")]
mod harness;
mod kit;
mod proxy;
mod subject;

pub use case::Ability;
pub use check::{CaseReport, Check, Outcome, Report};
pub use context::Context;
pub use fixture::{Fixture, Hook, Link};
#[cfg(feature = "harness")]
pub use harness::{Suite, Target};
pub use proxy::{Direction, Fault, Proxy, Traffic};

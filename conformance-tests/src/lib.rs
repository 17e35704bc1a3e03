//! The conformance suite that every distlock backend is held to.

mod fixture;
mod proxy;

pub use fixture::{Fixture, Hook, Link};
pub use proxy::{Direction, Fault, Proxy, Traffic};

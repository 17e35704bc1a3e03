//! A distributed lock.

#[cfg(feature = "blocking")]
pub mod blocking;
mod connect;

pub use distlock_core::*;

pub use crate::connect::{connect, open};

//! A distributed lock.

mod connect;

pub use distlock_core::*;

pub use crate::connect::{connect, open};

//! Starts the servers that distlock is tested and measured against.
//!
//! A [`Testbed`] is one deployment of a [`Setup`]. Its servers run in containers, or as local
//! processes where there is no Docker engine, and listen on loopback only.

mod address;
mod certificates;
mod deployment;
mod fixture;
mod host;
mod java;
mod pair;
mod peers;
mod product;
mod setup;
mod stores;
mod testbed;

pub use distlock_conformance::Fixture;
pub use java::java;
pub use pair::Pair;
pub use setup::Setup;
pub use testbed::Testbed;

/// A command line from things that print.
macro_rules! words {
    ($($word:expr),* $(,)?) => { vec![$($word.to_string()),*] };
}
use words;

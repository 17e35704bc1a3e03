//! The core of distlock: the [`DistLock`] trait, the [`Client`] on top of it, and [`MemoryStore`].
//!
//! Depend on this crate to write a backend for a store of your own, starting at [`DistLock`]. It also
//! suits a library that is handed a [`Client`], and should not choose the store.
//!
//! An application depends on the `distlock` crate, which re-exports this one and adds the stores.

pub mod backend;
mod client;
mod error;
mod memory;
mod mode;
pub mod moving;
mod name;
mod status;
pub mod testing;
#[cfg(test)]
mod tests;
mod token;

pub use crate::backend::{Credentials, DistLock, Limits};
pub use crate::client::{
    Client, ClientBuilder, Guard, Hold, Listing, Lock, Owner, Term, Ticket, Watch, Watchdog,
};
pub use crate::error::{CheckedRunError, Error, ErrorKind, Result, RunError};
pub use crate::memory::MemoryStore;
pub use crate::mode::Mode;
pub use crate::name::Name;
pub use crate::status::{ClaimStatus, LockStatus};
pub use crate::token::Token;

//! The SQLite backend of distlock.
//!
//! Use it when all the processes are on one host, and you want no server. A process that is stopped
//! in the middle of a write stalls every lock.
//!
//! An application enables the `sqlite` feature of the `distlock` crate, and connects to a URL such as
//! `sqlite://locks.db`. Depend on this crate only to pass the driver's own settings
//! to [`SqliteStore::with_options`].
//!
//! # How it works
//!
//! Each claim, or request for a lock, is a row. Each change is one write transaction that loads a
//! lock's rows, applies the queue rules of `distlock-core` to them and stores the difference.

mod batch;
mod connection;
mod error;
mod files;
mod layout;
mod marker;
mod options;
mod store;
mod wake;
mod writer;

pub use crate::store::SqliteStore;

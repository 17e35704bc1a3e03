//! The SQLite backend of distlock: locks for the processes of one host, with no server.
//!
//! Applications reach it through the `sqlite` feature of the `distlock` crate and a `sqlite://PATH`
//! URL. Each claim is a row, and each change is one write transaction that loads a lock's rows,
//! applies the queue rules of `distlock-core` to them and stores the difference.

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

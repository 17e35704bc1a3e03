//! The PostgreSQL backend of distlock.
//!
//! Applications reach it through the `postgres` feature of the `distlock` crate and a `postgres://`
//! or `postgresql://` URL. [`fence`] ties a lock to the application's own transaction.
//!
//! Each claim is a row with a lease, and a function in the database applies a batch of requests.
//! These rules keep the queues right:
//!
//! - A claim is added or deleted under the row lock of its token counter, so a lock's claims commit
//!   in the order of their tokens, and a release never misses a waiter.
//! - An expired row counts until it is deleted, because a renewal may be about to commit, or a fence
//!   may hold it.
//! - A transaction is one message, so a client that stalls holds no row lock. It uses no state of
//!   the session, so a pooler may run each on another connection.

mod batch;
mod connection;
mod error;
mod fence;
mod inspect;
mod layout;
mod marker;
mod options;
mod store;
mod wake;
mod warnings;

pub use crate::fence::fence;
pub use crate::store::PostgresStore;

//! The PostgreSQL backend of distlock.
//!
//! Use it for durable locks in a database that you already run, even behind a pooler. [`fence()`] ties a
//! lock to your own transaction. A failover to an asynchronous standby can forget a lock.
//!
//! An application enables the `postgres` feature of the `distlock` crate, and connects to a URL such as
//! `postgres://app:secret@db/shop`. Depend on this crate only to pass the driver's own settings
//! to [`PostgresStore::with_options`].
//!
//! # How it works
//!
//! Each claim, or request for a lock, is a row with a lease. A function in the database applies a
//! batch of requests. These rules keep the queues right:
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

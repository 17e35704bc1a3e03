//! The MySQL and MariaDB backend of distlock.
//!
//! Use it for durable locks in a database that you already run. A failover to a replica that lags can
//! forget a lock.
//!
//! An application enables the `mysql` feature of the `distlock` crate, and connects to a URL such as
//! `mysql://app:secret@db/shop`. Depend on this crate only to pass the driver's own settings
//! to [`MySqlStore::with_options`].
//!
//! # How it works
//!
//! Each claim, or request for a lock, is a row with a lease. Three rules keep the queues right:
//!
//! - A claim is added under the row lock of its token counter, so a lock's claims commit in the
//!   order of their tokens, and whoever reads a claim also reads all that are ahead of it.
//! - An expired row counts until it is deleted, because a renewal may be about to commit.
//! - A transaction is one packet, so a client that stalls holds no row lock.

mod batch;
mod change;
mod connection;
mod error;
mod inspect;
mod layout;
mod marker;
mod named_locks;
mod options;
mod read;
mod store;
mod sweep;
mod wake;
mod warnings;

pub use crate::store::MySqlStore;

//! The MySQL and MariaDB backend of distlock.
//!
//! Applications reach it through the `mysql` feature of the `distlock` crate and a `mysql://` or
//! `mariadb://` URL.
//!
//! Each claim is a row with a lease. Three rules keep the queues right:
//!
//! - A claim is added under the row lock of its token counter, so a lock's claims commit in the
//!   order of their tokens, and whoever reads a claim also reads all that are ahead of it.
//! - An expired row counts until it is deleted, because a renewal may be about to commit.
//! - A transaction is one packet, so a client that stalls holds no row lock.

mod batch;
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

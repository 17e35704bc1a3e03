//! The etcd backend of distlock, which stores locks as `etcdctl lock` does.
//!
//! Use it for locks that survive the loss of a server. Leases are at least 2 s, and building this
//! crate needs `protoc`.
//!
//! An application enables the `etcd` feature of the `distlock` crate, and connects to a URL such as
//! `etcd://a:2379,b:2379`. Depend on this crate only to pass the driver's own settings
//! to [`EtcdStore::with_options`].

mod acquire;
mod batch;
mod channel;
mod connection;
mod error;
mod inspect;
mod layout;
mod lease;
mod login;
mod marker;
mod options;
mod queue;
mod store;
mod suffixes;
mod ticket;
mod txn;
mod wake;
mod warnings;
mod watch;

pub use crate::store::EtcdStore;

//! The etcd backend of distlock: one leased key per claim, in the layout of `etcdctl lock`.
//!
//! Applications enable the `etcd` feature of the `distlock` crate and connect to an `etcd://` or
//! `etcds://` URL. Building this crate needs `protoc`.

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

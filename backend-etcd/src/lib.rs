//! The etcd backend of distlock: one leased key per claim, in the layout of `etcdctl lock`.
//!
//! Applications enable the `etcd` feature of the `distlock` crate and connect to an `etcd://` or
//! `etcds://` URL. Building this crate needs `protoc`.

mod acquire;
mod batch;
mod connection;
mod error;
mod inspect;
mod layout;
mod lease;
mod line;
mod options;
mod seats;
mod store;
mod ticket;
mod txn;
mod wake;
mod watch;

pub use crate::store::EtcdStore;

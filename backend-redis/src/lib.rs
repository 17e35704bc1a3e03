//! The Redis and Valkey backend of distlock: one server, Sentinel or Cluster, version 7 or later.
//!
//! Applications enable the `redis` feature of the `distlock` crate and connect by URL. Locks are
//! stored as Redisson's `RLock` is, so a Rust service and a Java service can share one.

mod address;
mod batch;
mod cluster;
mod connection;
mod discovery;
mod error;
mod inspect;
mod layout;
mod marker;
mod options;
mod routes;
mod script;
mod sentinel;
mod servers;
mod store;
mod tls;
mod wake;
mod warnings;

pub use crate::store::RedisStore;

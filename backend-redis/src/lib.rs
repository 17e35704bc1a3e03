//! The Redis and Valkey backend of distlock: one server, Sentinel or Cluster, version 7 or later.
//!
//! Use it for speed, or to share a lock with a Java service: locks are stored as Redisson's `RLock`
//! is. A restart or failover can forget a lock, unless the URL sets `restart_grace` and
//! `min_replicas`.
//!
//! An application enables the `redis` feature of the `distlock` crate, and connects to a URL such as
//! `redis://cache?namespace=shop`. Depend on this crate only to pass the driver's own settings
//! to [`RedisStore::from_client`].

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

//! The ZooKeeper backend of distlock.
//!
//! Use it for locks that survive the loss of a server, or to share a lock with Curator. A lock cannot
//! outlast its process here, so there are no minimum holds or tickets.
//!
//! An application enables the `zookeeper` feature of the `distlock` crate, and connects to a URL such as
//! `zookeeper://a:2181,b:2181/chroot`. Depend on this crate only to pass the driver's own settings
//! to [`ZooKeeperStore::from_connector`].
//!
//! # How it works
//!
//! A claim, or request for a lock, is an ephemeral sequential node, laid out as by Curator's
//! `InterProcessMutex`. Its token is the node's `czxid`.
//!
//! Nodes have no expiry of their own, so a lease ends in one of two
//! ways: the servers end the session of a process that has gone silent, and a process that lives on
//! deletes those of its nodes that were not renewed in time.

mod batch;
mod bounds;
mod claims;
mod connection;
mod context;
mod diagnosis;
mod digest;
mod driver_task;
mod enqueue;
mod error;
mod executor;
mod heartbeat;
mod inspect;
mod layout;
mod marker;
mod options;
mod own_claim;
mod pool;
mod released_locks;
mod servers;
mod session;
mod store;
mod wake;
mod warnings;

pub use crate::store::ZooKeeperStore;

//! The ZooKeeper backend of distlock.
//!
//! Applications enable the `zookeeper` feature of `distlock` and connect to
//! `zookeeper://user:password@host1:2181,host2:2181/chroot`.
//!
//! A claim is an ephemeral sequential node, laid out as by Curator's `InterProcessMutex`, and its
//! token is the node's `czxid`. Nodes have no expiry of their own, so a lease ends in one of two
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

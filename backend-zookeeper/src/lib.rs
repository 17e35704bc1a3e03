//! The ZooKeeper backend of distlock.
//!
//! Applications enable the `zookeeper` feature of `distlock` and connect to
//! `zookeeper://user:password@host1:2181,host2:2181/chroot`.
//!
//! A claim is an ephemeral sequential node, laid out as by Curator's `InterProcessMutex`, and its
//! token is the node's `czxid`. Nodes have no expiry of their own, so a lease has two keepers: the
//! servers end the session of a process that has gone quiet, and a process that lives on deletes
//! those of its nodes that were not renewed in time.

mod bounds;
mod claims;
mod connection;
mod entry;
mod error;
mod heartbeat;
mod inspect;
mod join;
mod layout;
mod options;
mod pool;
mod servers;
mod session;
mod store;
mod vacancies;
mod wake;
mod writer;

pub use crate::store::ZooKeeperStore;

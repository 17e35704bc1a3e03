//! The ZooKeeper backend of distlock.

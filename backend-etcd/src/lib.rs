//! The etcd backend of distlock.

//! The DistLock trait, the client and the in-memory store of distlock.

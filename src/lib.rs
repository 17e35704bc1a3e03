//! A distributed lock: it lets processes on any number of hosts take turns. The locks are kept in a
//! store that you already run, such as Redis, PostgreSQL or etcd, and your code is the same on each.
//!
//! Use it when work in several processes must not overlap. If the work is one transaction in one
//! database, that database's row locks are simpler and safer. Within one process, use a mutex.
//!
//! [`connect`] gives a [`Client`], [`Client::lock`] a [`Lock`], and acquiring that a [`Guard`].
//!
//! # Bill an invoice, one process at a time
//!
//! ```
//! use std::time::Duration;
//!
//! #[tokio::main]
//! async fn main() -> distlock::Result<()> {
//!     // Or redis://localhost, postgres://app:secret@db/shop, etcd://a:2379,b:2379, ...
//!     let locks = distlock::connect("memory://").await?;
//!
//!     let guard = locks.lock("invoice/42").wait(Duration::from_secs(5)).acquire().await?;
//!     println!("billing with token {}", guard.token());
//!     guard.release().await
//! }
//! ```
//!
//! # How a lock works
//!
//! - It has a **lease**, 30 s by default, after which the store frees it. So a crash blocks nobody
//!   for long.
//! - A thread of the client, the **watchdog**, renews the lease until the guard is dropped.
//! - If renewals fail, the lock is **lost**. Its holder is told before the store lets anyone else in.
//! - A holder that is paused cannot be told. So each has a **fencing token**, a rising number by which
//!   your database can refuse a late write.
//!
//! The store's record of one request for a lock is a **claim**. It waits in a queue until it is
//! **granted**, in arrival order.
//!
//! # Tasks
//!
//! | To | See the example at |
//! |---|---|
//! | Guard a request | [`Lock::run_checked`] |
//! | Run a job once across hosts | [`Lock::at_least`] |
//! | Elect a leader | [`Lock::campaign`], [`Client::watch`] |
//! | Fence a write | [`Hold::token`] |
//! | Limit concurrency | [`Lock::permits`], [`Lock::shared`] |
//! | Test your code | [`testing::TestStore`] |
//! | Move to another store | [`moving`] |
//! | Find a stuck lock | [`Client::status`], [`Client::force_release`] |
//! | Start before the store is up | [`connect_lazy`], [`Client::health`] |
//! | Add a store | [`DistLock`] |
//!
//! # Features
//!
//! None is on by default, and `memory://` needs none.
//!
//! | Feature | Adds |
//! |---|---|
//! | `redis` | `redis://` and `valkey://`, with TLS, Sentinel and Cluster |
//! | `postgres` | `postgres://` and `postgresql://`, also through a pooler, and `postgres::fence` |
//! | `mysql` | `mysql://` and `mariadb://` |
//! | `etcd` | `etcd://` and `etcds://`; its build needs `protoc` |
//! | `zookeeper` | `zookeeper://` |
//! | `sqlite` | `sqlite://`, for processes on one host |
//! | `blocking` | The `blocking` module, for programs with no async runtime |
//! | `metrics` | Held locks, waiters, wait and hold times, losses and errors, through the `metrics` crate |
//!
//! To build a store from its driver's own configuration, depend on its crate, such as
//! `distlock-redis`, and pass the store to [`Client::new`].

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "blocking")]
#[cfg_attr(docsrs, doc(cfg(feature = "blocking")))]
pub mod blocking;
mod connect;
pub mod moving;

pub use distlock_core::*;
/// Needs the feature `postgres`.
///
#[cfg(feature = "postgres")]
#[cfg_attr(docsrs, doc(cfg(feature = "postgres")))]
#[doc(inline)]
pub use distlock_postgres as postgres;

pub use crate::connect::{
    connect, connect_lazy, connect_lazy_with_credentials, connect_with_credentials, open,
    open_lazy, open_lazy_with_credentials, open_with_credentials,
};

/// Compiles and runs the manual's samples.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guarding-a-request.md")]
#[doc = include_str!("../docs/running-once.md")]
#[doc = include_str!("../docs/fencing.md")]
#[doc = include_str!("../docs/limiting-concurrency.md")]
#[doc = include_str!("../docs/testing-your-code.md")]
#[doc = include_str!("../docs/stuck-locks.md")]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/elections.md")]
#[doc = include_str!("../docs/credentials.md")]
#[doc = include_str!("../docs/moving.md")]
#[doc = include_str!("../docs/from-redisson.md")]
#[doc = include_str!("../docs/writing-a-backend.md")]
struct Manual;

//! A distributed lock with one contract on every store: fair, renewed in the background, fenced by
//! a token, and lost only after its holder has been told.
//!
//! Use it when processes, on one host or many, must take turns. [`connect`] gives a [`Client`],
//! [`Client::lock`] a [`Lock`], and acquiring that a [`Guard`].
//!
//! # Bill an invoice once
//!
//! ```
//! use std::time::Duration;
//!
//! # #[tokio::main]
//! # async fn main() -> distlock::Result<()> {
//! let locks = distlock::connect("memory://").await?;
//!
//! let guard = locks.lock("invoice/42").wait(Duration::from_secs(5)).acquire().await?;
//! println!("billing with token {}", guard.token());
//! guard.release().await?;
//! # Ok(()) }
//! ```
//!
//! A service that may start before its store uses [`connect_lazy`] and [`Client::health`]. Its tests
//! use [`testing`].
//!
//! # Features
//!
//! None is on by default.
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

#[cfg(feature = "blocking")]
pub mod blocking;
mod connect;
pub mod moving;

pub use distlock_core::*;
#[cfg(feature = "postgres")]
pub use distlock_postgres as postgres;

pub use crate::connect::{
    connect, connect_lazy, connect_lazy_with_credentials, connect_with_credentials, open,
    open_lazy, open_lazy_with_credentials, open_with_credentials,
};

/// Compiles and runs the manual's samples.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/elections.md")]
#[doc = include_str!("../docs/credentials.md")]
#[doc = include_str!("../docs/moving.md")]
#[doc = include_str!("../docs/from-redisson.md")]
#[doc = include_str!("../docs/writing-a-backend.md")]
struct Manual;

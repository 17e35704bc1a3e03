//! What cases are written with.
//!
//! Safety is asserted exactly, by comparing instants, tokens and guards. Liveness is asserted
//! against the lease and the store's stated slack.

mod actor;
mod bare;
mod expect;
mod faults;
mod spy;

pub(crate) use std::time::Duration;

pub(crate) use anyhow::{Context as _, Result, bail, ensure};
pub(crate) use distlock_core::ErrorKind::{
    Denied, Invalid, Lost, TimedOut, Unavailable, Unsupported,
};
pub(crate) use distlock_core::{Guard, Lock, Mode};
pub(crate) use futures_util::future::try_join_all;
pub(crate) use tokio::time::{Instant, sleep, sleep_until};

pub(crate) use self::actor::{Actor, Waiter, in_mode};
pub(crate) use self::bare::Bare;
pub(crate) use self::expect::*;
pub(crate) use self::faults::{requests_of, strike};
pub(crate) use crate::Context;
pub(crate) use crate::case::cases;

/// Longer than any case takes.
pub(crate) const LONG: Duration = Duration::from_secs(30);

/// How many of one client's waiters on a name are in the store. The rest wait in the client.
pub(crate) const MAX_WAITING_IN_STORE: usize = 32;

/// Time for something that must not happen to show itself. Nothing relies on its being enough.
pub(crate) async fn linger() {
    sleep(Duration::from_millis(300)).await;
}

/// A turn at loading the machine, which only one case may do at a time.
pub(crate) async fn heavy_turn() -> impl Sized {
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    TURN.lock().await
}

/// Drops a future at the `.await` where it stands after so many polls, unless it ends first.
pub(crate) async fn cancel_after<T>(
    mut polls: usize,
    future: impl Future<Output = T>,
) -> Option<T> {
    let mut future = std::pin::pin!(future);
    std::future::poll_fn(|cx| {
        polls -= 1;
        match future.as_mut().poll(cx) {
            std::task::Poll::Pending if polls == 0 => None.into(),
            polled => polled.map(Some),
        }
    })
    .await
}

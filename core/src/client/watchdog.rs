//! Renews claims as they fall due, and removes those that have run out.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::engine::Engine;
use super::stake::Stake;
use crate::{Error, ErrorKind, Result};

/// Renewals start in bursts, so that a client with very many locks needs little memory for them.
const BURST: usize = 256;

/// How often a slow burst is checked on. A claim with a shorter lease may have come meanwhile.
const BURST_CHECK: Duration = Duration::from_millis(5);

/// Where a client renews its locks and sends the releases of dropped guards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Watchdog {
    /// On a thread and a connection of its own, so that a caller that blocks its runtime keeps its
    /// locks. This is the default, unless tokio's clock is paused when the client is built.
    OwnThread,
    /// In a task on the runtime that builds the client: for tests that pause the clock, and for
    /// stores on a borrowed connection. Blocking that runtime for a lease loses the lock, and so
    /// that no lock is left behind, call [`Client::shutdown`](super::Client::shutdown) before it ends.
    CallerRuntime,
}

/// Keeps the watchdog's thread running until dropped.
pub(super) type KeepAlive = Option<oneshot::Sender<()>>;

impl Watchdog {
    /// Another thread could not follow a paused clock, which belongs to one runtime.
    pub(super) fn for_this_clock() -> Self {
        let (before, real) = (Instant::now(), std::time::Instant::now());
        while std::time::Instant::now() == real {
            std::hint::spin_loop();
        }
        if Instant::now() == before {
            Self::CallerRuntime
        } else {
            Self::OwnThread
        }
    }

    pub(super) fn runtime(self) -> Result<(Handle, KeepAlive)> {
        match self {
            Self::OwnThread => start_thread().map_err(|error| {
                Error::unavailable("cannot start the watchdog's thread").with_source(error)
            }),
            Self::CallerRuntime => match Handle::try_current() {
                Ok(runtime) => Ok((runtime, None)),
                Err(error) => Err(
                    Error::invalid("Watchdog::CallerRuntime needs a tokio runtime")
                        .with_source(error),
                ),
            },
        }
    }
}

fn start_thread() -> std::io::Result<(Handle, KeepAlive)> {
    let (keep_alive, stopped) = oneshot::channel::<()>();
    let (report, started) = mpsc::channel();
    // The runtime is built on its own thread, as dropping one inside another panics.
    std::thread::Builder::new()
        .name("distlock-watchdog".into())
        .spawn(
            move || match runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    _ = report.send(Ok(runtime.handle().clone()));
                    _ = runtime.block_on(stopped);
                }
                Err(error) => _ = report.send(Err(error)),
            },
        )?;
    Ok((
        started.recv().map_err(std::io::Error::other)??,
        Some(keep_alive),
    ))
}

pub(super) async fn watch(engine: Arc<Engine>, _keep_alive: KeepAlive) {
    while let Some(due) = engine.ledger.next_due(BURST).await {
        let full = due.len() == BURST;
        let mut burst: JoinSet<()> = due
            .into_iter()
            .map(|stake| tend(engine.clone(), stake))
            .collect();
        if full {
            await_burst(&engine, &mut burst).await;
        }
        burst.detach_all();
    }
    _ = timeout(engine.timeout, engine.releases.finished()).await;
}

/// Even if every burst is stuck on a dead server, no renewal starts much over T/6 late.
async fn await_burst(engine: &Engine, burst: &mut JoinSet<()>) {
    let start = Instant::now();
    while !matches!(timeout(BURST_CHECK, burst.join_next()).await, Ok(None)) {
        let (claims, least_lease) = engine.ledger.load();
        let bursts = claims.div_ceil(BURST).max(1);
        if start.elapsed() >= (least_lease / 6).div_f64(bursts as f64) {
            return;
        }
    }
}

async fn tend(engine: Arc<Engine>, stake: Arc<Stake>) {
    // The claim may have changed since it was put on the agenda.
    if stake.due().is_none_or(|due| due > Instant::now()) {
        return engine.ledger.schedule(&stake);
    }
    let Ok(valid_for) = stake.valid_for() else {
        return engine.release_in_background(&stake);
    };
    if let Err(error) = engine.renew(&engine.background, &stake, valid_for).await
        && error.kind() != ErrorKind::Lost
    {
        tracing::warn!(lock = %stake.claim.name(), %error, "cannot renew");
        stake.postpone_renewal();
        engine.ledger.schedule(&stake);
    }
}

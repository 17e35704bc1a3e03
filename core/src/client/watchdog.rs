//! Sends the renewals and releases that are due, on a thread of its own.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tracing::Instrument;

use super::admission::{Admission, Class, Permit};
use super::claim_state::{Due, Event, Failure};
use super::claims::{Claims, Entry};
use super::requests::Requests;
use super::telemetry;
use super::timing::MIN_TRY_TIMEOUT;
use crate::{Error, Result};

/// Where a client renews its locks and sends the releases of dropped guards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Watchdog {
    /// On a thread and a connection of its own, so that a caller that blocks its runtime keeps its
    /// locks. This is the default, unless tokio's clock is paused when the client is built.
    OwnThread,
    /// In a task on the runtime that builds the client: for tests that pause the clock, and for
    /// stores on a borrowed connection. Blocking that runtime for a lease loses the lock, and so
    /// that no lock is left behind, call [`Client::shutdown`](crate::Client::shutdown) before it ends.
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

pub(super) struct WatchdogTask {
    pub(super) claims: Arc<Claims>,
    pub(super) requests: Requests,
    /// Where the client's callers send new claims, which must stop while renewals are behind.
    pub(super) callers: Arc<Admission>,
}

impl WatchdogTask {
    /// Runs until the client is closed and its releases are made, or go unanswered for `timeout`.
    pub(super) async fn run(self, timeout: Duration, _keep_alive: KeepAlive) {
        let this = Arc::new(self);
        let work = async {
            tokio::join!(
                this.claims.run_deadlines(),
                this.send_due(Class::Renewal),
                this.send_due(Class::Retry),
                this.send_due(Class::Release),
            )
        };
        let finished = async {
            this.claims.closed().await;
            this.claims.pending_releases.finished(timeout).await
        };
        tokio::select! {
            biased;
            _ = work => {}
            _ = finished => {}
        }
    }

    /// A request has a task only for one try. Before and between tries it is an entry in the table.
    async fn send_due(self: &Arc<Self>, class: Class) {
        let mut was_behind = false;
        let mut set_behind = |behind| {
            if class == Class::Renewal && std::mem::replace(&mut was_behind, behind) != behind {
                self.callers.set_overloaded(behind);
            }
        };
        loop {
            if !self.claims.has_due(class) {
                set_behind(false);
                self.claims.wait_for_due(class).await;
            }
            let permit = self.requests.admission.admit(class).await;
            let Some((entry, due, backoff)) = self.claims.take_due(class) else {
                continue;
            };
            let on_time = matches!(due, Due::Renewal { behind_at, .. } if permit.sent <= behind_at);
            // In an outage renewals are late too, but not because there are too many.
            set_behind(!on_time && !self.requests.admission.in_outage());
            let until = permit.sent + backoff.try_timeout(entry.claim.waiting_lease());
            match due {
                Due::Renewal { valid_until, .. } | Due::OverdueRenewal { valid_until } => {
                    tokio::spawn(self.clone().renew(entry, permit, until.min(valid_until)))
                }
                Due::Release { .. } => tokio::spawn(self.clone().release(entry, permit, until)),
            };
        }
    }

    async fn renew(self: Arc<Self>, entry: Arc<Entry>, permit: Permit, until: Instant) {
        let sent = permit.sent;
        let Ok(renewal) = self.claims.renewal_request(&entry, sent) else {
            return;
        };
        let trying = self
            .requests
            .try_once(permit, until, self.requests.store.renew(&renewal));
        match trying.instrument(telemetry::renew_span(&entry.claim)).await {
            Ok(answer) => _ = self.claims.apply_renewed(&entry, &renewal, sent, answer),
            Err((failure, error)) => {
                if failure == Failure::Refused {
                    telemetry::renewal_refused(&entry.claim, &error);
                }
                // A try that the deadline cut short says less than the failure before it.
                let was_cut_short = failure == Failure::TimedOut && until - sent < MIN_TRY_TIMEOUT;
                if !was_cut_short || entry.renewal_error().is_none() {
                    entry.set_renewal_error(Some(error));
                }
                self.claims.apply(&entry, Event::RenewalFailed(failure));
            }
        }
    }

    async fn release(self: Arc<Self>, entry: Arc<Entry>, permit: Permit, until: Instant) {
        let release = self.claims.release_request(&entry);
        let trying = self
            .requests
            .try_once(permit, until, self.requests.store.release(&release));
        let event = match trying
            .instrument(telemetry::release_span(&entry.claim))
            .await
        {
            Ok(_) => Event::ReleaseAnswered,
            Err((failure, error)) => {
                if failure == Failure::Refused {
                    telemetry::release_abandoned(&entry.claim, &error);
                    self.claims
                        .pending_releases
                        .note_failure(&error.about(entry.claim.name()));
                }
                Event::ReleaseFailed(failure)
            }
        };
        self.claims.apply(&entry, event);
    }
}

//! Requests to a store, bounded in time and resent while it is unavailable.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};

use super::pace::{Backoff, LEAST_PATIENCE, MOST_PATIENCE, patience};
use super::telemetry;
use crate::{DistLock, Error, ErrorKind, Result};

pub(super) struct Channel {
    pub(super) store: Arc<dyn DistLock>,
    reconnects: AtomicU64,
}

pub(super) struct Answer<T> {
    pub(super) value: T,
    /// When the try that was answered began. Validity counts from here.
    pub(super) sent: Instant,
    /// Whether an earlier try may have reached the store too.
    pub(super) resent: bool,
}

impl Channel {
    pub(super) fn new(store: Arc<dyn DistLock>) -> Self {
        Self {
            store,
            reconnects: AtomicU64::new(0),
        }
    }

    /// Sends until there is an answer, an error that no resend can mend, or `until` has passed.
    /// `lease` sets the pace.
    pub(super) async fn ask<T, F: Future<Output = Result<T>>>(
        &self,
        lease: Duration,
        until: Instant,
        mut send: impl FnMut() -> F,
    ) -> Result<Answer<T>> {
        let mut patience = patience(lease);
        let mut backoff = Backoff::new(lease);
        let mut last_failure = None;
        loop {
            let sent = Instant::now();
            let mut silence = Silence::begin(self, sent);
            let outcome = timeout_at(until.min(sent + patience), send()).await;
            silence.broken = outcome.is_ok();
            drop(silence);
            let error = match outcome {
                Ok(Ok(value)) => {
                    return Ok(Answer {
                        value,
                        sent,
                        resent: last_failure.is_some(),
                    });
                }
                Ok(Err(error)) => error,
                Err(_) => {
                    patience = (patience * 2).min(MOST_PATIENCE);
                    // A try that the deadline cut short says less than the failure before it.
                    let earlier = last_failure
                        .take()
                        .filter(|_| sent.elapsed() < LEAST_PATIENCE);
                    earlier.unwrap_or_else(|| Error::unavailable("no answer in time"))
                }
            };
            telemetry::request_failed(&error);
            if error.kind() != ErrorKind::Unavailable {
                return Err(error);
            }
            sleep_until(until.min(Instant::now() + backoff.next_pause())).await;
            if Instant::now() >= until {
                return Err(error);
            }
            last_failure = Some(error);
        }
    }
}

/// Has the store reconnect if a try ends unanswered, whether it timed out or was cancelled.
struct Silence<'a> {
    channel: &'a Channel,
    since: Instant,
    reconnects_before: u64,
    broken: bool,
}

impl<'a> Silence<'a> {
    fn begin(channel: &'a Channel, since: Instant) -> Self {
        Self {
            channel,
            since,
            reconnects_before: channel.reconnects.load(Ordering::Relaxed),
            broken: false,
        }
    }
}

impl Drop for Silence<'_> {
    fn drop(&mut self) {
        if self.broken || self.since.elapsed() < LEAST_PATIENCE {
            return;
        }
        // All the requests on a dead connection time out; only the first may replace it.
        let (before, order) = (self.reconnects_before, Ordering::Relaxed);
        if self
            .channel
            .reconnects
            .compare_exchange(before, before + 1, order, order)
            .is_ok()
        {
            self.channel.store.reconnect();
        }
    }
}

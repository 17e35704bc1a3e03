//! Sends requests to a store: bounded in time, and again while it is unavailable.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};

use super::admission::{Admission, Class, Permit};
use super::claim_state::Failure;
use super::outage_log::OutageLog;
use super::telemetry;
use super::timing::{Backoff, MIN_TRY_TIMEOUT, jittered};
use crate::{DistLock, Error, ErrorKind, Result};

/// The requests on one handle of the store. A client has two: its callers', and its watchdog's.
pub(super) struct Requests {
    pub(super) store: Arc<dyn DistLock>,
    pub(super) admission: Arc<Admission>,
    outage_log: Arc<OutageLog>,
    reconnects: AtomicU64,
}

pub(super) struct Answer<T> {
    pub(super) value: T,
    /// When the try that was answered began. Validity counts from here.
    pub(super) sent: Instant,
    /// Whether an earlier try may have reached the store too.
    pub(super) resent: bool,
}

impl Requests {
    pub(super) fn new(store: Arc<dyn DistLock>, outage_log: Arc<OutageLog>) -> Self {
        Self {
            admission: Arc::new(Admission::new(store.limits().sharded)),
            store,
            outage_log,
            reconnects: AtomicU64::new(0),
        }
    }

    /// Sends until there is an answer, an error that no resend can mend, or `until` has passed.
    ///
    /// `lease` scales the timeouts and pauses. `request` is given the time that its try begins.
    pub(super) fn send<T, F: Future<Output = Result<T>>>(
        &self,
        class: Class,
        lease: Duration,
        until: Instant,
        request: impl FnMut(Instant) -> F,
    ) -> impl Future<Output = Result<Answer<T>>> {
        self.send_at_most(u64::MAX, class, lease, until, request)
    }

    /// Like [`send`](Self::send), but also gives up after this many tries.
    pub(super) async fn send_at_most<T, F: Future<Output = Result<T>>>(
        &self,
        mut tries: u64,
        class: Class,
        lease: Duration,
        until: Instant,
        mut request: impl FnMut(Instant) -> F,
    ) -> Result<Answer<T>> {
        let mut permit = match self.admission.try_admit(class) {
            Some(permit) => permit,
            None => Box::pin(self.wait_for_admission(class, until)).await?,
        };
        let (mut backoff, mut resent, mut last_error) = (Backoff::default(), false, None);
        loop {
            let sent = permit.sent;
            let try_until = until.min(sent + backoff.try_timeout(lease));
            let error = match self.try_once(permit, try_until, request(sent)).await {
                Ok(value) => {
                    return Ok(Answer {
                        value,
                        sent,
                        resent,
                    });
                }
                Err((Failure::Refused, error)) => return Err(error),
                Err((Failure::Unavailable, error)) => {
                    resent |= !error.is_unsent();
                    error
                }
                Err((Failure::TimedOut, error)) => {
                    resent = true;
                    backoff.note_timeout();
                    // A try that the deadline cut short says less than the failure before it.
                    last_error
                        .filter(|_| sent.elapsed() < MIN_TRY_TIMEOUT)
                        .unwrap_or(error)
                }
            };
            tries -= 1;
            if tries == 0 {
                return Err(error);
            }
            sleep_until(until.min(Instant::now() + jittered(backoff.next_pause(lease)))).await;
            if Instant::now() >= until {
                return Err(error);
            }
            let admitted = timeout_at(until, self.admission.admit(Class::Retry)).await;
            permit = admitted.map_err(|_| error.clone())?;
            last_error = Some(error);
        }
    }

    /// In a long queue every request would leave just before its deadline, and none would be
    /// answered in time. So one that cannot leave early enough does not leave at all.
    async fn wait_for_admission(&self, class: Class, until: Instant) -> Result<Permit> {
        let began = Instant::now();
        let leave_by = until - MIN_TRY_TIMEOUT.min((until - began) / 2);
        if let Ok(permit) = timeout_at(leave_by, self.admission.admit(class)).await {
            return Ok(permit);
        }
        let refusal = self.admission.refusal(class, began);
        sleep_until(until).await;
        Err(refusal)
    }

    pub(super) async fn try_once<T>(
        &self,
        permit: Permit,
        until: Instant,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T, (Failure, Error)> {
        let mut in_flight = InFlight {
            requests: self,
            permit,
            reconnects_before: self.reconnects.load(Relaxed),
            ended: false,
        };
        let outcome = timeout_at(until, request).await;
        in_flight.ended = outcome.is_ok();
        let (failure, error) = match outcome {
            Ok(Ok(value)) => {
                in_flight.note_answer();
                return Ok(value);
            }
            Ok(Err(error)) if error.kind() == ErrorKind::Unavailable => {
                in_flight.permit.note_failure(&error);
                // One failure may only mean that an idle connection was closed.
                if in_flight.permit.class == Class::Retry {
                    self.outage_log.note_failure(&error, in_flight.permit.sent);
                }
                (Failure::Unavailable, error)
            }
            // The claim ended before its request was made, so this says nothing of the store.
            Ok(Err(error)) if error.kind() == ErrorKind::Lost => (Failure::Refused, error),
            Ok(Err(error)) => {
                in_flight.note_answer();
                (Failure::Refused, error)
            }
            Err(_) => (Failure::TimedOut, Error::no_answer()),
        };
        telemetry::request_failed(&error);
        Err((failure, error))
    }
}

/// Has the store reconnect if a try goes unanswered, whether it timed out or was cancelled.
struct InFlight<'a> {
    requests: &'a Requests,
    permit: Permit,
    reconnects_before: u64,
    ended: bool,
}

impl InFlight<'_> {
    fn note_answer(&self) {
        self.permit.note_answer();
        self.requests.outage_log.note_answer();
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        if self.ended || self.permit.sent.elapsed() < MIN_TRY_TIMEOUT {
            return;
        }
        let error = Error::no_answer();
        if self.permit.note_failure(&error) || self.permit.class == Class::Retry {
            self.requests
                .outage_log
                .note_failure(&error, self.permit.sent);
        }
        // All the requests on a dead connection time out; only the first may replace it.
        let (reconnects, before) = (&self.requests.reconnects, self.reconnects_before);
        if reconnects
            .compare_exchange(before, before + 1, Relaxed, Relaxed)
            .is_ok()
        {
            self.requests.store.reconnect();
        }
    }
}

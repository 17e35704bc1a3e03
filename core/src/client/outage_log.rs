//! Logs once when a client's outage begins, and once when it ends.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::telemetry;
use crate::Error;

/// A store that is partly down, such as a cluster with a dead node, answers and fails by turns.
/// A recovery is brief if it lasts less than `STEADY`. After this many in a row, an outage is over
/// only once nothing has failed for `STEADY`.
const MAX_BRIEF_RECOVERIES: u32 = 2;
const STEADY: Duration = Duration::from_secs(10);

/// Shared by the callers' requests and the watchdog's, so that they report one outage between them.
#[derive(Default)]
pub(super) struct OutageLog {
    /// Spares answers the mutex while all is well.
    in_outage: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    outage: Option<Outage>,
    last_ended: Option<Instant>,
    brief_recoveries: u32,
}

struct Outage {
    began: Instant,
    last_failure: Instant,
}

impl OutageLog {
    /// `sent` is when the request that failed had left.
    pub(super) fn note_failure(&self, cause: &Error, sent: Instant) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if let Some(outage) = &mut state.outage {
            outage.last_failure = now;
            return;
        }
        // Requests that were swallowed by the last outage time out after its end.
        if state.last_ended > Some(sent) {
            return;
        }
        state.brief_recoveries = match state.last_ended {
            Some(ended) if now < ended + STEADY => state.brief_recoveries + 1,
            _ => 0,
        };
        state.outage = Some(Outage {
            began: now,
            last_failure: now,
        });
        self.in_outage.store(true, Relaxed);
        drop(state);
        telemetry::outage_began(cause);
    }

    pub(super) fn note_answer(&self) {
        if !self.in_outage.load(Relaxed) {
            return;
        }
        let (mut state, now) = (self.state.lock(), Instant::now());
        let is_trusted = state.brief_recoveries < MAX_BRIEF_RECOVERIES;
        let is_over = |outage: &mut Outage| is_trusted || now >= outage.last_failure + STEADY;
        let Some(outage) = state.outage.take_if(is_over) else {
            return;
        };
        state.last_ended = Some(now);
        self.in_outage.store(false, Relaxed);
        drop(state);
        telemetry::outage_ended(now - outage.began);
    }
}

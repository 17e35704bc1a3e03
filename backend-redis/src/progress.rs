//! Tells a line that has stalled from one that is healthy, or merely slow.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A line that has answered more lately than this is not the one that kept a request waiting.
const LEAST_PATIENCE: Duration = Duration::from_millis(200);

/// A dial takes several round trips. If each late request cut it short, a slow link would never
/// come up, so it gets longer, and longer again after each failure.
const DIALING_PATIENCE: Duration = Duration::from_secs(1);
const MOST_PATIENCE: Duration = Duration::from_secs(4);

pub(crate) struct Progress(Mutex<State>);

struct State {
    unanswered: usize,
    /// When the last exchange ended, or the first began after a rest.
    since: Instant,
    patience: Duration,
}

impl Progress {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(State {
            unanswered: 0,
            since: Instant::now(),
            patience: LEAST_PATIENCE,
        }))
    }

    /// An exchange that is cancelled stays unanswered.
    pub(crate) async fn track<T>(&self, exchange: impl Future<Output = T>) -> T {
        {
            let mut state = self.0.lock();
            if state.unanswered == 0 {
                state.since = Instant::now();
            }
            state.unanswered += 1;
        }
        let outcome = exchange.await;
        let mut state = self.0.lock();
        *state = State {
            unanswered: state.unanswered.saturating_sub(1),
            since: Instant::now(),
            patience: LEAST_PATIENCE,
        };
        outcome
    }

    pub(crate) fn allow_for_dialing(&self) {
        let mut state = self.0.lock();
        state.patience = state.patience.max(DIALING_PATIENCE);
    }

    pub(crate) fn is_stalled(&self) -> bool {
        let state = self.0.lock();
        state.unanswered > 0 && state.since.elapsed() >= state.patience
    }

    pub(crate) fn give_up(&self) {
        let mut state = self.0.lock();
        state.unanswered = 0;
        state.patience = (2 * state.patience).min(MOST_PATIENCE);
    }
}

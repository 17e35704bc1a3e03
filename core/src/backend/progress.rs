//! Tells a connection that has stalled from one that is healthy, or merely slow.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A connection that has answered more lately than this is not the one that kept a request waiting.
const LEAST_PATIENCE: Duration = Duration::from_millis(200);

/// A dial takes several round trips. If each late request cut it short, a slow link would never
/// come up, so it gets longer, and longer again after each failure.
const DIALING_PATIENCE: Duration = Duration::from_secs(1);
const MOST_PATIENCE: Duration = Duration::from_secs(4);

/// Follows the exchanges on one connection, so that
/// [`DistLock::reconnect`](super::DistLock::reconnect) can spare one that still answers.
///
/// A [`ManagedConnection`](super::ManagedConnection) has one built in.
#[derive(Debug)]
pub struct Progress(Mutex<State>);

#[derive(Debug)]
struct State {
    unanswered: usize,
    /// When the last exchange ended, or the first began after a rest.
    since: Instant,
    patience: Duration,
}

impl Default for Progress {
    fn default() -> Self {
        Self(Mutex::new(State {
            unanswered: 0,
            since: Instant::now(),
            patience: LEAST_PATIENCE,
        }))
    }
}

impl Progress {
    /// Runs an exchange. One that is cancelled stays unanswered.
    pub async fn track<T>(&self, exchange: impl Future<Output = T>) -> T {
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

    /// Call when a dial begins.
    pub fn allow_for_dialing(&self) {
        let mut state = self.0.lock();
        state.patience = state.patience.max(DIALING_PATIENCE);
    }

    /// Whether an exchange is under way, and none has ended for too long.
    pub fn is_stalled(&self) -> bool {
        let state = self.0.lock();
        state.unanswered > 0 && state.since.elapsed() >= state.patience
    }

    /// Call when the connection is given up.
    pub fn give_up(&self) {
        let mut state = self.0.lock();
        state.unanswered = 0;
        state.patience = (2 * state.patience).min(MOST_PATIENCE);
    }
}

//! State the releases that the watchdog has yet to make, so that an exit can wait for them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::{Error, Result};

/// An exit goes on waiting while the store answers releases, and gives up after this long without.
const EXIT_WAIT: Duration = Duration::from_secs(2);

/// Elsewhere, a return from `main` ends the process without running that thread's destructors.
const MAIN_THREAD_CAN_WAIT_AT_EXIT: bool = cfg!(any(
    all(target_os = "linux", target_env = "gnu"),
    target_os = "macos"
));

pub(super) struct PendingReleases {
    /// Blocking for a watchdog on the caller's own runtime would only keep it from running.
    watchdog_has_thread: bool,
    state: Mutex<State>,
    one_ended: Condvar,
    none_left: Notify,
}

struct State {
    /// The numbers of the claims, which rise in the order in which they were made.
    claims: BTreeSet<u64>,
    last_added: Instant,
    last_answered: Instant,
    failure: Option<Error>,
}

impl PendingReleases {
    pub(super) fn new(watchdog_has_thread: bool) -> Self {
        let now = Instant::now();
        let state = State {
            claims: BTreeSet::new(),
            last_added: now,
            last_answered: now,
            failure: None,
        };
        Self {
            watchdog_has_thread,
            state: Mutex::new(state),
            one_ended: Condvar::new(),
            none_left: Notify::new(),
        }
    }

    pub(super) fn add(&self, claim: u64) {
        let mut state = self.state.lock();
        state.claims.insert(claim);
        state.last_added = Instant::now();
    }

    pub(super) fn remove(&self, claim: u64, was_answered: bool) {
        let mut state = self.state.lock();
        state.claims.remove(&claim);
        if was_answered {
            state.last_answered = Instant::now();
        }
        self.one_ended.notify_all();
        if state.claims.is_empty() {
            self.none_left.notify_waiters();
        }
    }

    /// Call before the release is [removed](Self::remove).
    pub(super) fn note_failure(&self, error: &Error) {
        self.state
            .lock()
            .failure
            .get_or_insert_with(|| error.clone());
    }

    /// The first failure since this was last called.
    pub(super) fn take_failure(&self) -> Option<Error> {
        self.state.lock().failure.take()
    }

    /// Waits until none is left, and fails once none has been answered for `limit`.
    pub(super) async fn finished(&self, limit: Duration) -> Result<()> {
        loop {
            let none_left = self.none_left.notified();
            let last_answered = {
                let state = self.state.lock();
                if state.claims.is_empty() {
                    return Ok(());
                }
                state.last_answered
            };
            let timed_out = timeout(limit, none_left).await.is_err();
            if timed_out && self.state.lock().last_answered == last_answered {
                return Err(Error::unavailable(
                    "not every lock could be released in time",
                ));
            }
        }
    }

    /// Does not wait for claims that are made meanwhile, so other threads cannot keep it waiting.
    fn block_until_finished(&self) {
        let mut state = self.state.lock();
        let (newest, last_added) = (state.claims.last().copied(), state.last_added);
        while self.watchdog_has_thread
            && state
                .claims
                .first()
                .is_some_and(|&oldest| Some(oldest) <= newest)
        {
            let until = last_added.max(state.last_answered) + EXIT_WAIT;
            if self.one_ended.wait_until(&mut state, until).timed_out() {
                return;
            }
        }
    }

    /// Has this thread wait for the releases when it ends, so that a drop need not block.
    pub(super) fn wait_at_thread_exit(self: &Arc<Self>) {
        thread_local!(static WAITS: RefCell<Vec<BlockOnDrop>> = const { RefCell::new(Vec::new()) });
        _ = WAITS.try_with(|waits| {
            let mut waits = waits.borrow_mut();
            waits.retain(|wait| wait.0.strong_count() > 0);
            if !waits
                .iter()
                .any(|wait| wait.0.as_ptr() == Arc::as_ptr(self))
            {
                waits.push(BlockOnDrop(Arc::downgrade(self)));
            }
        });
    }
}

struct BlockOnDrop(Weak<PendingReleases>);

impl Drop for BlockOnDrop {
    fn drop(&mut self) {
        if let Some(releases) = self.0.upgrade() {
            releases.block_until_finished();
        }
    }
}

/// Shared by a client's clones. When the last has gone, the process may be about to exit.
pub(super) struct WaitBeforeExit(pub(super) Arc<PendingReleases>);

impl Drop for WaitBeforeExit {
    fn drop(&mut self) {
        // A thread that runs async code has other work, so it waits only when it ends.
        let runs_async_code = tokio::runtime::Handle::try_current().is_ok();
        let can_wait_at_exit =
            MAIN_THREAD_CAN_WAIT_AT_EXIT || std::thread::current().name() != Some("main");
        if runs_async_code && can_wait_at_exit {
            self.0.wait_at_thread_exit();
        } else {
            self.0.block_until_finished();
        }
    }
}

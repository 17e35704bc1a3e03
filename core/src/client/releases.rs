//! Counts background releases, so that an exiting process can wait for them.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use crate::Error;

/// An exit waits until this long after the latest release began, however many handles it drops.
const EXIT_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Releases {
    /// Blocking for a task on the caller's own runtime would only keep it from running.
    on_own_thread: bool,
    tally: Mutex<Tally>,
    none_left: Condvar,
    none_left_async: Notify,
}

struct Tally {
    pending: usize,
    latest_start: Instant,
    failure: Option<Error>,
}

impl Releases {
    pub(super) fn new(on_own_thread: bool) -> Self {
        let tally = Mutex::new(Tally {
            pending: 0,
            latest_start: Instant::now(),
            failure: None,
        });
        Self {
            on_own_thread,
            tally,
            none_left: Condvar::new(),
            none_left_async: Notify::new(),
        }
    }

    pub(super) fn begin(self: &Arc<Self>) -> Pending {
        let mut tally = self.tally.lock();
        tally.pending += 1;
        tally.latest_start = Instant::now();
        Pending(Some(self.clone()))
    }

    pub(super) async fn finished(&self) {
        loop {
            let none_left = self.none_left_async.notified();
            if self.tally.lock().pending == 0 {
                return;
            }
            none_left.await;
        }
    }

    /// The latest failure since this was last called.
    pub(super) fn take_failure(&self) -> Option<Error> {
        self.tally.lock().failure.take()
    }

    /// Has this thread wait briefly when it ends. That covers a guard that outlives every `Client`,
    /// and a client in a `static`, while dropping a guard still never blocks.
    pub(super) fn wait_at_thread_exit(self: &Arc<Self>) {
        thread_local!(static AT_EXIT: RefCell<Vec<WaitOnDrop>> = const { RefCell::new(Vec::new()) });
        _ = AT_EXIT.try_with(|waits| {
            let mut waits = waits.borrow_mut();
            waits.retain(|wait| wait.0.strong_count() > 0);
            if !waits
                .iter()
                .any(|wait| wait.0.as_ptr() == Arc::as_ptr(self))
            {
                waits.push(self.wait_on_drop());
            }
        });
    }

    pub(super) fn wait_on_drop(self: &Arc<Self>) -> WaitOnDrop {
        WaitOnDrop(Arc::downgrade(self))
    }
}

/// Blocks briefly when dropped, if releases are in flight.
pub(super) struct WaitOnDrop(Weak<Releases>);

impl Drop for WaitOnDrop {
    fn drop(&mut self) {
        if let Some(releases) = self.0.upgrade().filter(|releases| releases.on_own_thread) {
            let mut tally = releases.tally.lock();
            let until = tally.latest_start + EXIT_WAIT;
            releases
                .none_left
                .wait_while_until(&mut tally, |tally| tally.pending > 0, until);
        }
    }
}

/// One release in flight, until it is finished or dropped.
pub(super) struct Pending(Option<Arc<Releases>>);

impl Pending {
    pub(super) fn finish(&mut self) {
        let Some(releases) = self.0.take() else {
            return;
        };
        let mut tally = releases.tally.lock();
        tally.pending -= 1;
        if tally.pending == 0 {
            releases.none_left.notify_all();
            releases.none_left_async.notify_waiters();
        }
    }

    pub(super) fn fail(self, error: Error) {
        if let Some(releases) = &self.0 {
            releases.tally.lock().failure = Some(error);
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.finish();
    }
}

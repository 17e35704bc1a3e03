//! Elections from a plain thread.

use std::future::ready;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use super::{Hold, Lock};
use crate::Result;

/// A flag wakes nobody, so it is read this often.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(50);

impl Lock {
    /// Takes part in an election until the client is shut down: see [`crate::Lock::campaign`].
    ///
    /// A thread cannot be stopped from outside, so the work must return once
    /// [`Term::is_ending`]. Returning earlier resigns.
    ///
    /// A shutdown releases the lock even while the work runs. To stop without overlapping the next
    /// leader, use [`campaign_until`](Self::campaign_until).
    pub fn campaign(self, work: impl FnMut(&Term)) -> Result<()> {
        self.campaign_until(Arc::default(), work)
    }

    /// Like [`campaign`](Self::campaign), but also gives `Ok` once `stop` is set, as by a signal handler.
    ///
    /// A leader is then told through [`Term::is_ending`], and keeps the lock until its work returns.
    pub fn campaign_until(self, stop: Arc<AtomicBool>, mut work: impl FnMut(&Term)) -> Result<()> {
        let Self { lock, driver } = self;
        let stopped = async {
            while !stop.load(SeqCst) {
                sleep(STOP_POLL_INTERVAL).await;
            }
        };
        driver.block_on(lock.campaign_until(stopped, |term| {
            let stop = stop.clone();
            let hold = Hold {
                hold: crate::Hold::clone(&term),
                driver: driver.clone(),
            };
            // Outside the runtime, so that the work can make blocking calls.
            block_in_place(|| work(&Term { term, hold, stop }));
            ready(())
        }))
    }
}

/// One period as leader: see [`crate::Term`].
#[derive(Clone, Debug)]
pub struct Term {
    term: crate::Term,
    hold: Hold,
    /// The campaign cannot pass a stop on, as the work has its thread.
    stop: Arc<AtomicBool>,
}

impl Term {
    /// Blocks until it is time to wind down and return.
    pub fn ending(&self) {
        self.hold.driver.block_on(async {
            while !self.is_ending() {
                _ = timeout(STOP_POLL_INTERVAL, self.term.ending()).await;
            }
        });
    }

    /// Whether it is time to wind down and return.
    pub fn is_ending(&self) -> bool {
        self.term.is_ending() || self.stop.load(SeqCst)
    }
}

impl Deref for Term {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.hold
    }
}

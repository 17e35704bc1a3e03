//! Gathers the signals that are meant for the job, so that each is passed on once.

use std::io;
use std::time::Duration;

use nix::sys::signal::Signal::{SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
use tokio::time::{Instant, sleep_until};

use crate::signals::Signals;

/// `timeout` and others signal a process and then its group, so one signal can arrive twice. Holding
/// it back merges the two, and loses none that is sent after the job has seen the first.
const MERGE_WITHIN: Duration = Duration::from_millis(50);

pub(super) struct Forwarder {
    signals: Signals,
    pending: Vec<i32>,
    due: Instant,
}

impl Forwarder {
    /// `signals` are those that would end this process. This adds the rest.
    pub(super) fn new(mut signals: Signals, has_terminal: bool) -> io::Result<Self> {
        signals.catch_too(&[SIGWINCH, SIGURG, SIGTSTP, SIGCONT])?;
        // A terminal sends these for what our own group does.
        if !has_terminal {
            signals.catch_too(&[SIGTTIN, SIGTTOU])?;
        }
        Ok(Self {
            signals,
            pending: Vec::new(),
            due: Instant::now(),
        })
    }

    pub(super) fn push(&mut self, signal: i32) {
        if self.pending.is_empty() {
            self.due = Instant::now() + MERGE_WITHIN;
        }
        self.pending.retain(|&other| other != signal);
        self.pending.push(signal);
    }

    /// The signals that are due, oldest first. Cancelling this loses none.
    pub(super) async fn next(&mut self) -> Vec<i32> {
        loop {
            tokio::select! {
                signal = self.signals.next() => self.push(signal),
                () = sleep_until(self.due), if !self.pending.is_empty() => {
                    return std::mem::take(&mut self.pending);
                }
            }
        }
    }
}

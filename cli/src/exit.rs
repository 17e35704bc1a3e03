//! Exit statuses, and the failures that lead to them.

use std::io;

use distlock::ErrorKind;
use nix::sys::signal::{Signal, raise};

use crate::signals::uncaught;
use crate::text::say;

pub(crate) const SUCCESS: u8 = 0;
pub(crate) const FAILED: u8 = 1;
pub(crate) const USAGE: u8 = 2;
pub(crate) const UNAVAILABLE: u8 = 69;
pub(crate) const SYSTEM: u8 = 71;
pub(crate) const BUSY: u8 = 75;
pub(crate) const LOST: u8 = 76;
pub(crate) const NOT_RUNNABLE: u8 = 126;
pub(crate) const NOT_FOUND: u8 = 127;

pub(crate) fn by_signal(signal: i32) -> u8 {
    if signal == Signal::SIGINT as i32 {
        // A shell goes on with its script after a Ctrl-C, unless the command died of it.
        uncaught(Signal::SIGINT, || _ = raise(Signal::SIGINT));
    }
    128 + signal as u8
}

/// The exit status, or a failure that is yet to be reported.
pub(crate) type Outcome = Result<u8, Failure>;

pub(crate) struct Failure {
    status: u8,
    message: Option<String>,
}

impl Failure {
    pub(crate) fn new(status: u8, message: impl Into<String>) -> Self {
        Self {
            status,
            message: Some(message.into()),
        }
    }

    pub(crate) fn silent(status: u8) -> Self {
        Self {
            status,
            message: None,
        }
    }

    pub(crate) fn report(self) -> u8 {
        if let Some(message) = self.message {
            say(&message);
        }
        self.status
    }
}

impl From<distlock::Error> for Failure {
    fn from(error: distlock::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::TimedOut => BUSY,
            ErrorKind::Lost => LOST,
            ErrorKind::Invalid | ErrorKind::Unsupported => USAGE,
            _ => UNAVAILABLE,
        };
        Self::new(status, format!("{error:#}"))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // As in `distlock list | head`.
            io::ErrorKind::BrokenPipe => Self::silent(by_signal(Signal::SIGPIPE as i32)),
            _ => Self::new(SYSTEM, error.to_string()),
        }
    }
}

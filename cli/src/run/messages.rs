//! What `distlock` and its supervisor tell each other, as lines of JSON on a socket.
//!
//! The supervisor writes one byte when it is ready. It then reads a [`Plan`] and any number of
//! [`Deadline`]s, and writes [`Report`]s.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

/// The time on a monotonic clock that all the processes of a host share.
pub(super) fn now() -> Duration {
    ClockId::CLOCK_MONOTONIC
        .now()
        .expect("every Unix has a monotonic clock")
        .into()
}

#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    /// The job. On the supervisor's command line, `pkill -f` for the job would match it too.
    pub(super) words: Vec<OsString>,
    pub(super) takes_terminal: bool,
    pub(super) signal_main_only: bool,
    pub(super) is_inside_a_run: bool,
    pub(super) deadline: Deadline,
}

/// Times are on the clock of [`now`], so a message that is delayed gains the job no time.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Deadline {
    pub(super) term_at: Duration,
    pub(super) kill_at: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Started {
        pid: i32,
    },
    NotStarted {
        errno: i32,
    },
    /// The main process was suspended by Ctrl-Z, or by using the terminal from the background.
    Suspended {
        signal: i32,
    },
    /// The supervisor is about to stop the job, or did not start it.
    OutOfTime,
    /// The main process has ended, with this status from `wait`.
    Ended {
        status: i32,
        left_processes: bool,
    },
}

/// One write, so that the lines of two threads do not mix.
pub(super) fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    socket.write_all(&line)
}

//! The job as `distlock` sees it: its processes, its supervisor, and its use of the terminal.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::libc;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgrp, getpid};

use super::messages::{Deadline, Plan, Report};
use super::processes::JobProcesses;
use super::supervisor::{Ready, Supervisor};
use super::terminal::Terminal;
use crate::exit::{self, Failure, LOST, NOT_FOUND, NOT_RUNNABLE};
use crate::nested;
use crate::signals::uncaught;

pub(super) fn cannot_start(program: &OsStr, error: &io::Error) -> Failure {
    let status = if error.kind() == io::ErrorKind::NotFound {
        NOT_FOUND
    } else {
        NOT_RUNNABLE
    };
    Failure::new(status, format!("cannot run {}: {error}", program.display()))
}

pub(super) struct Spec {
    /// The program and its arguments.
    pub(super) words: Vec<OsString>,
    pub(super) variables: Vec<(&'static str, String)>,
    pub(super) signal_main_only: bool,
}

/// Dropping it kills what is left of it.
pub(super) struct Job {
    pub(super) processes: JobProcesses,
    pub(super) supervisor: Supervisor,
    terminal: Option<Terminal>,
    /// Only until the main process has ended.
    signal_main_only: bool,
    /// Every process has had TERM.
    pub(super) had_term: bool,
    /// We have passed an INT on, so it did not come from the terminal to the job alone.
    had_our_interrupt: bool,
}

pub(super) enum Change {
    /// The main process has ended.
    Ended(Ended),
    /// By Ctrl-Z, or by using the terminal from the background.
    Suspended(Signal),
    /// The supervisor has begun to stop it.
    OutOfTime,
}

pub(super) struct Ended {
    status: ExitStatus,
    had_terminal_to_itself: bool,
}

impl Job {
    /// `deadline` is asked once the supervisor is up, just before the job starts.
    pub(super) async fn start(
        spec: Spec,
        terminal: Option<Terminal>,
        deadline: impl FnOnce() -> Result<Deadline, Failure>,
    ) -> Result<Self, Failure> {
        let ready = Ready::start(spec.variables)?;
        let lent = terminal.as_ref().filter(|it| it.is_ours_alone());
        let plan = Plan {
            words: spec.words,
            takes_terminal: lent.is_some(),
            signal_main_only: spec.signal_main_only,
            is_inside_a_run: nested::is_inside_a_run(),
            deadline: deadline()?,
        };
        let mut supervisor = ready.start_job(&plan)?;
        let failure = match supervisor.next_report().await {
            Ok(Report::Started { pid }) => {
                return Ok(Self {
                    processes: JobProcesses::new(Pid::from_raw(pid), supervisor.pid()),
                    supervisor,
                    terminal,
                    signal_main_only: spec.signal_main_only,
                    had_term: false,
                    had_our_interrupt: false,
                });
            }
            Ok(Report::NotStarted { errno }) => {
                cannot_start(&plan.words[0], &io::Error::from_raw_os_error(errno))
            }
            Ok(_) => Failure::new(LOST, "the lock's time ran out before the job could start"),
            Err(failure) => failure,
        };
        lent.iter().for_each(|terminal| terminal.give_to(getpgrp()));
        Err(failure)
    }

    pub(super) fn pass_on(&mut self, signal: i32) {
        // The terminal suspends more than the main process, so all must be continued.
        let main_only = self.signal_main_only && signal != libc::SIGCONT;
        self.had_term |= signal == libc::SIGTERM && !main_only;
        self.had_our_interrupt |= signal == libc::SIGINT;
        self.processes.signal(signal, main_only);
    }

    /// Cancelling this loses no change.
    pub(super) async fn next_change(&mut self) -> Result<Change, Failure> {
        loop {
            match self.supervisor.next_report().await? {
                Report::Ended {
                    status,
                    left_processes,
                } => {
                    self.processes.supervisor.take_if(|_| !left_processes);
                    self.signal_main_only = false;
                    return Ok(Change::Ended(Ended {
                        status: ExitStatus::from_raw(status),
                        had_terminal_to_itself: self.return_terminal() && !self.had_our_interrupt,
                    }));
                }
                Report::Suspended { signal } if self.terminal.is_some() => {
                    return Ok(Change::Suspended(
                        signal.try_into().map_err(io::Error::from)?,
                    ));
                }
                Report::OutOfTime => {
                    self.had_term |= !self.signal_main_only;
                    return Ok(Change::OutOfTime);
                }
                Report::Suspended { .. } | Report::Started { .. } | Report::NotStarted { .. } => {}
            }
        }
    }

    /// Suspends this process too, so that the shell sees it. Returns once it is continued, with the
    /// terminal lent again.
    pub(super) fn follow_suspension(&self, signal: Signal) {
        let Some(terminal) = &self.terminal else {
            return;
        };
        let wants_terminal = signal != Signal::SIGTSTP;
        if !(wants_terminal && terminal.is_ours()) {
            // The rest of our group has had the signal already, unless it went to the job alone.
            let whom = if self.return_terminal() || wants_terminal {
                Pid::from_raw(0)
            } else {
                getpid()
            };
            uncaught(signal, || _ = kill(whom, signal));
        }
        if terminal.is_ours_alone() || (wants_terminal && terminal.is_ours()) {
            terminal.give_to(self.processes.main);
        }
    }

    fn return_terminal(&self) -> bool {
        self.terminal
            .as_ref()
            .is_some_and(|terminal| terminal.take_from(self.processes.main))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.processes.kill();
        self.return_terminal();
    }
}

impl Ended {
    pub(super) fn succeeded(&self) -> bool {
        self.status.success()
    }

    /// The status as a shell reports it. A Ctrl-C that only the job got is sent on to our own group,
    /// so that a script or a loop around `distlock` stops as it would without it.
    pub(super) fn pass_on(self) -> u8 {
        if self.had_terminal_to_itself && self.status.signal() == Some(libc::SIGINT) {
            uncaught(Signal::SIGINT, || _ = killpg(getpgrp(), Signal::SIGINT));
        }
        match self.status.signal() {
            Some(signal) => exit::by_signal(signal),
            None => self.status.code().unwrap_or_default() as u8,
        }
    }
}

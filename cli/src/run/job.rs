//! The job: a child that leads a process group of its own.

use std::ffi::OsStr;
use std::io::{self, PipeReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgrp, getpid};

use super::supervisor::{Order, Supervisor};
use super::terminal::Terminal;
use crate::exit::{self, Failure, NOT_FOUND, NOT_RUNNABLE};
use crate::signals::uncaught;

pub(super) fn cannot_start(program: &OsStr, error: &io::Error) -> Failure {
    let status = if error.kind() == io::ErrorKind::NotFound {
        NOT_FOUND
    } else {
        NOT_RUNNABLE
    };
    Failure::new(status, format!("cannot run {}: {error}", program.display()))
}

/// Dropping it kills what is left of its group.
pub(super) struct Job {
    group: Pid,
    terminal: Option<Terminal>,
}

pub(super) enum Change {
    Ended(Ended),
    /// By the terminal, or for want of it.
    Stopped(Signal),
}

pub(super) struct Ended {
    status: ExitStatus,
    had_terminal: bool,
}

impl Job {
    #[allow(unsafe_code)]
    pub(super) fn start(
        mut command: Command,
        supervisor: &Supervisor,
        lifeline: PipeReader,
    ) -> Result<Self, Failure> {
        let terminal = Terminal::open();
        let lent = terminal
            .as_ref()
            .filter(|terminal| terminal.is_ours_alone());
        let (line, lent_to_child) = (
            supervisor.line.try_clone()?,
            lent.map(Terminal::try_clone).transpose()?,
        );
        let before_exec = move || {
            Order::Watch(getpid()).send(&line)?;
            die_with(&lifeline)?;
            lent_to_child
                .iter()
                .for_each(|terminal| terminal.give_to(getpid()));
            Ok(())
        };
        // SAFETY: the closure makes only system calls that are safe after `fork`.
        let started = unsafe { command.process_group(0).pre_exec(before_exec) }.spawn();
        match started {
            Ok(child) => Ok(Self {
                group: Pid::from_raw(child.id() as i32),
                terminal,
            }),
            Err(error) => {
                lent.iter().for_each(|terminal| terminal.give_to(getpgrp()));
                Err(cannot_start(command.get_program(), &error))
            }
        }
    }

    pub(super) fn has_terminal_access(&self) -> bool {
        self.terminal.is_some()
    }

    /// With `None`, only asks. False if the group is empty.
    pub(super) fn signal(&self, signal: impl Into<Option<Signal>>) -> bool {
        killpg(self.group, signal).is_ok()
    }

    #[allow(unsafe_code)]
    pub(super) fn change(&self) -> io::Result<Option<Change>> {
        let mut raw = 0;
        // SAFETY: `raw` outlives the call. The safe wrapper fails on a death by a real-time signal.
        let changed = unsafe {
            libc::waitpid(
                self.group.as_raw(),
                &mut raw,
                libc::WNOHANG | libc::WUNTRACED,
            )
        };
        let status = ExitStatus::from_raw(raw);
        Ok(match (Errno::result(changed)?, status.stopped_signal()) {
            (0, _) => None,
            (_, None) => Some(Change::Ended(Ended {
                status,
                had_terminal: self.return_terminal(),
            })),
            // Whoever stops the job by hand continues it by hand, and it keeps its lock meanwhile.
            (_, Some(signal)) if signal == libc::SIGSTOP || self.terminal.is_none() => None,
            (_, Some(signal)) => Some(Change::Stopped(signal.try_into()?)),
        })
    }

    /// Stops this process too, so that the shell sees it, and returns once it is continued.
    pub(super) fn follow_stop(&self, signal: Signal) {
        let wants_terminal = signal != Signal::SIGTSTP;
        if wants_terminal && self.terminal.as_ref().is_some_and(Terminal::is_ours) {
            return;
        }
        // The rest of our group has had the signal already, unless it went to the job alone.
        let whom = if self.return_terminal() || wants_terminal {
            Pid::from_raw(0)
        } else {
            getpid()
        };
        uncaught(signal, || _ = kill(whom, signal));
    }

    pub(super) fn resume(&self, stopped_by: Signal) {
        if let Some(terminal) = &self.terminal
            && (terminal.is_ours_alone() || (stopped_by != Signal::SIGTSTP && terminal.is_ours()))
        {
            terminal.give_to(self.group);
        }
        self.signal(Signal::SIGCONT);
    }

    fn return_terminal(&self) -> bool {
        self.terminal
            .as_ref()
            .is_some_and(|terminal| terminal.take_from(self.group))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        self.return_terminal();
    }
}

impl Ended {
    /// The status as a shell reports it. A Ctrl-C that only the job got is sent on to our own group,
    /// so that a script or a loop around `distlock` stops as it would without it.
    pub(super) fn pass_on(self) -> u8 {
        if self.had_terminal && self.status.signal() == Some(libc::SIGINT) {
            uncaught(Signal::SIGINT, || _ = killpg(getpgrp(), Signal::SIGINT));
        }
        match self.status.signal() {
            Some(signal) => exit::by_signal(signal),
            None => self.status.code().unwrap_or_default() as u8,
        }
    }
}

/// Has the kernel kill this process's group when the pipe's last writer closes. The writers are
/// `distlock` and its supervisor, so this covers `pkill -9 distlock`, which kills both.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn die_with(lifeline: &PipeReader) -> io::Result<()> {
    use std::os::fd::AsRawFd;

    const F_SETSIG: i32 = 10;
    // Unlike the original, the copy stays open across `exec`. Shells reuse descriptors below 10.
    // SAFETY: each call takes a descriptor that is open, and an integer.
    let copy = Errno::result(unsafe { libc::fcntl(lifeline.as_raw_fd(), libc::F_DUPFD, 20) })?;
    for (setting, value) in [
        (libc::F_SETOWN, -getpid().as_raw()),
        (F_SETSIG, libc::SIGKILL),
        (libc::F_SETFL, libc::O_ASYNC),
    ] {
        Errno::result(unsafe { libc::fcntl(copy, setting, value) })?;
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn die_with(_lifeline: &PipeReader) -> io::Result<()> {
    Ok(())
}

//! Starts the job's main process, in the supervisor.

use std::io::{self, PipeReader};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::SigSet;
use nix::unistd::{Pid, getpid};

use super::messages::Plan;
use super::terminal::Terminal;

/// The process leads a group of its own, and starts with the signals in `blocked` blocked.
#[allow(unsafe_code)]
pub(super) fn spawn(plan: &Plan, blocked: SigSet, lifeline: PipeReader) -> io::Result<Pid> {
    let terminal = plan.takes_terminal.then(Terminal::open).flatten();
    let before_exec = move || {
        die_with(&lifeline)?;
        if let Some(terminal) = &terminal {
            terminal.give_to(getpid());
        }
        Ok(blocked.thread_set_mask()?)
    };
    let mut command = Command::new(&plan.words[0]);
    command.args(&plan.words[1..]).process_group(0);
    // SAFETY: the closure makes only system calls that are safe after `fork`.
    let child = unsafe { command.pre_exec(before_exec) }.spawn()?;
    Ok(Pid::from_raw(child.id() as i32))
}

/// Has the kernel kill this process's group when the pipe's writer, the supervisor, dies. This covers
/// `pkill -9 -f distlock`, which leaves nobody to do it.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn die_with(lifeline: &PipeReader) -> io::Result<()> {
    use std::os::fd::AsRawFd;

    use nix::errno::Errno;
    use nix::libc;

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

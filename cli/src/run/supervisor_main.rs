//! The supervisor: the job's parent. It knows the lock's deadline, and stops the job in time even if
//! `distlock` has been killed or stopped.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow, kill};
use nix::unistd::{Pid, getpid, getppid};
use serde::de::DeserializeOwned;

use super::messages::{Deadline, Plan, Report, now, send};
use super::processes::{self, JobProcesses};
use super::spawn::spawn;
use crate::exit::{SYSTEM, USAGE};
use crate::signals::ENDING;

/// The longest that the supervisor outlives a job whose `distlock` is dead.
const LOOK_AGAIN: Duration = Duration::from_millis(200);

/// The supervisor's own `main`. `socket` is the number of the descriptor that leads to `distlock`.
pub(crate) fn supervise(socket: Option<OsString>) -> ExitCode {
    let Some(socket) = socket.and_then(|number| inherit(number.to_str()?.parse().ok()?)) else {
        return USAGE.into();
    };
    run_job(&socket).map_or(SYSTEM.into(), |()| ExitCode::SUCCESS)
}

/// Takes over the descriptor, and keeps it from the job.
#[allow(unsafe_code)]
fn inherit(socket: RawFd) -> Option<UnixStream> {
    // SAFETY: `fcntl` fails unless the descriptor is open, and nothing else here owns it.
    unsafe {
        let is_open = libc::fcntl(socket, libc::F_SETFD, libc::FD_CLOEXEC) == 0;
        is_open.then(|| UnixStream::from_raw_fd(socket))
    }
}

fn run_job(mut socket: &UnixStream) -> io::Result<()> {
    let blocked_before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let distlock = getppid();
    processes::adopt_orphans()?;
    let (lifeline, _open_while_we_live) = io::pipe()?;
    let reports = socket.try_clone()?;
    socket.write_all(&[0])?;

    let mut orders = BufReader::new(socket);
    let plan: Plan = receive(&mut orders)?;
    if now() >= plan.deadline.kill_at {
        return send(socket, &Report::OutOfTime);
    }
    let main = match spawn(&plan, blocked_before, lifeline) {
        Ok(main) => main,
        Err(error) => {
            let errno = error.raw_os_error().unwrap_or(libc::EINVAL);
            return send(socket, &Report::NotStarted { errno });
        }
    };
    _ = send(socket, &Report::Started { pid: main.as_raw() });
    let job = JobProcesses::new(main, getpid());
    thread::Builder::new()
        .spawn(move || report_changes(main, &reports))
        .and_then(|_| thread::Builder::new().spawn(move || hand_signals_to(distlock)))
        .inspect_err(|_| job.kill())?;

    enforce_deadline(job, &plan, &mut orders);
    // Staying alive tells `distlock` that nothing went wrong here.
    io::copy(&mut orders, &mut io::sink()).map(drop)
}

/// Returns once it has killed the job, or both the job and `distlock` have gone.
fn enforce_deadline(mut job: JobProcesses, plan: &Plan, orders: &mut BufReader<&UnixStream>) {
    let mut deadline = plan.deadline;
    let (mut orphaned, mut sent_term) = (false, false);
    loop {
        let next = if sent_term {
            deadline.kill_at
        } else {
            deadline.term_at
        };
        let pause = next.saturating_sub(now());
        // Orders that have arrived come before the clock, in case this process was the slow one.
        if orphaned {
            thread::sleep(pause.min(LOOK_AGAIN));
        } else if is_readable(orders, pause) {
            match receive::<Deadline>(orders) {
                // A job that was told to stop does stop, even if the lock is renewed after all.
                Ok(new) if sent_term => deadline.kill_at = deadline.kill_at.min(new.kill_at),
                Ok(new) => deadline = new,
                // An outer run may have killed our `distlock` at a deadline that we do not know.
                Err(_) if plan.is_inside_a_run => return job.kill(),
                Err(_) => orphaned = true,
            }
            continue;
        }
        if !sent_term && now() >= deadline.term_at {
            sent_term = true;
            _ = send(orders.get_ref(), &Report::OutOfTime);
            job.signal(libc::SIGTERM, plan.signal_main_only);
            // A stopped job must run to hear that, but not once the deadline has passed.
            if now() < deadline.kill_at {
                job.signal(libc::SIGCONT, false);
            }
        }
        if now() >= deadline.kill_at || (orphaned && !job.remain()) {
            return job.kill();
        }
    }
}

/// Reaps the job's processes, and tells `distlock` what becomes of the main one.
fn report_changes(main: Pid, socket: &UnixStream) {
    loop {
        let status = match processes::wait_for_child(libc::WUNTRACED) {
            Ok(Some((pid, status))) if pid == main => status,
            Ok(_) | Err(Errno::EINTR) => continue,
            Err(_) => return,
        };
        let report = match libc::WIFSTOPPED(status).then(|| libc::WSTOPSIG(status)) {
            // Whoever stops the job by hand continues it by hand, and it keeps its lock meanwhile.
            Some(libc::SIGSTOP) => continue,
            Some(signal) => Report::Suspended { signal },
            None => Report::Ended {
                status,
                left_processes: processes::reap(),
            },
        };
        _ = send(socket, &report);
    }
}

/// A job that signals its parent means `distlock`.
fn hand_signals_to(distlock: Pid) {
    let signals: SigSet = ENDING.iter().copied().collect();
    while let Ok(signal) = signals.wait()
        && getppid() == distlock
    {
        _ = kill(distlock, signal);
    }
}

fn receive<T: DeserializeOwned>(orders: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    orders.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// May give up early, after a minute.
fn is_readable(orders: &BufReader<&UnixStream>, within: Duration) -> bool {
    let timeout = PollTimeout::from(within.as_micros().div_ceil(1000).min(60_000) as u16);
    let socket = PollFd::new(orders.get_ref().as_fd(), PollFlags::POLLIN);
    !orders.buffer().is_empty() || poll(&mut [socket], timeout).is_ok_and(|ready| ready > 0)
}

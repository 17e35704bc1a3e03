//! `distlock`'s handle on its supervisor.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::signal::unix::{self, SignalKind};

use super::messages::{Deadline, Plan, Report, send};
use super::processes::{self, SUPERVISE};
use crate::exit::{Failure, SYSTEM};

/// A supervisor that waits for its plan.
pub(super) struct Ready {
    process: Child,
    socket: UnixStream,
    /// Our descendants that are no part of the job, such as a shell's `> >(tee log)`.
    bystanders: Vec<Pid>,
}

impl Ready {
    /// The job inherits the supervisor's variables and descriptors.
    pub(super) fn start(variables: Vec<(&str, String)>) -> io::Result<Self> {
        // If the supervisor dies, the job's processes become ours.
        processes::adopt_orphans()?;
        let bystanders = processes::own_descendants();
        let (socket, far_end) = UnixStream::pair()?;
        fcntl(&far_end, FcntlArg::F_SETFD(FdFlag::empty()))?;
        // This still works if the program was upgraded during a long wait.
        let program = if cfg!(target_os = "linux") {
            "/proc/self/exe".into()
        } else {
            std::env::current_exe()?
        };
        // A group of its own keeps it clear of whatever is sent to ours or the job's.
        let process = Command::new(program)
            .arg0("distlock")
            .args([SUPERVISE, &far_end.as_raw_fd().to_string()])
            .envs(variables)
            .process_group(0)
            .spawn()?;
        drop(far_end);
        let mut ready = Self {
            process,
            socket,
            bystanders,
        };
        ready.socket.read_exact(&mut [0])?;
        Ok(ready)
    }

    pub(super) fn start_job(self, plan: &Plan) -> io::Result<Supervisor> {
        let reports = self.socket.try_clone()?;
        let child_changed = unix::signal(SignalKind::child())?;
        send(&self.socket, plan)?;
        // A supervisor that has stopped reading must not block us.
        self.socket.set_nonblocking(true)?;
        Ok(Supervisor {
            reports: BufReader::new(tokio::net::UnixStream::from_std(reports)?).lines(),
            child_changed,
            started: self,
        })
    }
}

impl Drop for Ready {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// A supervisor that has its plan. Dropping it ends the process.
pub(super) struct Supervisor {
    started: Ready,
    reports: Lines<BufReader<tokio::net::UnixStream>>,
    child_changed: unix::Signal,
}

impl Supervisor {
    pub(super) fn pid(&self) -> Pid {
        Pid::from_raw(self.started.process.id() as i32)
    }

    pub(super) fn order(&self, deadline: Deadline) -> Result<(), Failure> {
        send(&self.started.socket, &deadline).map_err(|_| self.kill_job_without_it())
    }

    /// Cancelling this loses no report.
    pub(super) async fn next_report(&mut self) -> Result<Report, Failure> {
        let line = loop {
            tokio::select! {
                line = self.reports.next_line() => break line,
                // If it has been stopped, it cannot tell us of the job's end.
                _ = self.child_changed.recv() => { _ = kill(self.pid(), Signal::SIGCONT); }
            }
        };
        let report = line
            .ok()
            .flatten()
            .and_then(|it| serde_json::from_str(&it).ok());
        report.ok_or_else(|| self.kill_job_without_it())
    }

    fn kill_job_without_it(&self) -> Failure {
        processes::kill_descendants(getpid(), &self.started.bystanders);
        Failure::new(
            SYSTEM,
            "the job's supervisor has gone, so the job was killed",
        )
    }
}

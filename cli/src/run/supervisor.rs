//! A process that knows the lock's deadline, and stops the job in time even if `distlock` has been
//! killed or stopped.

use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::time::ClockId;
use nix::unistd::Pid;

use super::nested;

/// The first argument of a `distlock` that is a supervisor.
pub(crate) const ARGUMENT: &str = "--supervise";

/// The longest that the supervisor sleeps, and so outlives a job whose `distlock` is dead.
const LOOK_AGAIN: Duration = Duration::from_millis(200);

/// The time on a monotonic clock that all the processes of a host share.
pub(super) fn now() -> Duration {
    ClockId::CLOCK_MONOTONIC
        .now()
        .expect("every Unix has a monotonic clock")
        .into()
}

/// Times are on the clock of [`now`], so a message that is delayed gains the job no time.
#[derive(Clone, Copy)]
pub(super) enum Order {
    /// The job's process group, sent by the job itself before it runs anything.
    Watch(Pid),
    TermAt(Duration),
    KillAt(Duration),
}

impl Order {
    /// Does not allocate, so it is safe between `fork` and `exec`.
    pub(super) fn send(self, mut line: &UnixStream) -> io::Result<()> {
        let (kind, value) = match self {
            Self::Watch(group) => (b'W', group.as_raw() as u64),
            Self::TermAt(time) => (b'T', time.as_micros() as u64),
            Self::KillAt(time) => (b'K', time.as_micros() as u64),
        };
        let mut message = [kind; 9];
        message[1..].copy_from_slice(&value.to_le_bytes());
        line.write_all(&message)
    }

    fn receive(mut line: &UnixStream) -> io::Result<Self> {
        let mut message = [0; 9];
        line.read_exact(&mut message)?;
        let [kind, value @ ..] = message;
        let value = u64::from_le_bytes(value);
        Ok(match kind {
            b'W' => Self::Watch(Pid::from_raw(value as i32)),
            b'T' => Self::TermAt(Duration::from_micros(value)),
            _ => Self::KillAt(Duration::from_micros(value)),
        })
    }
}

/// `distlock`'s handle on its supervisor, which is ended when this is dropped.
pub(super) struct Supervisor {
    process: Child,
    pub(super) line: UnixStream,
}

impl Supervisor {
    /// The supervisor keeps `lifeline` open for as long as it lives.
    pub(super) fn start(lifeline: PipeWriter) -> io::Result<Self> {
        let (mut line, far_end) = UnixStream::pair()?;
        // This still works if the program was upgraded during a long wait.
        let program = if cfg!(target_os = "linux") {
            "/proc/self/exe".into()
        } else {
            std::env::current_exe()?
        };
        // A group of its own keeps it clear of whatever is sent to ours or the job's.
        let process = Command::new(program)
            .arg0("distlock")
            .arg(ARGUMENT)
            .process_group(0)
            .stdin(OwnedFd::from(far_end))
            .stdout(lifeline)
            .stderr(Stdio::null())
            .spawn()?;
        line.read_exact(&mut [0])?;
        // A supervisor that has stopped reading must not block us.
        line.set_nonblocking(true)?;
        Ok(Self { process, line })
    }

    /// False if the supervisor can no longer be relied on.
    pub(super) fn order(&self, term_at: Duration, kill_at: Duration) -> bool {
        Order::KillAt(kill_at)
            .send(&self.line)
            .and(Order::TermAt(term_at).send(&self.line))
            .is_ok()
    }

    /// Whether it has begun to stop the job since this was last asked.
    pub(super) fn has_acted(&mut self) -> bool {
        self.line.read_exact(&mut [0]).is_ok()
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// The supervisor's own `main`. It writes a byte when it is ready, and another when it acts.
pub(crate) fn main() {
    _ = SigSet::all().thread_block();
    let Ok(line) = io::stdin()
        .as_fd()
        .try_clone_to_owned()
        .map(UnixStream::from)
    else {
        return;
    };
    let report = || _ = (&line).write_all(&[0]);
    report();

    let (mut group, mut term_at, mut kill_at) = (None, Duration::MAX, Duration::MAX);
    let (mut orphaned, mut acted) = (false, false);
    loop {
        let next = if acted { kill_at } else { term_at };
        let pause = group.map_or(LOOK_AGAIN, |_| next.saturating_sub(now()).min(LOOK_AGAIN));
        // Orders that have arrived come before the clock, in case this process was the slow one.
        if orphaned {
            std::thread::sleep(pause);
        } else if is_readable(&line, pause) {
            match Order::receive(&line) {
                Ok(Order::Watch(job)) => group = Some(job),
                Ok(Order::TermAt(time)) => term_at = time,
                // A job that was told to stop does stop, even if the lock is renewed after all.
                Ok(Order::KillAt(time)) => kill_at = if acted { kill_at.min(time) } else { time },
                Err(_) if group.is_none() => return,
                // An outer run may have killed our `distlock` at a deadline that we do not know.
                Err(_) if nested::is_inside_a_run() => {
                    (orphaned, term_at, kill_at) = (true, Duration::ZERO, Duration::ZERO)
                }
                Err(_) => orphaned = true,
            }
            continue;
        }
        let Some(group) = group else { continue };
        if !acted && now() >= term_at {
            acted = true;
            report();
            _ = killpg(group, Signal::SIGTERM);
            // A stopped job must run to hear that, but not once the deadline has passed.
            _ = killpg(group, (now() < kill_at).then_some(Signal::SIGCONT));
        }
        let overdue = now() >= kill_at;
        if killpg(group, overdue.then_some(Signal::SIGKILL)).is_err() || overdue {
            // Staying alive tells `distlock` that nothing went wrong here.
            _ = io::copy(&mut &line, &mut io::sink());
            return;
        }
    }
}

fn is_readable(line: &UnixStream, within: Duration) -> bool {
    let timeout = PollTimeout::from(within.as_micros().div_ceil(1000) as u16);
    poll(&mut [PollFd::new(line.as_fd(), PollFlags::POLLIN)], timeout).is_ok_and(|ready| ready > 0)
}

//! Finds and signals the job's processes: every descendant that has not left the session.
//!
//! On Linux the supervisor adopts the job's orphans, so they stay its descendants, and `/proc` lists
//! them. Elsewhere only the job's process group can be reached.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::{fs, io};

use nix::errno::Errno;
use nix::libc;
use nix::unistd::{Pid, getpid, getsid};
use tokio::signal::unix::{SignalKind, signal};

/// The first argument of a `distlock` that is a supervisor.
pub(crate) const SUPERVISE: &str = "--supervise";

#[derive(Clone, Copy)]
pub(super) struct JobProcesses {
    /// The main process, which leads the job's group.
    pub(super) main: Pid,
    /// `None` once it is known to have no descendants.
    pub(super) supervisor: Option<Pid>,
    /// The system can then give the number in `main` to a process that is no part of the job.
    group_has_ended: bool,
}

impl JobProcesses {
    pub(super) fn new(main: Pid, supervisor: Pid) -> Self {
        Self {
            main,
            supervisor: Some(supervisor),
            group_has_ended: false,
        }
    }

    /// With `main_only`, the others get it only if the main process has ended.
    pub(super) fn signal(self, signal: i32, main_only: bool) {
        if main_only && !self.group_has_ended && send(self.main, signal) {
            return;
        }
        // An inner run passes the signal on to its own job, which must not get it twice.
        let others = self.list(|process| !process.is_supervisor());
        // Unlike a list, this also reaches a process that is being forked.
        let signalled_group = self.signal_group(signal).then_some(self.main);
        for process in others.iter().filter(|it| Some(it.group) != signalled_group) {
            send(process.pid, signal);
        }
    }

    pub(super) fn kill(self) {
        self.signal_group(libc::SIGKILL);
        if let Some(supervisor) = self.supervisor {
            kill_descendants(supervisor, &[]);
        }
    }

    /// Whether there is any that we may signal.
    pub(super) fn remain(&mut self) -> bool {
        self.group_has_ended = !self.signal_group(0);
        !self.group_has_ended || self.list(|_| true).iter().any(|it| send(it.pid, 0))
    }

    /// Such as `sleep (4711)`.
    pub(super) fn names(self) -> Vec<String> {
        let name = |process: Process| format!("{} ({})", process.name, process.pid);
        self.list(|_| true).into_iter().map(name).collect()
    }

    fn signal_group(self, signal: i32) -> bool {
        !self.group_has_ended && send(Pid::from_raw(-self.main.as_raw()), signal)
    }

    fn list(self, include: impl Fn(&Process) -> bool) -> Vec<Process> {
        self.supervisor
            .map_or_else(Vec::new, |supervisor| descendants(supervisor, include))
    }
}

/// Kills those in this session, except the `spared` and their descendants.
pub(super) fn kill_descendants(ancestor: Pid, spared: &[Pid]) {
    let mut seen = HashSet::new();
    // A process may fork between the listing and its KILL, but not after.
    loop {
        let found = descendants(ancestor, |process| !spared.contains(&process.pid));
        let killed = found
            .iter()
            .filter(|process| seen.insert(process.pid) && send(process.pid, libc::SIGKILL));
        if killed.count() == 0 {
            return;
        }
    }
}

/// This process's present descendants in its session.
pub(super) fn own_descendants() -> Vec<Pid> {
    if !reap() {
        return Vec::new();
    }
    let found = descendants(getpid(), |_| true);
    found.iter().map(|process| process.pid).collect()
}

/// Makes this process the parent of each descendant whose own parent ends.
pub(super) fn adopt_orphans() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_child_subreaper(true)?;
    Ok(())
}

/// As a container's first process, this one inherits every orphan in it.
pub(super) fn reap_in_background() -> io::Result<()> {
    let mut child_changed = signal(SignalKind::child())?;
    tokio::spawn(async move {
        while child_changed.recv().await.is_some() {
            reap();
        }
    });
    Ok(())
}

/// Collects the children that have ended. False if there are no others.
pub(super) fn reap() -> bool {
    loop {
        match wait_for_child(libc::WNOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

/// A child that has changed, and its status. The safe wrapper fails on a real-time signal.
#[allow(unsafe_code)]
pub(super) fn wait_for_child(flags: i32) -> nix::Result<Option<(Pid, i32)>> {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &mut status, flags) })?;
    Ok((pid != 0).then_some((Pid::from_raw(pid), status)))
}

/// Whether it was sent. Signal 0 only asks. The safe wrapper has no real-time signals.
#[allow(unsafe_code)]
fn send(to: Pid, signal: i32) -> bool {
    // SAFETY: the call takes two integers.
    unsafe { libc::kill(to.as_raw(), signal) == 0 }
}

/// Those in this session. A process that is not included hides its own descendants too.
fn descendants(ancestor: Pid, include: impl Fn(&Process) -> bool) -> Vec<Process> {
    let mut children: HashMap<Pid, Vec<Process>> = HashMap::new();
    for process in all_processes() {
        children.entry(process.parent).or_default().push(process);
    }
    let (mut found, mut parents) = (Vec::new(), vec![ancestor]);
    while let Some(parent) = parents.pop() {
        let included = children
            .remove(&parent)
            .into_iter()
            .flatten()
            .filter(&include);
        found.extend(included.inspect(|child| parents.push(child.pid)));
    }
    // Only now, since a process may have had children before it left the session.
    let session = getsid(None);
    found.retain(|process| Ok(process.session) == session);
    found
}

fn all_processes() -> impl Iterator<Item = Process> {
    // The `/proc` of another PID namespace has other processes under the same numbers.
    let is_ours =
        fs::read_link("/proc/self").is_ok_and(|it| it == Path::new(&getpid().to_string()));
    let entries = fs::read_dir("/proc").ok().filter(|_| is_ours);
    entries.into_iter().flatten().filter_map(|entry| {
        let pid = entry.ok()?.file_name().to_str()?.parse().ok()?;
        Process::read(Pid::from_raw(pid))
    })
}

struct Process {
    pid: Pid,
    name: String,
    parent: Pid,
    group: Pid,
    session: Pid,
}

impl Process {
    fn read(pid: Pid) -> Option<Self> {
        // `pid (name) state parent group session ...`, where the name can hold any byte.
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let mut fields = fields.split(' ').skip(1);
        let mut next_pid = || fields.next()?.parse().ok().map(Pid::from_raw);
        Some(Self {
            pid,
            name: name.to_owned(),
            parent: next_pid()?,
            group: next_pid()?,
            session: next_pid()?,
        })
    }

    fn is_supervisor(&self) -> bool {
        let start = format!("distlock\0{SUPERVISE}\0");
        fs::read(format!("/proc/{}/cmdline", self.pid))
            .is_ok_and(|words| words.starts_with(start.as_bytes()))
    }
}

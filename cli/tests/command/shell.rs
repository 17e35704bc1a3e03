//! A scratch home in which scripts find `distlock` on their path.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

/// A bound on what must happen at all, not on how fast.
const PATIENCE: Duration = Duration::from_secs(60);

/// A job that says who it is, and runs until a file named `finish` exists.
pub(crate) const JOB: &str = "sh -c 'echo $$ >pid; until [ -e finish ]; do sleep 0.05; done'";

pub(crate) struct Shell {
    home: TempDir,
    url: Option<String>,
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) status: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Shell {
    pub(crate) fn without_url() -> Self {
        Self {
            home: TempDir::with_prefix("a home?#%41 ").unwrap(),
            url: None,
        }
    }

    pub(crate) fn on(url: impl Into<String>) -> Self {
        Self {
            url: Some(url.into()),
            ..Self::without_url()
        }
    }

    pub(crate) fn on_sqlite() -> Self {
        Self::on("sqlite://locks.db")
    }

    /// In a session of its own, so that the terminal of whoever runs the tests is left alone.
    pub(crate) fn session(&self) -> Command {
        let folder = Path::new(env!("CARGO_BIN_EXE_distlock")).parent().unwrap();
        let mut command = Command::new("env");
        // Tests that were started in the background inherit an ignored Ctrl-C.
        command
            .args(["--default-signal", "setsid"])
            .current_dir(&self.home)
            .env_clear()
            .env("HOME", self.home.path());
        command.env(
            "PATH",
            format!("{}:{}", folder.display(), env::var("PATH").unwrap()),
        );
        command
            .envs(self.url.iter().map(|url| ("DISTLOCK_URL", url)))
            .stdin(Stdio::null());
        command
    }

    pub(crate) fn run(&self, script: &str) -> Ran {
        let output = self
            .session()
            .args(["bash", "-c", &format!("{script}\nexit $?")])
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran {
            status: output.status.code().unwrap(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    /// The output of a script that must succeed.
    pub(crate) fn out(&self, script: &str) -> String {
        let ran = self.run(script);
        assert_eq!(ran.status, 0, "{script}: {ran:?}");
        ran.out
    }

    pub(crate) fn start(&self, command: &str) -> Running {
        Running(
            self.session()
                .args(["bash", "-c", &format!("exec {command}")])
                .spawn()
                .unwrap(),
        )
    }

    pub(crate) fn home(&self) -> &Path {
        self.home.path()
    }

    /// Writes an executable shell script.
    pub(crate) fn script(&self, file: &str, text: &str) {
        // By a child, since a descriptor open for writing here could leak into another test's fork.
        let mut write = self.session();
        write.args([
            "sh",
            "-c",
            r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#,
            file,
            text,
        ]);
        assert!(write.status().unwrap().success());
    }

    pub(crate) fn await_text(&self, file: &str, text: &str) {
        eventually(text, || self.read(file)?.contains(text).then_some(()));
    }

    pub(crate) fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.home.path().join(file)).ok()
    }

    /// Waits for a job to write its process id.
    pub(crate) fn pid_in(&self, file: &str) -> Pid {
        Pid::from_raw(eventually(file, || {
            self.read(file)?.strip_suffix('\n')?.parse().ok()
        }))
    }

    pub(crate) fn status(&self, name: &str) -> serde_json::Value {
        serde_json::from_str(&self.out(&format!("distlock status --json {name}"))).unwrap()
    }

    pub(crate) fn await_waiter(&self, name: &str) {
        eventually("a waiter", || self.status(name)["waiters"].get(0).cloned());
    }
}

pub(crate) struct Running(pub(crate) Child);

impl Running {
    pub(crate) fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub(crate) fn status(&mut self) -> Option<i32> {
        eventually("its exit", || self.0.try_wait().unwrap()).code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub(crate) fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// A zombie does not run.
pub(crate) fn is_running(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub(crate) fn await_end(pid: Pid) {
    eventually("a process to end", || (!is_running(pid)).then_some(()));
}

//! The command under an interactive shell, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

use crate::shell::{JOB, Running, Shell, await_end, eventually};

struct Terminal {
    keyboard: File,
    screen: Arc<Mutex<String>>,
    _bash: Running,
}

impl Terminal {
    fn open(shell: &Shell) -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        let end = || pty.slave.try_clone().unwrap();
        let mut bash = shell.session();
        bash.args(["--ctty", "bash", "--norc", "--noediting", "-i"])
            .env("PS1", "prompt> ");
        let bash = Running(
            bash.stdin(end())
                .stdout(end())
                .stderr(end())
                .spawn()
                .unwrap(),
        );

        let (keyboard, screen) = (File::from(pty.master), Arc::new(Mutex::new(String::new())));
        let (mut output, shown) = (keyboard.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut chunk = [0; 1024];
            while let Ok(length @ 1..) = output.read(&mut chunk) {
                *shown.lock().unwrap() += &String::from_utf8_lossy(&chunk[..length]);
            }
        });
        let terminal = Self {
            keyboard,
            screen,
            _bash: bash,
        };
        terminal.expect("prompt> ");
        terminal
    }

    fn press(&self, keys: &str) {
        (&self.keyboard).write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for the text, and forgets the screen up to its end.
    fn expect(&self, text: &str) {
        eventually(text, || {
            let mut screen = self.screen.lock().unwrap();
            let end = screen.find(text)? + text.len();
            screen.drain(..end);
            Some(())
        });
    }

    fn expect_status(&self, status: u8) {
        self.expect("prompt> ");
        self.press("echo status=$?\n");
        self.expect(&format!("status={status}"));
    }
}

const ASKS: &str = "sh -c 'echo $$ >pid; read word; echo got-$word'";

#[test]
fn the_job_reads_the_terminal_also_in_a_pipeline() {
    for rest in ["", "| cat"] {
        let shell = Shell::on_sqlite();
        let terminal = Terminal::open(&shell);
        terminal.press(&format!("distlock run a -- {ASKS} {rest}\n"));
        shell.pid_in("pid");
        terminal.press("hello\n");
        terminal.expect("got-hello");
        terminal.expect_status(0);
    }
}

#[test]
fn a_script_has_the_terminal_back_after_the_job() {
    let shell = Shell::on_sqlite();
    let terminal = Terminal::open(&shell);
    terminal.press("sh -c 'distlock run a -- no-such-job; distlock run a -- true; read word; echo got-$word'\nhello\n");
    terminal.expect("got-hello");
}

#[test]
fn ctrl_c_ends_the_job_and_the_loop_around_it() {
    let shell = Shell::on_sqlite();
    let terminal = Terminal::open(&shell);
    terminal.press(&format!("while :; do distlock run a -- {ASKS}; done\n"));
    let job = shell.pid_in("pid");
    terminal.press("\x03");
    terminal.expect_status(130);
    await_end(job);
    assert_eq!(shell.out("distlock status a"), "a is free\n");
}

#[test]
fn ctrl_z_suspends_the_job_and_fg_resumes_it() {
    let shell = Shell::on_sqlite();
    let terminal = Terminal::open(&shell);
    terminal.press(&format!("distlock run --ttl 5m a -- {ASKS}\n"));
    shell.pid_in("pid");
    terminal.press("\x1a");
    terminal.expect("Stopped");
    terminal.expect("prompt> ");
    terminal.press("fg\nhello\n");
    terminal.expect("got-hello");
    terminal.expect_status(0);
}

#[test]
fn a_waiter_says_who_holds_the_lock() {
    let shell = Shell::on_sqlite();
    let _holder = shell.start(&format!("distlock run --label backup a -- {JOB}"));
    shell.pid_in("pid");
    let terminal = Terminal::open(&shell);
    terminal.press("distlock run a -- true\n");
    terminal.expect("waiting for a, held by backup");
    shell.out("touch finish");
    terminal.expect_status(0);
}

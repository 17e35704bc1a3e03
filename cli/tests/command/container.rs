//! The command as the first process of a container. With no Docker engine, a PID namespace stands in.

use std::env;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use nix::unistd::{getgid, getuid};

use crate::shell::{Running, Shell};

/// The image that a Redis testbed runs in, so start one first. `None` if it runs with no Docker.
static IMAGE: LazyLock<Option<&str>> = LazyLock::new(|| {
    let allowed = env::var("DISTLOCK_TEST_CONTAINERS").as_deref() != Ok("never");
    let mut images = ["distlock-testbed:1", "redis:8"].into_iter();
    images.find(|image| allowed && docker(&["image", "inspect", image]))
});

fn docker(arguments: &[&str]) -> bool {
    let output = Command::new("docker").args(arguments).output();
    output.is_ok_and(|output| output.status.success())
}

/// It works in the shell's home, and is removed when this is dropped.
pub(crate) struct Container<'a> {
    shell: &'a Shell,
    name: String,
    pub(crate) client: Running,
}

impl<'a> Container<'a> {
    pub(crate) fn start(shell: &'a Shell, url: &str, name: &str, words: &[String]) -> Self {
        let name = format!("distlock-test-{}-{name}", std::process::id());
        let mut command = match *IMAGE {
            Some(image) => {
                let (home, program) = (shell.home().display(), env!("CARGO_BIN_EXE_distlock"));
                let mut docker = Command::new("docker");
                docker
                    .args([
                        "run",
                        "--rm",
                        "--init=false",
                        "--network=host",
                        "--name",
                        &name,
                    ])
                    .args(["--user", &format!("{}:{}", getuid(), getgid())])
                    .args(["--volume", &format!("{program}:/usr/local/bin/distlock:ro")])
                    .args(["--volume", &format!("{home}:/job"), "--workdir=/job"])
                    .args(["--env=DISTLOCK_URL", "--entrypoint", &words[0], image])
                    .args(&words[1..]);
                docker
            }
            None => {
                let mut unshare = shell.session();
                unshare
                    .args([
                        "unshare",
                        "--map-root-user",
                        "--pid",
                        "--mount-proc",
                        "--kill-child",
                    ])
                    .args(words);
                unshare
            }
        };
        let client = command
            .env("DISTLOCK_URL", url)
            .stdin(Stdio::null())
            .spawn();
        Self {
            shell,
            name,
            client: Running(client.unwrap()),
        }
    }

    /// As `docker stop` does. The status is 137 if that had to kill it.
    pub(crate) fn stop(&mut self) -> Option<i32> {
        if IMAGE.is_some() {
            assert!(docker(&["stop", "-t", "30", &self.name]));
        } else {
            let unshare = self.client.pid();
            self.shell.out(&format!(
                "kill $(cat /proc/{unshare}/task/{unshare}/children)"
            ));
        }
        self.client.status()
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        if IMAGE.is_some() {
            docker(&["rm", "--force", &self.name]);
        }
    }
}

//! What one deployment takes from this machine, all given back however the process ends.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::process::{Child, Command};

use super::ports::{self, Reservation};
use super::source::Source;
use super::user::User;

/// Marks a site's containers. Its value is the site's directory.
pub(super) const LABEL: &str = "distlock-testbed";

/// Waits until its input closes, as it does when the site is dropped or this process dies. Local
/// servers are in its process group. The second sweep is for a container that was being created.
const REAPER: &str = r#"
trap '' HUP
read -r _
if [ -n "$2" ]; then
    for _ in 1 2; do
        docker ps --all --quiet --filter "label=$2" | xargs -r docker rm --force --volumes
        sleep 1
    done
fi
rm -rf "$1" || rm -rf "$1"
kill -KILL 0
"#;

/// The directory and the ports of one deployment. They go, with its containers and processes, when
/// it is dropped or this process dies.
pub struct Site {
    /// Has the same path inside containers.
    pub(super) dir: String,
    pub(super) source: Source,
    pub(super) user: User,
    ports: Mutex<Vec<Reservation>>,
    process_group: i32,
    _reaper: Child,
}

impl Site {
    /// Makes a temporary directory for programs from `source`, which run as `user`.
    ///
    /// Call it [in the background](super::in_background).
    pub fn open(source: Source, user: User) -> Result<Arc<Self>> {
        let dir = tempfile::Builder::new()
            .prefix("distlock-testbed-")
            .tempdir()?
            .keep();
        let dir = dir
            .to_str()
            .context("the temporary directory's name is not UTF-8")?
            .to_owned();
        user.give(&dir)?;
        let label = matches!(source, Source::Image(_)).then(|| format!("{LABEL}={dir}"));
        let reaper = Command::new("sh")
            .args(["-c", REAPER, "reaper", &dir])
            .args(label)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let process_group = reaper.id().context("the reaper has exited")?.try_into()?;
        Ok(Arc::new(Self {
            dir,
            source,
            user,
            ports: Mutex::default(),
            process_group,
            _reaper: reaper,
        }))
    }

    /// A path in the directory, which is the same inside containers.
    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.dir)
    }

    /// Writes a file that the servers can read, and returns its path.
    pub fn write(&self, name: &str, contents: &str) -> Result<String> {
        let path = self.path(name);
        std::fs::write(&path, contents)?;
        self.user.give(&path)?;
        Ok(path)
    }

    /// A free loopback port, which no other site takes even while its server is down.
    pub fn port(&self) -> Result<SocketAddr> {
        let reservation = ports::reserve()?;
        let address = reservation.address;
        self.ports.lock().push(reservation);
        Ok(address)
    }

    /// Several [ports](Self::port).
    pub fn ports(&self, count: usize) -> Result<Vec<SocketAddr>> {
        (0..count).map(|_| self.port()).collect()
    }

    /// A command for one of the source's programs, which hears the signals sent to the command.
    pub fn tool(&self, words: &[String]) -> Result<Command> {
        let Source::Image(image) = &self.source else {
            return self.local_command(words);
        };
        let mut docker = Command::new("docker");
        docker
            .args([
                "run",
                "--rm",
                "--interactive",
                "--init",
                "--network=host",
                "--log-driver=none",
            ])
            .args([
                "--user",
                &self.user.to_string(),
                "--label",
                &format!("{LABEL}={}", self.dir),
            ])
            // `initdb` needs its user to have a name.
            .args(["--volume", "/etc/passwd:/etc/passwd:ro"])
            .args([
                "--volume",
                &format!("{0}:{0}", self.dir),
                "--entrypoint",
                &words[0],
                image,
            ])
            .args(&words[1..]);
        Ok(docker)
    }

    pub(super) fn local_command(&self, words: &[String]) -> Result<Command> {
        let Source::Local(path) = &self.source else {
            unreachable!("only local sites run local commands");
        };
        let mut programs = std::env::split_paths(path).map(|dir| dir.join(&words[0]));
        let program: PathBuf = programs
            .find(|it| Path::is_file(it))
            .with_context(|| format!("{} is not installed: it is nowhere in {path:?}", words[0]))?;
        let mut command = Command::new(program);
        command
            .args(&words[1..])
            .env("PATH", path)
            .uid(self.user.uid)
            .gid(self.user.gid)
            .process_group(self.process_group);
        Ok(command)
    }
}

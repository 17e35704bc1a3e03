//! One server, in a container or as a local process, from the same command line.

use std::fs::File;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use testcontainers::core::Mount;
use testcontainers::runners::AsyncRunner;
use testcontainers::{ContainerAsync, GenericImage, ImageExt};
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::site::{LABEL, Site};
use super::source::Source;
use super::{output_of, process};

/// Long enough for a JVM on a machine whose cores are all taken.
const PATIENCE: Duration = Duration::from_secs(120);

/// One server, which can be started, killed, frozen and emptied.
pub struct Node {
    site: Arc<Site>,
    dir: String,
    command: Vec<String>,
    /// What the directory holds before the first start, by file name.
    files: Vec<(&'static str, String)>,
    running: Mutex<Option<Running>>,
}

struct Running {
    process: Process,
    paused: bool,
}

enum Process {
    Container(Box<ContainerAsync<GenericImage>>),
    Local(Child),
}

impl Node {
    /// Starts nothing. `dir` is a [path](Site::path) in the site, and holds all that the server
    /// stores. [`wipe`](Self::wipe) creates it.
    pub fn new(site: &Arc<Site>, dir: String, command: Vec<String>) -> Self {
        Self {
            site: site.clone(),
            dir,
            command,
            files: Vec::new(),
            running: Mutex::default(),
        }
    }

    /// Adds a file, such as a configuration, to what the directory holds at first.
    #[must_use]
    pub fn with_file(mut self, name: &'static str, contents: String) -> Self {
        self.files.push((name, contents));
        self
    }

    /// The directory that holds all that the server stores.
    pub fn dir(&self) -> &str {
        &self.dir
    }

    /// Puts the directory back as it was before the first start.
    pub async fn wipe(&self) -> Result<()> {
        if tokio::fs::try_exists(&self.dir).await? {
            tokio::fs::remove_dir_all(&self.dir).await?;
        }
        tokio::fs::create_dir(&self.dir).await?;
        self.site.user.give(&self.dir)?;
        for (name, contents) in &self.files {
            tokio::fs::write(format!("{}/{name}", self.dir), contents).await?;
        }
        Ok(())
    }

    /// Starts it unless it is running. Returns before it serves: see [`wait_for`].
    pub async fn start(&self) -> Result<()> {
        let mut running = self.running.lock().await;
        if running.is_none() {
            let process = match &self.site.source {
                Source::Image(image) => self.start_container(image).await?,
                Source::Local(_) => self.start_locally()?,
            };
            *running = Some(Running {
                process,
                paused: false,
            });
        }
        Ok(())
    }

    async fn start_container(&self, image: &str) -> Result<Process> {
        let (name, tag) = image.rsplit_once(':').context("an image needs a tag")?;
        let container = GenericImage::new(name, tag)
            .with_entrypoint(&self.command[0])
            .with_cmd(&self.command[1..])
            .with_network("host")
            .with_user(self.site.user.to_string())
            .with_label(LABEL, &self.site.dir)
            .with_mount(Mount::bind_mount(&self.site.dir, &self.site.dir))
            .with_startup_timeout(PATIENCE);
        Ok(Process::Container(Box::new(container.start().await?)))
    }

    fn start_locally(&self) -> Result<Process> {
        let log = File::create(self.log_path())?;
        let mut command = self.site.local_command(&self.command)?;
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .kill_on_drop(true);
        Ok(Process::Local(command.spawn()?))
    }

    /// Kills it, as a crash does. Does nothing if it is not running.
    pub async fn kill(&self) -> Result<()> {
        let mut running = self.running.lock().await;
        match running.take().map(|running| running.process) {
            Some(Process::Container(container)) => container.rm().await?,
            Some(Process::Local(child)) => process::kill(child).await?,
            None => {}
        }
        Ok(())
    }

    /// Freezes it with its connections open, or lets it go on. Does nothing if it is not running.
    pub async fn set_paused(&self, paused: bool) -> Result<()> {
        let mut running = self.running.lock().await;
        let Some(running) = running.as_mut().filter(|running| running.paused != paused) else {
            return Ok(());
        };
        match &running.process {
            Process::Container(container) if paused => freeze(container).await?,
            Process::Container(container) => container.unpause().await?,
            Process::Local(child) if paused => process::pause(child)?,
            Process::Local(child) => process::resume(child)?,
        }
        running.paused = paused;
        Ok(())
    }

    /// Whether we have started it, and not killed it since.
    pub async fn is_running(&self) -> bool {
        self.running.lock().await.is_some()
    }

    /// Whether we have neither killed nor paused it.
    pub async fn is_up(&self) -> bool {
        self.running
            .lock()
            .await
            .as_ref()
            .is_some_and(|running| !running.paused)
    }

    /// Runs a short command beside the server, which is much quicker than a container of its own.
    pub async fn run(&self, words: &[String]) -> Result<String> {
        let mut command = match self.running.lock().await.as_ref().map(|it| &it.process) {
            Some(Process::Container(container)) => {
                let mut docker = Command::new("docker");
                docker.args(["exec", container.id()]).args(words);
                docker
            }
            Some(Process::Local(_)) => self.site.local_command(words)?,
            None => bail!("the server is not running"),
        };
        output_of(&mut command).await
    }

    async fn has_exited(&self) -> Result<bool> {
        Ok(
            match self.running.lock().await.as_mut().map(|it| &mut it.process) {
                Some(Process::Container(container)) => !container.is_running().await?,
                Some(Process::Local(child)) => child.try_wait()?.is_some(),
                None => false,
            },
        )
    }

    async fn end_of_log(&self) -> Result<String> {
        let log = match self.running.lock().await.as_ref().map(|it| &it.process) {
            Some(Process::Container(it)) => {
                [it.stdout_to_vec().await?, it.stderr_to_vec().await?].concat()
            }
            Some(Process::Local(_)) => tokio::fs::read(self.log_path()).await?,
            None => b"(not running)".to_vec(),
        };
        let end = String::from_utf8_lossy(&log[log.len().saturating_sub(2000)..]);
        Ok(format!("\n--- {}:\n{end}", self.command.join(" ")))
    }

    fn log_path(&self) -> String {
        format!("{}.log", self.dir)
    }
}

/// The runtime gives up if a process is slow to stop, as one that waits for a busy disk is.
async fn freeze(container: &ContainerAsync<GenericImage>) -> Result<()> {
    for _ in 0..4 {
        if container.pause().await.is_ok() {
            return Ok(());
        }
    }
    Ok(container.pause().await?)
}

/// Repeats a probe until it succeeds. Fails with the servers' logs if one exits or time runs out.
pub async fn wait_for<T, F>(nodes: &[Node], probe: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let deadline = Instant::now() + PATIENCE;
    loop {
        let mut cause = anyhow!("no answer");
        for _ in 0..10 {
            match timeout(Duration::from_secs(15), probe()).await {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => cause = error,
                Err(_) => break,
            }
            sleep(Duration::from_millis(100)).await;
        }
        for node in nodes {
            if node.has_exited().await? {
                bail!("a server has exited{}", node.end_of_log().await?);
            }
        }
        if Instant::now() > deadline {
            let mut logs = String::new();
            for node in nodes {
                logs += &node.end_of_log().await?;
            }
            bail!("the servers are not ready after {PATIENCE:?}: {cause:#}{logs}");
        }
    }
}

//! Sharing a lock with the real Curator.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use distlock_conformance::Context;
use distlock_core::Mode;
use distlock_testbed::{Testbed, java};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout};
use tokio::time::timeout;

use crate::support::{driver, lock_path, servers, until_children};

/// Less than the third of a lease after which a waiter asks again unwoken.
const WAKING: Duration = Duration::from_secs(5);

/// `Mutex.java`, which ends with its input.
struct Curator {
    process: Child,
    commands: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Curator {
    async fn start(servers: &str, path: &str) -> Result<Self> {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/zookeeper/Mutex.java");
        let mut command = java(source).await?;
        command.args([servers, path]);
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        Ok(Self {
            commands: process.stdin.take().context("no stdin")?,
            answers: BufReader::new(process.stdout.take().context("no stdout")?).lines(),
            process,
        })
    }

    async fn tell(&mut self, command: &str) -> Result<()> {
        Ok(self
            .commands
            .write_all(format!("{command}\n").as_bytes())
            .await?)
    }

    async fn answer(&mut self) -> Result<String> {
        self.answers
            .next_line()
            .await?
            .context("Curator has exited")
    }

    async fn ask(&mut self, command: &str) -> Result<String> {
        self.tell(command).await?;
        self.answer().await
    }

    async fn finish(mut self) -> Result<()> {
        drop(self.commands);
        assert!(self.process.wait().await?.success());
        Ok(())
    }
}

pub(crate) async fn each_side_excludes_and_wakes_the_other(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let path = lock_path(&cx, "job");
    let mut curator = Curator::start(&servers(&testbed).await?, &path).await?;
    assert_eq!(curator.ask("try").await?, "held");
    let (client, zk) = (cx.client().await?, driver(&testbed).await?);

    for mode in [Mode::Exclusive, Mode::Shared, Mode::Permits(3)] {
        let lock = || match mode {
            Mode::Shared => client.lock("job").shared(),
            Mode::Permits(permits) => client.lock("job").permits(permits),
            _ => client.lock("job"),
        };
        assert!(lock().try_acquire().await?.is_none());
        let theirs = client.status("job").await?.holders.remove(0);
        assert_eq!(theirs.mode, Mode::Exclusive);

        let waiter = tokio::spawn(lock().acquire());
        until_children(&zk, &path, 2).await?;
        assert!(!waiter.is_finished());
        assert_eq!(curator.ask("release").await?, "released");
        let guard = timeout(WAKING, waiter).await???;
        assert!(guard.token() > theirs.token.context("no token for Curator's claim")?);

        assert_eq!(curator.ask("try").await?, "busy");
        curator.tell("wait").await?;
        until_children(&zk, &path, 2).await?;
        guard.renew().await?;
        assert!(
            timeout(Duration::from_millis(200), curator.answer())
                .await
                .is_err()
        );
        guard.release().await?;
        assert_eq!(timeout(WAKING, curator.answer()).await??, "held");
    }

    // The same in a lock's node that distlock made, where the above began in one of Curator's.
    assert_eq!(curator.ask("release").await?, "released");
    _ = zk.delete(&path, None).await;
    let guard = client.lock("job").acquire().await?;
    assert_eq!(curator.ask("try").await?, "busy");
    guard.release().await?;
    assert_eq!(curator.ask("try").await?, "held");
    assert!(client.lock("job").try_acquire().await?.is_none());
    curator.finish().await
}

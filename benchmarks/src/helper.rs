//! A child process that takes lines and answers in lines of JSON.

use std::process::{ExitStatus, Stdio};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

/// The process is expected to exit when its input closes, as it does when this is dropped.
pub(crate) struct Helper {
    child: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

impl Helper {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.kill_on_drop(false).spawn()?;
        Ok(Self {
            input: child.stdin.take().expect("it is piped"),
            output: BufReader::new(child.stdout.take().expect("it is piped")).lines(),
            child,
        })
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&mut self, request: &str) -> Result<T> {
        self.input
            .write_all(format!("{request}\n").as_bytes())
            .await?;
        self.answer().await
    }

    pub(crate) async fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = self.output.next_line().await?;
        let line = line.context("the child process ended without an answer")?;
        serde_json::from_str(&line).with_context(|| format!("the child process said {line:?}"))
    }

    /// Closes the process's input, and waits until it has ended.
    pub(crate) async fn finish(mut self) -> Result<ExitStatus> {
        drop(self.input);
        Ok(self.child.wait().await?)
    }
}

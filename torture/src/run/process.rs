//! A worker as its parent sees it, and the faults that it suffers.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use distlock_conformance::{Direction, Fault as LinkFault, Proxy};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::log::{Log, Source};
use crate::history::{Event, Uses};
use crate::schedule::WorkerFault;
use crate::worker::Orders;
use crate::{Fault, Loss, WorkerAction};

/// Lets records gather in the pipe, which is cheaper than being woken for each write.
const READ_INTERVAL: Duration = Duration::from_millis(2);

pub(super) struct Worker {
    program: PathBuf,
    orders: Orders,
    uses: Uses,
    /// One for each networked store.
    proxies: Vec<Proxy>,
    log: Log,
    process: Option<(Child, JoinHandle<Result<()>>)>,
}

impl Worker {
    pub(super) fn start(
        program: PathBuf,
        orders: Orders,
        proxies: Vec<Proxy>,
        log: Log,
    ) -> Result<Self> {
        let mut worker = Self {
            program,
            orders,
            uses: Uses::Old,
            proxies,
            log,
            process: None,
        };
        worker.spawn()?;
        Ok(worker)
    }

    fn spawn(&mut self) -> Result<()> {
        let (worker, uses) = (self.orders.worker, self.uses);
        self.log.add(Event::Started { worker, uses });
        let source = self.log.source();
        let mut command = Command::new(&self.program);
        command
            .arg("worker")
            .arg(serde_json::to_string(&self.orders)?);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        let mut child = command.spawn().context("starting a worker")?;
        let output = child.stdout.take().expect("it is piped");
        self.process = Some((child, tokio::spawn(collect(output, source))));
        self.orders.life += 1;
        Ok(())
    }

    /// Returns once all that the process wrote is in the log.
    pub(super) async fn kill(&mut self) -> Result<()> {
        let (mut child, collector) = self.process.take().context("the worker is not running")?;
        if let Some(status) = child.try_wait()? {
            let (worker, status) = (self.orders.worker, status.to_string());
            self.log.add(Event::Crashed { worker, status });
        } else {
            child.start_kill()?;
            child.wait().await?;
        }
        collector.await?
    }

    /// Replaces the process with one that has another URL.
    pub(super) async fn roll(&mut self, uses: Uses, url: String) -> Result<()> {
        self.kill().await?;
        (self.uses, self.orders.url) = (uses, url);
        self.spawn()
    }

    pub(super) async fn suffer(
        &mut self,
        &WorkerFault {
            action,
            worker,
            span,
        }: &WorkerFault,
    ) -> Result<()> {
        sleep(span.after).await;
        let fault = Fault::Worker(action, worker);
        self.log.add(Event::Began(fault, Loss::Nothing));
        match action {
            WorkerAction::Kill => self.kill().await?,
            WorkerAction::Pause => self.signal(Signal::SIGSTOP)?,
            WorkerAction::Cut => self.break_links(LinkFault::Cut),
            WorkerAction::Silence => self.break_links(LinkFault::Silence),
            WorkerAction::Strand => self.break_links(LinkFault::SilenceExisting),
            WorkerAction::HoldRequests => self.break_links(LinkFault::Hold(Direction::Requests)),
            WorkerAction::DropReplies => self.break_links(LinkFault::Drop(Direction::Replies)),
            WorkerAction::DelayReplies => {
                self.break_links(LinkFault::Delay(Direction::Replies, span.length / 4));
            }
        }
        sleep(span.length).await;
        match action {
            WorkerAction::Kill => self.spawn()?,
            WorkerAction::Pause => self.signal(Signal::SIGCONT)?,
            _ => self.proxies.iter().for_each(Proxy::restore),
        }
        self.log.add(Event::Ended(fault));
        Ok(())
    }

    /// Only [`Self::kill`] reaps the child, so its id cannot have passed to another process.
    fn signal(&self, signal: Signal) -> Result<()> {
        let id = self.process.as_ref().and_then(|(child, _)| child.id());
        let id = id.context("the worker is not running")?;
        Ok(kill(Pid::from_raw(id.try_into()?), signal)?)
    }

    fn break_links(&self, fault: LinkFault) {
        self.proxies.iter().for_each(|proxy| proxy.apply(fault));
    }
}

/// A kill can cut the last record short, and then it is dropped.
async fn collect(mut output: ChildStdout, source: Source) -> Result<()> {
    let mut bytes = Vec::with_capacity(1 << 17);
    while output.read_buf(&mut bytes).await? > 0 {
        let (mut rest, mut records) = (&bytes[..], Vec::new());
        loop {
            match postcard::take_from_bytes(rest) {
                Ok((record, after)) => {
                    records.push(record);
                    rest = after;
                }
                Err(postcard::Error::DeserializeUnexpectedEnd) => break,
                Err(error) => anyhow::bail!("reading a worker's records: {error}"),
            }
        }
        bytes.drain(..bytes.len() - rest.len());
        source.add(records);
        sleep(READ_INTERVAL).await;
    }
    Ok(())
}

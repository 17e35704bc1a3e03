//! A worker as its parent sees it, and the faults that it suffers.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result};
use distlock_conformance::{Direction, Fault as LinkFault, Proxy};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::Log;
use crate::history::Event;
use crate::schedule::WorkerFault;
use crate::worker::Orders;
use crate::{Fault, Loss, WorkerAction};

pub(super) struct Worker {
    program: PathBuf,
    orders: Orders,
    proxy: Option<Proxy>,
    log: Log,
    process: Option<(Child, JoinHandle<Result<()>>)>,
}

impl Worker {
    pub(super) fn start(
        program: PathBuf,
        orders: Orders,
        proxy: Option<Proxy>,
        log: Log,
    ) -> Result<Self> {
        let mut worker = Self {
            program,
            orders,
            proxy,
            log,
            process: None,
        };
        worker.spawn()?;
        Ok(worker)
    }

    fn spawn(&mut self) -> Result<()> {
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
        self.process = Some((child, tokio::spawn(collect(output, self.log.clone()))));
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
            WorkerAction::Cut => self.proxy()?.apply(LinkFault::Cut),
            WorkerAction::Silence => self.proxy()?.apply(LinkFault::Silence),
            WorkerAction::Strand => self.proxy()?.apply(LinkFault::SilenceExisting),
            WorkerAction::HoldRequests => self.proxy()?.apply(LinkFault::Hold(Direction::Requests)),
            WorkerAction::DropReplies => self.proxy()?.apply(LinkFault::Drop(Direction::Replies)),
            WorkerAction::DelayReplies => {
                self.proxy()?
                    .apply(LinkFault::Delay(Direction::Replies, span.length / 4));
            }
        }
        sleep(span.length).await;
        match action {
            WorkerAction::Kill => self.spawn()?,
            WorkerAction::Pause => self.signal(Signal::SIGCONT)?,
            _ => self.proxy()?.restore(),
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

    fn proxy(&self) -> Result<&Proxy> {
        self.proxy
            .as_ref()
            .context("this store has no link to break")
    }
}

async fn collect(output: ChildStdout, log: Log) -> Result<()> {
    let mut lines = BufReader::new(output).lines();
    while let Some(line) = lines.next_line().await? {
        let record =
            serde_json::from_str(&line).with_context(|| format!("a worker said {line:?}"))?;
        log.0.lock().push(record);
    }
    Ok(())
}

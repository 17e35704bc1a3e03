//! Signals to a local server and its children. PostgreSQL's leave its process group.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;
use tokio::process::Child;

pub(super) fn pause(server: &Child) -> Result<()> {
    let server = pid(server)?;
    // First, so that it starts no more children.
    signal::kill(server, Signal::SIGSTOP)?;
    signal_children(server, Signal::SIGSTOP).map(drop)
}

pub(super) fn resume(server: &Child) -> Result<()> {
    let server = pid(server)?;
    signal_children(server, Signal::SIGCONT)?;
    Ok(signal::kill(server, Signal::SIGCONT)?)
}

/// Waits for the children too: PostgreSQL does not start while one has its shared memory.
pub(super) async fn kill(mut server: Child) -> Result<()> {
    if server.try_wait()?.is_some() {
        return Ok(());
    }
    pause(&server)?;
    let children = signal_children(pid(&server)?, Signal::SIGKILL)?;
    server.kill().await?;
    for child in children {
        while Path::new(&format!("/proc/{child}/cwd")).exists() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    Ok(())
}

fn pid(server: &Child) -> Result<Pid> {
    let id = server.id().context("the server has exited")?;
    Ok(Pid::from_raw(id.try_into()?))
}

/// The server must be stopped. It then reaps no child, so each ID still means the same process.
fn signal_children(server: Pid, signal: Signal) -> Result<Vec<Pid>> {
    let list = std::fs::read_to_string(format!("/proc/{server}/task/{server}/children"))?;
    let mut children = Vec::new();
    for id in list.split_whitespace() {
        let child = Pid::from_raw(id.parse()?);
        // The server may have reaped it just before it stopped.
        if signal::kill(child, signal).is_ok() {
            children.push(child);
        }
    }
    Ok(children)
}

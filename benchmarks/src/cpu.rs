//! The CPU time that a client and a server spend during a run. Only Linux tells it.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use serde::Deserialize;
use tokio::time::sleep;

use crate::workload::Timing;

#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(crate) struct CpuTime {
    pub(crate) client: Option<Duration>,
    pub(crate) server: Option<Duration>,
}

/// Waits out a run that starts now, and gives what this process and the server spent in the part of
/// it that counts.
pub(crate) async fn during(timing: Timing, server: Option<u32>) -> CpuTime {
    let client = std::process::id();
    let server_and_children = || server.into_iter().flat_map(with_children);
    sleep(timing.lead_in).await;
    let before = (spent([client]), spent(server_and_children()));
    sleep(timing.length).await;
    CpuTime {
        client: growth(&before.0, &spent([client])),
        server: growth(&before.1, &spent(server_and_children())),
    }
}

/// The process that listens on a TCP port, if this user may see it.
pub(crate) fn listener(port: u16) -> Option<u32> {
    const LISTENING: &str = "0A";
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let mut sockets = tables.iter().flatten().flat_map(|table| table.lines());
    let socket = sockets.find_map(|line| {
        let fields = Vec::from_iter(line.split_whitespace());
        let listens = fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == LISTENING;
        listens.then(|| format!("socket:[{}]", fields[9]))
    })?;
    fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let id = process.file_name().to_str()?.parse().ok()?;
        let files = fs::read_dir(process.path().join("fd")).ok()?.flatten();
        let mut targets = files.flat_map(|file| fs::read_link(file.path()));
        targets.any(|it| it.as_os_str() == &*socket).then_some(id)
    })
}

/// PostgreSQL has a process for each connection.
fn with_children(id: u32) -> Vec<u32> {
    let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children"));
    let children = children.unwrap_or_default();
    (children.split_whitespace().flat_map(str::parse))
        .chain([id])
        .collect()
}

fn spent(processes: impl IntoIterator<Item = u32>) -> BTreeMap<u32, Duration> {
    (processes.into_iter())
        .filter_map(|id| Some((id, clock(id)?)))
        .collect()
}

fn growth(before: &BTreeMap<u32, Duration>, after: &BTreeMap<u32, Duration>) -> Option<Duration> {
    (after.iter())
        .map(|(id, spent)| spent.saturating_sub(before.get(id).copied().unwrap_or_default()))
        .reduce(|sum, growth| sum + growth)
}

#[cfg(target_os = "linux")]
fn clock(id: u32) -> Option<Duration> {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(id.try_into().ok()?));
    clock.ok()?.now().ok().map(Duration::from)
}

#[cfg(not(target_os = "linux"))]
fn clock(_id: u32) -> Option<Duration> {
    None
}

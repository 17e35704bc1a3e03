//! Three primaries that share the slots, with a replica each.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use distlock_conformance::containers::{Node, Site, wait_for};

use super::admin::{call, text};
use crate::peers::Peers;

const PRIMARIES: usize = 3;
const SLOTS: usize = 16384;

/// Where each server is reached on the cluster bus, and its own settings.
pub(super) async fn settings(
    site: &Site,
    servers: &[SocketAddr],
    peers: &mut Peers,
) -> Result<(Vec<SocketAddr>, Vec<String>)> {
    let (buses, servers) = (site.ports(servers.len())?, servers.to_vec());
    // Bytes 10 and 11 of every message on the bus are its sender's port for clients.
    let sender = move |_: &[SocketAddr], message: &[u8]| {
        servers
            .iter()
            .position(|it| message.get(10..12) == Some(&it.port().to_be_bytes()))
    };
    let gates = peers.open_gates(site, &buses, sender).await?;
    let settings = buses.iter().zip(&gates).map(|(bus, gate)| {
        format!(
            "cluster-enabled yes\ncluster-port {}\ncluster-announce-bus-port {}\n\
             cluster-announce-ip 127.0.0.1\ncluster-node-timeout 2000\n\
             cluster-replica-validity-factor 0\n",
            bus.port(),
            gate.port(),
        )
    });
    let settings = settings.collect();
    Ok((gates, settings))
}

pub(super) async fn form(
    nodes: &[Node],
    servers: &[SocketAddr],
    buses: &[SocketAddr],
) -> Result<()> {
    for (index, &server) in servers.iter().enumerate() {
        call(
            server,
            &["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()],
        )
        .await?;
    }
    let (primaries, replicas) = servers.split_at(PRIMARIES);
    for (index, &primary) in primaries.iter().enumerate() {
        let first = (index * SLOTS / PRIMARIES).to_string();
        let last = ((index + 1) * SLOTS / PRIMARIES - 1).to_string();
        call(primary, &["CLUSTER", "ADDSLOTSRANGE", &first, &last]).await?;
    }
    // Introducing every pair is quicker than gossip.
    for (index, &server) in servers.iter().enumerate() {
        for (other, bus) in servers.iter().zip(buses).take(index) {
            let (port, bus) = (other.port().to_string(), bus.port().to_string());
            call(server, &["CLUSTER", "MEET", "127.0.0.1", &port, &bus]).await?;
        }
    }
    for (&primary, &replica) in primaries.iter().zip(replicas) {
        let id = text(primary, &["CLUSTER", "MYID"]).await?;
        let replicate = ["CLUSTER", "REPLICATE", &id];
        wait_for(nodes, || call(replica, &replicate)).await?;
    }
    Ok(())
}

/// One line of `CLUSTER NODES`.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Member {
    port: u16,
    flags: String,
    follows: String,
    slots: Option<(u16, u16)>,
}

async fn members(server: SocketAddr) -> Result<BTreeSet<Member>> {
    let parse = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let slots = fields.get(8).and_then(|range| range.split_once('-'));
        Some(Member {
            port: fields.get(1)?.split([':', '@']).nth(1)?.parse().ok()?,
            flags: fields.get(2)?.trim_start_matches("myself,").to_owned(),
            follows: (*fields.get(3)?).to_owned(),
            slots: slots.and_then(|(first, last)| first.parse().ok().zip(last.parse().ok())),
        })
    };
    let table = text(server, &["CLUSTER", "NODES"]).await?;
    table
        .lines()
        .map(|line| parse(line).with_context(|| format!("cannot read {line}")))
        .collect()
}

async fn is_serving(server: SocketAddr) -> Result<bool> {
    Ok(text(server, &["CLUSTER", "INFO"])
        .await?
        .contains("cluster_state:ok"))
}

pub(super) async fn check_ready(servers: &[SocketAddr]) -> Result<()> {
    let view = members(servers[0]).await?;
    let count = |flags: &str| view.iter().filter(|member| member.flags == flags).count();
    ensure!(
        [count("master"), count("slave")] == [PRIMARIES; 2],
        "the cluster is {view:?}"
    );
    for &server in servers {
        ensure!(
            members(server).await? == view,
            "{server} sees another cluster"
        );
        ensure!(
            is_serving(server).await?,
            "{server} says that the cluster is down"
        );
    }
    Ok(())
}

/// The port of the primary that has the key's slot.
pub(super) async fn owner(servers: &[SocketAddr], key: &str) -> Result<u16> {
    for &server in servers {
        if is_serving(server).await.unwrap_or(false) {
            let slot = text(server, &["CLUSTER", "KEYSLOT", key]).await?.parse()?;
            let has_slot = |it: &Member| it.slots.is_some_and(|(a, b)| (a..=b).contains(&slot));
            let owner = members(server).await?.into_iter().find(has_slot);
            return Ok(owner.context("nobody has the slot")?.port);
        }
    }
    bail!("the cluster is down")
}

//! A primary and its replicas, watched by sentinels.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};

use super::PEER;
use super::admin::{call, text};
use crate::address::PASSWORD;

pub(super) const SERVICE: &str = "locks";

/// Each server's own settings. The first starts as the primary.
pub(super) fn settings(servers: &[SocketAddr]) -> Vec<String> {
    let mut settings = vec![format!("replicaof 127.0.0.1 {}\n", servers[0].port()); servers.len()];
    settings[0].clear();
    settings
}

pub(super) fn config(servers: &[SocketAddr]) -> String {
    let mut config = format!(
        "sentinel monitor {SERVICE} 127.0.0.1 {} 2\n\
         sentinel auth-user {SERVICE} {PEER}\n\
         sentinel auth-pass {SERVICE} {PASSWORD}\n\
         sentinel down-after-milliseconds {SERVICE} 2000\n\
         sentinel failover-timeout {SERVICE} 4000\n\
         sentinel parallel-syncs {SERVICE} 2\n",
        servers[0].port()
    );
    // Left to itself, a sentinel looks for replicas only every ten seconds.
    for replica in &servers[1..] {
        config += &format!(
            "sentinel known-replica {SERVICE} 127.0.0.1 {}\n",
            replica.port()
        );
    }
    config
}

/// The primary's port, as one sentinel has it.
pub(super) async fn primary(sentinel: SocketAddr) -> Result<u16> {
    let address = call(sentinel, &["SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE]).await?;
    Ok(address
        .get(1)
        .context("the sentinel knows no primary")?
        .parse()?)
}

pub(super) async fn check_ready(servers: &[SocketAddr], sentinels: &[SocketAddr]) -> Result<()> {
    let primary = SocketAddr::new(servers[0].ip(), primary(sentinels[0]).await?);
    let replicas = servers.len() - 1;
    let info = text(primary, &["INFO", "replication"]).await?;
    ensure!(
        info.matches("state=online").count() == replicas,
        "the primary says {info}"
    );
    let view = format!(
        "status=ok,address={primary},slaves={replicas},sentinels={}",
        sentinels.len()
    );
    for &sentinel in sentinels {
        let info = text(sentinel, &["INFO", "sentinel"]).await?;
        ensure!(
            info.contains(&view) && info.contains("sentinel_tilt:0"),
            "a sentinel says {info}"
        );
        for (kind, healthy) in [
            ("MASTER", "master"),
            ("REPLICAS", "slave"),
            ("SENTINELS", "sentinel"),
        ] {
            let fields = call(sentinel, &["SENTINEL", kind, SERVICE]).await?;
            for flags in fields.chunks(2).filter(|field| field[0] == "flags") {
                ensure!(flags[1] == healthy, "a sentinel sees a {}", flags[1]);
            }
        }
    }
    Ok(())
}

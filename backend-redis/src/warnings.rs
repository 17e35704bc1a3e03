//! Settings under which a server could lose a held lock.

use distlock_core::{ErrorKind, Result};
use futures_util::future::join_all;
use redis::{InfoDict, cmd};

use crate::options::Options;
use crate::servers::{Servers, Traffic};

pub(crate) async fn collect(servers: &Servers) -> Result<Vec<String>> {
    let ask = |primary| async move {
        let line = servers.line_to(&primary, Traffic::Other);
        servers.noting_outage(line.query(&cmd("INFO")).await)
    };
    let mut warnings = Vec::new();
    for info in join_all(servers.primaries().into_iter().map(ask)).await {
        match info {
            Ok(info) => warnings.extend(of_server(&info, servers.options())),
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
            Err(_) => warnings.push(
                "This user may not run INFO, so the server's settings were not checked.".to_owned(),
            ),
        }
    }
    warnings.sort();
    warnings.dedup();
    Ok(warnings)
}

fn of_server(info: &InfoDict, options: &Options) -> Vec<String> {
    let number = |field| info.get::<u64>(field).unwrap_or(0);
    let mut warnings = Vec::new();
    if let Some(policy) = info.get::<String>("maxmemory_policy")
        && policy != "noeviction"
        && number("maxmemory") > 0
    {
        warnings.push(format!(
            "With maxmemory-policy {policy}, the server can evict a held lock; set it to noeviction."
        ));
    }
    if number("aof_enabled") == 0 && options.restart_grace.is_zero() {
        warnings.push(
            "The append-only file is off, so a restart forgets held locks; set appendonly yes and \
             appendfsync always, or add restart_grace to the URL."
                .to_owned(),
        );
    }
    let (replicas, wanted) = (number("connected_slaves"), options.min_replicas.into());
    if replicas > wanted {
        warnings.push(format!(
            "Replication is asynchronous, so a failover can promote a replica that lacks a held \
             lock; min_replicas={replicas} in the URL waits for them all."
        ));
    }
    warnings
}

//! The settings and faults of a cluster that `check` warns of.

use distlock_core::{ErrorKind, Result};

use crate::connection::Connection;
use crate::lease::{self, LEAST_LEASE};

pub(crate) async fn warnings(connection: &Connection) -> Result<Vec<String>> {
    let client = &connection.client;
    let mut warnings = Vec::new();
    let status = client.call(|etcd| async move { etcd.maintenance_client().status().await });
    match status.await {
        Ok(status) => {
            warnings.extend(version_warning(status.version()));
            let alarms = status.errors().iter();
            warnings.extend(alarms.map(|alarm| format!("etcd reports a fault: {alarm}.")));
        }
        Err(error) if error.kind() == ErrorKind::Denied => {
            warnings.push("This account may not ask for etcd's version and alarms.".to_owned());
        }
        Err(error) => return Err(error),
    }
    let shortest = lease::grant(client, 0, 1).await?;
    if shortest > LEAST_LEASE.as_secs() as i64 {
        warnings.push(format!(
            "etcd's election timeout makes every lease last at least {shortest} s, so a dead holder \
             keeps its lock that long even with a shorter lease."
        ));
    }
    Ok(warnings)
}

fn version_warning(version: &str) -> Option<String> {
    let numbers = version
        .split(['.', '-'])
        .map_while(|part| part.parse().ok());
    let flawed = match Vec::<u32>::from_iter(numbers)[..] {
        [3, 4, patch] => patch < 31,
        [3, 5, patch] => patch < 13,
        [3, minor, _] => minor < 4,
        _ => false,
    };
    flawed.then(|| {
        format!(
            "In etcd {version}, a leader that stalls can revoke live leases and so free held locks; \
             3.4.31, 3.5.13 and later releases do not."
        )
    })
}

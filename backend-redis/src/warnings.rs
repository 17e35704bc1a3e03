//! Settings under which a server could lose a held lock.

use std::collections::HashMap;

use distlock_core::{ErrorKind, Result};
use futures_util::future::join_all;
use redis::{InfoDict, cmd};

use crate::options::Options;
use crate::servers::{Servers, Traffic};

type Settings = HashMap<String, String>;

/// The settings with which the append-only file is synced at every write.
const SYNCED: [(&str, &str); 2] = [
    ("appendfsync", "always"),
    ("no-appendfsync-on-rewrite", "no"),
];

pub(crate) async fn collect(servers: &Servers) -> Result<Vec<String>> {
    let ask = |primary| async move {
        let connection = servers.connection_to(&primary, Traffic::Other);
        let info: InfoDict = servers.note_outage(connection.query(&cmd("INFO")).await)?;
        // Hosted servers often forbid CONFIG.
        let get = cmd("CONFIG")
            .arg("GET")
            .arg(&SYNCED.map(|(name, _)| name))
            .take();
        let settings: Settings = connection.query(&get).await.unwrap_or_default();
        let is_set = |(name, value): (&str, &str)| settings.get(name).is_some_and(|it| it == value);
        let syncs_always = SYNCED.into_iter().all(is_set);
        Result::<_>::Ok(of_server(&info, syncs_always, servers.options()))
    };
    let mut warnings = of_url(servers.options());
    for found in join_all(servers.primaries().into_iter().map(ask)).await {
        match found {
            Ok(found) => warnings.extend(found),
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

fn of_url(options: &Options) -> Vec<String> {
    let mut warnings = Vec::new();
    if options.access.skips_verification() {
        warnings.push(
            "With #insecure, the server's certificate is not verified, so anyone on the network \
             path can pose as the server and read the password; use tls_ca= if you can."
                .to_owned(),
        );
    }
    if options.layout.is_shared_with_redisson() {
        warnings.push(
            "Without a namespace, a lock's name is a key among your other keys, and data written \
             to that key can expire with the lock; add namespace= to the URL, unless you share \
             locks with Redisson."
                .to_owned(),
        );
    }
    warnings
}

fn of_server(info: &InfoDict, syncs_always: bool, options: &Options) -> Vec<String> {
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
    if (number("aof_enabled") == 0 || !syncs_always) && options.restart_grace.is_zero() {
        warnings.push(
            "No append-only file is known to be synced at each write, so a restart can forget held \
             locks; set appendonly yes, appendfsync always and no-appendfsync-on-rewrite no, or add \
             restart_grace to the URL."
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

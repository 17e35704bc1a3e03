//! The settings that `distlock check` warns of.

use std::collections::HashMap;

use distlock_core::Result;
use sqlx::mysql::MySqlSslMode;

use crate::batch::{Batches, select};
use crate::read::text;

const VARIABLES: &str = "SHOW GLOBAL VARIABLES WHERE Variable_name IN (\
    'innodb_flush_log_at_trx_commit', 'log_bin', 'sync_binlog', 'wsrep_on', \
    'group_replication_single_primary_mode')";
const REPLICAS: &str =
    "SELECT 1 FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";
const OWN_PRIMARY: &str =
    "SELECT 1 FROM information_schema.processlist WHERE state LIKE 'Waiting for % to send event'";
const OTHER_ENGINES: &str = "SELECT 1 FROM information_schema.tables \
    WHERE table_schema = DATABASE() AND table_name IN ('distlock_claims', 'distlock_tokens') \
    AND engine <> 'InnoDB'";

pub(crate) async fn warnings(batches: &Batches) -> Result<Vec<String>> {
    let rows = select(batches, VARIABLES).await?;
    let variables = rows.iter().map(|row| Ok((text(row, 0)?, text(row, 1)?)));
    let variables = variables.collect::<Result<HashMap<_, _>>>()?;
    let is = |name, value| variables.get(name) == Some(&value);
    let ssl_mode = batches.carrier().connection.dialer().ssl_mode();

    let risks = [
        (
            !is("innodb_flush_log_at_trx_commit", "1"),
            "innodb_flush_log_at_trx_commit is not 1: a crash can lose a held lock",
        ),
        (
            is("log_bin", "ON") && !is("sync_binlog", "1"),
            "sync_binlog is not 1: a crash can lose a held lock",
        ),
        (
            is("wsrep_on", "ON") || is("group_replication_single_primary_mode", "OFF"),
            "several servers take writes, which is not supported: send all clients to the same one",
        ),
        (
            !select(batches, REPLICAS).await?.is_empty(),
            "the server has replicas: promoting one that lags can lose a held lock",
        ),
        (
            !select(batches, OWN_PRIMARY).await?.is_empty(),
            "the server is a replica without read_only: it grants locks beside its primary",
        ),
        (
            !select(batches, OTHER_ENGINES).await?.is_empty(),
            "distlock's tables are not InnoDB: without row locks, a lock can be granted twice",
        ),
        (
            matches!(ssl_mode, MySqlSslMode::Required),
            "the server's certificate is not verified: another server can pose as it",
        ),
    ];
    let present = risks.into_iter().filter(|(present, _)| *present);
    Ok(present.map(|(_, warning)| warning.to_owned()).collect())
}

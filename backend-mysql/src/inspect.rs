//! What operators ask: who holds a lock, which locks there are, and whether the server is safe.

use std::collections::HashMap;

use distlock_core::backend::Page;
use distlock_core::{LockStatus, Name, Result};
use sqlx::mysql::MySqlRow;

use crate::batch::{Job, Line, Step};
use crate::layout::Hex;
use crate::read::{self, text};

const LOCKS_PER_PAGE: usize = 500;

/// A status for each name, or why its rows cannot be parsed.
pub(crate) async fn describe(line: &Line, names: Vec<Name>) -> Result<Vec<Result<LockStatus>>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let sql = read::select_described(&line.carrier().namespace, &names);
    let locks = read::by_name(names, &select(line, sql).await?);
    let status = |(name, claims): (_, Result<_>)| Ok(read::queue(claims?).status(name));
    Ok(locks.into_iter().map(status).collect())
}

pub(crate) async fn list(line: &Line, prefix: &str, cursor: Option<&str>) -> Result<Page> {
    // No UTF-8 holds the byte 255.
    let sql = format!(
        "SELECT DISTINCT name FROM distlock_claims FORCE INDEX (PRIMARY) \
         WHERE {} AND name >= {} AND name < {} AND name > {} ORDER BY name LIMIT {LOCKS_PER_PAGE}",
        line.carrier().namespace.all(),
        Hex(prefix),
        Hex([prefix.as_bytes(), &[255]].concat()),
        Hex(cursor.unwrap_or_default()),
    );
    let rows = select(line, sql).await?;
    let names = rows.iter().flat_map(|row| Name::new(text(row, 0)?));
    let names: Vec<_> = names.collect();
    let next = names.last().filter(|_| rows.len() == LOCKS_PER_PAGE);
    let next = next.map(Name::to_string);
    let locks = describe(line, names).await?.into_iter().flatten();
    Ok(Page::new(
        locks.filter(|lock| !lock.is_free()).collect(),
        next,
    ))
}

pub(crate) async fn warnings(line: &Line) -> Result<Vec<String>> {
    let rows = select(
        line,
        "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('innodb_flush_log_at_trx_commit', \
         'log_bin', 'sync_binlog', 'wsrep_on', 'group_replication_single_primary_mode')",
    )
    .await?;
    let variables = rows.iter().map(|row| Ok((text(row, 0)?, text(row, 1)?)));
    let variables = variables.collect::<Result<HashMap<_, _>>>()?;
    let is = |name, value| variables.get(name) == Some(&value);
    let replicas = "SELECT 1 FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";
    let other_engines = "SELECT 1 FROM information_schema.tables WHERE table_schema = DATABASE() \
         AND table_name IN ('distlock_claims', 'distlock_tokens') AND engine <> 'InnoDB'";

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
            "several servers take writes: locks exclude only clients of the same server",
        ),
        (
            !select(line, replicas).await?.is_empty(),
            "the server has replicas: promoting one that lags can lose a held lock",
        ),
        (
            !select(line, other_engines).await?.is_empty(),
            "distlock's tables are not InnoDB: without row locks, a lock can be granted twice",
        ),
    ];
    let present = risks.into_iter().filter(|(present, _)| *present);
    Ok(present.map(|(_, warning)| warning.to_owned()).collect())
}

async fn select(line: &Line, sql: impl Into<String>) -> Result<Vec<MySqlRow>> {
    let job = Job {
        step: Some(Step::Select(sql.into())),
        reads: Vec::new(),
    };
    Ok(line.submit(job).await?.selected)
}

//! What operators ask: who holds a lock, and which locks there are.

use distlock_core::backend::Page;
use distlock_core::backend::sql::{self, LOCKS_PER_PAGE};
use distlock_core::{LockStatus, Name, Result};

use crate::batch::{Batches, select};
use crate::layout::{self, bytea, hex_column};

/// A status for each name, or why its rows cannot be parsed.
pub(crate) async fn describe(
    batches: &Batches,
    names: Vec<Name>,
) -> Result<Vec<Result<LockStatus>>> {
    let rows = select(batches, batches.carrier().namespace.read(&names, None)).await?;
    let queues = layout::queues(names.len(), &rows)?.into_iter().zip(names);
    Ok(queues
        .map(|(queue, name)| Ok(queue?.status(name)))
        .collect())
}

pub(crate) async fn list(batches: &Batches, prefix: &str, cursor: Option<&str>) -> Result<Page> {
    // No UTF-8 holds the byte 255.
    let sql = format!(
        "SELECT encode(name, 'hex') FROM distlock_claims \
         WHERE namespace = {} AND name >= {} AND name < {} AND name > {} \
         GROUP BY name ORDER BY name LIMIT {LOCKS_PER_PAGE}",
        batches.carrier().namespace.literal(),
        bytea(prefix),
        bytea([prefix.as_bytes(), &[255]].concat()),
        bytea(cursor.unwrap_or_default()),
    );
    let rows = select(batches, sql).await?;
    let names = rows.iter().map(|row| hex_column(row, 0));
    sql::page(names.collect::<Result<_>>()?, |names| {
        describe(batches, names)
    })
    .await
}

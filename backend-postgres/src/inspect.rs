//! What operators ask: who holds a lock, and which locks there are.

use distlock_core::backend::Page;
use distlock_core::backend::sql::{self, LOCKS_PER_PAGE};
use distlock_core::{LockStatus, Name, Result};
use sqlx::postgres::PgRow;

use crate::batch::{Batches, select};
use crate::layout::{self, bytea, hex_column};

/// A status for each name, or why its rows cannot be parsed.
pub(crate) async fn describe(
    batches: &Batches,
    names: Vec<Name>,
) -> Result<Vec<Result<LockStatus>>> {
    let rows = select(batches, batches.carrier().namespace.read(&names, None)).await?;
    let status = |(rows, name): (Vec<&PgRow>, Name)| {
        for row in &rows {
            layout::claim_id(row)?;
        }
        Ok(layout::queue(&rows)?.status(name))
    };
    let locks = layout::rows_by_lock(names.len(), &rows)?;
    Ok(locks.into_iter().zip(names).map(status).collect())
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

//! What operators ask: who holds a lock, and which locks there are.

use distlock_core::backend::Page;
use distlock_core::backend::sql::{LOCKS_PER_PAGE, page};
use distlock_core::{LockStatus, Name, Result};

use crate::batch::{Batches, select};
use crate::layout::Hex;
use crate::read::{self, bytes};

/// A status for each name, or why its rows cannot be parsed.
pub(crate) async fn describe(
    batches: &Batches,
    names: Vec<Name>,
) -> Result<Vec<Result<LockStatus>>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let sql = read::select_described(&batches.carrier().namespace, &names);
    let locks = read::by_name(names, &select(batches, sql).await?);
    let status = |(name, claims): (_, Result<_>)| Ok(read::queue(claims?).status(name));
    Ok(locks.into_iter().map(status).collect())
}

pub(crate) async fn list(batches: &Batches, prefix: &str, cursor: Option<&str>) -> Result<Page> {
    // No UTF-8 holds the byte 255.
    let sql = format!(
        "SELECT DISTINCT name FROM distlock_claims FORCE INDEX (PRIMARY) \
         WHERE {} AND name >= {} AND name < {} AND name > {} ORDER BY name LIMIT {LOCKS_PER_PAGE}",
        batches.carrier().namespace.all(),
        Hex(prefix),
        Hex([prefix.as_bytes(), &[255]].concat()),
        Hex(cursor.unwrap_or_default()),
    );
    let rows = select(batches, sql).await?;
    let names = rows.iter().map(|row| bytes(row, 0).to_vec());
    page(names.collect(), |names| describe(batches, names)).await
}

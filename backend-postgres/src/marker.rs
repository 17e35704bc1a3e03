//! The marker of a finished move: a row of `distlock_markers`.

use distlock_core::Result;
use distlock_core::backend::Marker;

use crate::batch::{Batches, select};
use crate::layout::column;

pub(crate) async fn read(batches: &Batches) -> Result<Option<Marker>> {
    let namespace = batches.carrier().namespace.literal();
    let sql = format!("SELECT marker FROM distlock_markers WHERE namespace = {namespace}");
    let rows = select(batches, sql).await?;
    (rows.first().map(|row| column::<&str>(row, 0)?.parse())).transpose()
}

pub(crate) async fn add(batches: &Batches, marker: Marker) -> Result<()> {
    let row = format!("({}, '{marker}')", batches.carrier().namespace.literal());
    let sql = format!("INSERT INTO distlock_markers VALUES {row} ON CONFLICT DO NOTHING");
    write_durably(batches, &sql).await
}

pub(crate) async fn remove(batches: &Batches) -> Result<()> {
    let namespace = batches.carrier().namespace.literal();
    let sql = format!("DELETE FROM distlock_markers WHERE namespace = {namespace}");
    write_durably(batches, &sql).await
}

async fn write_durably(batches: &Batches, sql: &str) -> Result<()> {
    let sql =
        format!("WITH written AS ({sql}) SELECT set_config('synchronous_commit', 'on', true)");
    select(batches, sql).await.map(drop)
}

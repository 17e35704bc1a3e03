//! The marker of a finished move.
//!
//! It is a row of `distlock_claims`, because an account need not have the right to create a table.
//! No lock has its empty name, and its text is the label.

use distlock_core::Result;
use distlock_core::backend::Marker;

use crate::batch::{Batches, select};
use crate::layout::{NOW, delete};
use crate::read::bytes;

pub(crate) async fn read(batches: &Batches) -> Result<Option<Marker>> {
    let sql = format!("SELECT label FROM distlock_claims WHERE {}", row(batches));
    let rows = select(batches, sql).await?;
    let parse = |row| String::from_utf8_lossy(bytes(row, 0)).parse();
    rows.first().map(parse).transpose()
}

pub(crate) async fn add(batches: &Batches, marker: Marker) -> Result<()> {
    let sql = format!(
        "INSERT INTO distlock_claims \
         (namespace, name, id, token, mode, hold_count, label, queued_at, expires_at) \
         VALUES ({}, X'', 'marker', 0, 0, 0, '{marker}', {NOW}, '9999-01-01') \
         ON DUPLICATE KEY UPDATE label = label",
        batches.carrier().namespace.literal(),
    );
    select(batches, sql).await.map(drop)
}

pub(crate) async fn remove(batches: &Batches) -> Result<()> {
    select(batches, delete(&row(batches))).await.map(drop)
}

fn row(batches: &Batches) -> String {
    let namespace = batches.carrier().namespace.all();
    format!("{namespace} AND name = X'' AND id = 'marker'")
}

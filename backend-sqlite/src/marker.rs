//! The marker of a finished move.
//!
//! It is a row of `distlock_claims`. No lock has its empty name or its negative token, and its text
//! is the label. It is written so seldom that it does not take a turn with the writers.

use distlock_core::Result;
use distlock_core::backend::Marker;

use crate::wake::Reader;

pub(crate) async fn read(reader: &Reader) -> Result<Option<Marker>> {
    let sql = "SELECT label FROM distlock_claims WHERE namespace = ?1 AND name = ''";
    let text = run(reader, sql, None).await?;
    text.map(|text| text.parse()).transpose()
}

pub(crate) async fn add(reader: &Reader, marker: Marker) -> Result<()> {
    let sql = "INSERT INTO distlock_claims
        SELECT min(0, coalesce((SELECT min(token) FROM distlock_claims), 0)) - 1,
            ?1, '', 'marker', 0, ?2, 0, 0, 9223372036854775807
        WHERE NOT EXISTS (SELECT 1 FROM distlock_claims WHERE namespace = ?1 AND name = '')";
    run(reader, sql, Some(marker)).await.map(drop)
}

pub(crate) async fn remove(reader: &Reader) -> Result<()> {
    let sql = "DELETE FROM distlock_claims WHERE namespace = ?1 AND name = ''";
    run(reader, sql, None).await.map(drop)
}

async fn run(reader: &Reader, sql: &'static str, marker: Option<Marker>) -> Result<Option<String>> {
    let mut connection = reader.connection().await?;
    let query = sqlx::query_scalar(sql).bind(&*reader.namespace);
    let query = query.bind(marker.map(|marker| marker.to_string()));
    let rows = query.fetch_all(&mut *connection).await;
    Ok(rows.map_err(|why| reader.explain(why.into()))?.pop())
}

//! How waiters hear of their turn, on a direct connection and through a pooler.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use distlock_conformance::Context;
use distlock_core::backend::Acquired;
use distlock_testbed::Testbed;
use sqlx::postgres::PgListener;
use tokio::time::{sleep, timeout};

use crate::{await_sql, claim, sql};

const LONG: Duration = Duration::from_secs(30);

fn listeners(application: &str) -> String {
    format!(
        "SELECT count(*) FROM pg_stat_activity \
         WHERE application_name = '{application}' AND query LIKE 'LISTEN%'"
    )
}

pub(crate) async fn a_listener_is_told_and_closes_when_idle(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (name, holder) = (cx.namespace(), cx.client().await?);
    let store = cx
        .open(&format!("{}&application_name={name}", cx.url()))
        .await?;
    let guard = holder.lock("x").acquire().await?;
    let waiter = claim("x", LONG)?;
    let Acquired::Queued(place) = store.acquire(&waiter).await? else {
        anyhow::bail!("the waiter did not queue");
    };
    await_sql(&testbed, &listeners(name), "1").await?;

    // The client's own listener cannot be watched, so this one hears the same channel.
    let query = format!("SELECT query FROM pg_stat_activity WHERE application_name = '{name}'");
    let queries = sql(&testbed, &format!("{query} AND query LIKE 'LISTEN%'")).await?;
    let mut listener = PgListener::connect(cx.url()).await?;
    listener
        .listen(queries.split('"').nth(1).unwrap_or_default())
        .await?;
    guard.release().await?;
    let expected = format!("{} {}", waiter.id(), place.token);
    while timeout(LONG, listener.recv()).await??.payload() != expected {}
    drop(place);
    await_sql(
        &testbed,
        &format!("SELECT count(*) FROM ({query}) AS open"),
        "1",
    )
    .await
}

pub(crate) async fn pooled_and_direct_clients_take_turns(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let pooled = cx.client().await?;
    let direct = cx
        .connect(&testbed.direct_url(cx.namespace()).await?)
        .await?;
    let mut guard = direct.lock("x").acquire().await?;
    for next in [&pooled, &direct] {
        let lock = next.lock("x");
        ensure!(next.lock("x").try_acquire().await?.is_none());
        let waiter = tokio::spawn(async move { lock.acquire().await });
        sleep(cx.slack()).await;
        ensure!(!waiter.is_finished());
        let token = guard.token();
        guard.release().await?;
        guard = timeout(LONG, waiter).await???;
        ensure!(guard.token() > token);
    }
    // Many clients have waited through this pooler by now, and none may have listened on it.
    for _ in 0..5 {
        let mut session = crate::session(cx.url()).await?;
        let channels = sqlx::raw_sql("SELECT pg_listening_channels()").fetch_all(&mut session);
        ensure!(channels.await?.is_empty());
    }
    Ok(())
}

//! The tables: who creates them, what else may be in them, and how large they get.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use distlock_conformance::Context;
use distlock_core::backend::Release;
use distlock_core::{DistLock, ErrorKind};
use distlock_testbed::Testbed;
use futures_util::future::try_join_all;

use crate::logins::Account;
use crate::{claim, connect, own_schema, refused, run, session, sql};

pub(crate) async fn first_clients_race_to_create_the_tables(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let url = own_schema(&cx).await?;
    let clients = try_join_all((0..8).map(|_| cx.connect(&url))).await?;
    let tries = clients
        .iter()
        .map(|it| async { it.lock("x").try_acquire().await });
    assert_eq!(try_join_all(tries).await?.iter().flatten().count(), 1);
    Ok(())
}

pub(crate) async fn a_newer_one_is_refused(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (url, schema) = (own_schema(&cx).await?, cx.namespace());
    connect(&url).await?;
    for change in [
        "INSERT INTO distlock_layout VALUES (2)",
        "DROP TABLE distlock_tokens",
    ] {
        sql(
            &testbed,
            &format!("SET search_path = \"{schema}\"; {change}"),
        )
        .await?;
        refused(&url, ErrorKind::Unsupported, "upgrade distlock").await?;
    }
    Ok(())
}

pub(crate) async fn a_bad_row_fails_only_its_lock(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let client = cx.client().await?;
    let insert = format!(
        "INSERT INTO distlock_claims VALUES \
         ('{0}', 'bad', '{0}', 1, 0, 0, -1, false, '\\xff', '-infinity', 'infinity')",
        cx.namespace()
    );
    sql(&testbed, &insert).await?;
    let _good = client.lock("good").acquire().await?;
    ensure!(client.lock("bad").try_acquire().await?.is_none());
    assert_eq!(
        client.status("bad").await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
    assert_eq!(cx.store().await?.list("", None).await?.locks.len(), 1);
    Ok(())
}

pub(crate) async fn an_account_without_create_is_told_the_remedy(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    own_schema(&cx).await?;
    let (account, name) = (Account::create(&cx, &testbed, "").await?, cx.namespace());
    let url = format!("{}&schema={name}", account.url);
    refused(&url, ErrorKind::Invalid, "grant USAGE").await?;
    sql(
        &testbed,
        &format!("GRANT USAGE ON SCHEMA \"{name}\" TO \"{name}\""),
    )
    .await?;
    refused(&url, ErrorKind::Denied, "schema.sql")
        .await
        .map(drop)
}

async fn cycle_many(store: &dyn DistLock) -> Result<()> {
    for _ in 0..10 {
        let cycle = |number| async move {
            let claim = claim(&format!("x{number}"), Duration::from_secs(30))?;
            store.acquire(&claim).await?;
            anyhow::Ok(store.release(&Release::new(claim, Duration::ZERO)).await?)
        };
        try_join_all((0..50).map(cycle)).await?;
    }
    Ok(())
}

/// In a database of its own, where no other case's transaction keeps dead rows.
pub(crate) async fn tables_stay_bounded_and_an_old_snapshot_loses_no_lock(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let name = cx.namespace();
    let owner = url::Url::parse(cx.url())?.username().to_owned();
    sql(
        &testbed,
        &format!("CREATE DATABASE \"{name}\" OWNER {owner}"),
    )
    .await?;
    let url = cx.url().replace("/distlock?", &format!("/{name}?"));
    let (client, store) = (cx.connect(&url).await?, cx.open(&url).await?);
    let guard = client.lock("held").ttl(cx.ttl()).acquire().await?;
    let mut other = session(&url).await?;
    run(&mut other, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT").await?;
    for _ in 0..4 {
        cycle_many(&*store).await?;
    }
    tokio::time::sleep(cx.ttl()).await;
    guard.check()?;
    run(&mut other, "COMMIT").await?;

    let size = "SELECT pg_relation_size('distlock_claims') + pg_relation_size('distlock_tokens')";
    let bloated: i64 = sqlx::query_scalar(size).fetch_one(&mut other).await?;
    for _ in 0..4 {
        run(&mut other, "VACUUM distlock_claims, distlock_tokens").await?;
        cycle_many(&*store).await?;
    }
    let later: i64 = sqlx::query_scalar(size).fetch_one(&mut other).await?;
    ensure!(
        later <= bloated,
        "the tables grew from {bloated} to {later} bytes"
    );
    Ok(guard.release().await?)
}

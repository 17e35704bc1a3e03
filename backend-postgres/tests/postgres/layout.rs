//! The tables: who creates them, what else may be in them, and how large they get.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use distlock_conformance::Context;
use distlock_core::backend::{Acquired, Release, Wake};
use distlock_core::{DistLock, ErrorKind};
use distlock_testbed::Testbed;
use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use crate::logins::Account;
use crate::{claim, connect, own_schema, refused, run, session, sql};

const LONG: Duration = Duration::from_secs(30);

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

pub(crate) async fn a_bad_row_hides_no_turn_from_a_waiter(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (store, holder) = (cx.store().await?, claim("x", 2 * LONG)?);
    store.acquire(&holder).await?;
    let Acquired::Queued(mut place) = store.acquire(&claim("x", LONG)?).await? else {
        bail!("the waiter did not queue");
    };
    // Only a poll can see this hand-off.
    let (namespace, last) = (cx.namespace(), i64::MAX);
    let change = format!(
        "INSERT INTO distlock_claims VALUES \
         ('{namespace}', 'x', '{namespace}', {last}, 0, 0, 1, true, '', now(), 'infinity'); \
         DELETE FROM distlock_claims WHERE id = '{}'",
        holder.id()
    );
    sql(&testbed, &change).await?;
    let wake = timeout(LONG, place.take_wake().context("nothing wakes it")?).await?;
    assert_eq!(wake, Wake::Granted(place.token));
    Ok(())
}

/// Whoever has the counter would take that row lock for a fence, and find a free lock busy.
pub(crate) async fn a_sweep_locks_no_claim_without_its_counter(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (url, schema) = (own_schema(&cx).await?, cx.namespace());
    // A store sweeps with its first acquire.
    let acquire =
        async |name, lease| anyhow::Ok(connect(&url).await?.acquire(&claim(name, lease)?).await?);
    let brief = Duration::from_millis(500);
    acquire("x", brief).await?;
    sleep(brief).await;
    let locked_by = format!("SELECT xmax FROM \"{schema}\".distlock_claims WHERE name = 'x'");

    let mut other = session(cx.url()).await?;
    let lock_counter = format!("BEGIN; SELECT FROM \"{schema}\".distlock_tokens FOR UPDATE");
    run(&mut other, &lock_counter).await?;
    acquire("y", LONG).await?;
    assert_eq!(sql(&testbed, &locked_by).await?, "0");
    run(&mut other, "COMMIT").await?;
    acquire("z", LONG).await?;
    assert_eq!(sql(&testbed, &locked_by).await?, "");
    Ok(())
}

/// A batch of renewals locks its rows in the order of their names, and so must a batch of releases.
pub(crate) async fn a_batch_of_releases_locks_its_rows_in_order(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    connect(&own_schema(&cx).await?).await?;
    let (mut renewing, mut releasing) = (session(cx.url()).await?, session(cx.url()).await?);
    let in_schema = format!("SET search_path = \"{}\"", cx.namespace());
    let batch = |action, terms| {
        let requests = [1, 2, 3].map(|n| format!("{{{action},0{n},id-{n},{n},{terms},0,00}}"));
        let requests = requests.join(",");
        format!("{in_schema}; SELECT distlock_write('', '{{1,2,3}}', '{{{requests}}}')")
    };
    let lock_row =
        |n| format!("SELECT FROM distlock_claims WHERE id = 'id-{n}' FOR NO KEY UPDATE NOWAIT");
    run(&mut renewing, &batch("acquire", "30000000,30000000,false")).await?;
    run(&mut renewing, &format!("BEGIN; {}", lock_row(1))).await?;
    let renew_the_rest = async {
        sleep(Duration::from_millis(500)).await;
        run(&mut renewing, &format!("{}; COMMIT", lock_row(3))).await
    };
    let release = batch("release", "0,false,0");
    tokio::try_join!(run(&mut releasing, &release), renew_the_rest).map(drop)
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
            let claim = claim(&format!("x{number}"), LONG)?;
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
    sleep(cx.ttl()).await;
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

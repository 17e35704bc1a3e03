//! The fence inside the application's transaction. The examples' tests stop a real process in one.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use distlock_conformance::Context;
use distlock_core::moving::TwoStores;
use distlock_core::{Client, DistLock, ErrorKind, MemoryStore, Name};
use distlock_postgres::fence;
use distlock_testbed::Testbed;
use sqlx::Connection;
use tokio::time::{sleep, timeout};

use crate::{own_schema, run, session};

const LONG: Duration = Duration::from_secs(30);

async fn evict(store: &dyn DistLock, name: &str) -> Result<()> {
    let name = Name::new(name)?;
    let holder = store.inspect(&name).await?.holders.remove(0);
    store.evict(&name, &holder.id).await?;
    Ok(())
}

pub(crate) async fn keeps_a_successor_out_until_the_commit(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let (a, b, mut session) = (
        cx.client().await?,
        cx.client().await?,
        session(cx.url()).await?,
    );
    let guard = a.lock("x").ttl(cx.ttl()).acquire().await?;
    let bystander = a.lock("y").ttl(cx.ttl()).acquire().await?;
    let mut transaction = session.begin().await?;
    run(
        &mut transaction,
        "SET LOCAL idle_in_transaction_session_timeout = '1min'",
    )
    .await?;
    fence(&mut transaction, &guard).await?;

    sleep(cx.ttl() + cx.slack()).await;
    guard.check()?;
    let successor = b.lock("x").ttl(cx.ttl());
    let mut successor = tokio::spawn(async move { successor.acquire().await });
    evict(&*cx.store().await?, "x").await?;
    let early = timeout(cx.ttl() + cx.slack(), &mut successor).await;
    ensure!(
        early.is_err(),
        "beside the fence, the successor got {early:?}"
    );
    ensure!(!guard.is_held() && b.lock("x").try_acquire().await?.is_none());
    bystander.release().await?;

    transaction.commit().await?;
    ensure!(timeout(LONG, successor).await???.token() > guard.token());
    Ok(())
}

pub(crate) async fn fails_as_lost_once_the_lock_is_gone(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let url = format!("{}&token_base=1000", own_schema(&cx).await?);
    let (client, mut session) = (cx.connect(&url).await?, session(cx.url()).await?);
    // Fixed, so that the client cannot have heard of the loss.
    let guard = client.lock_all(["a", "b"]).lease(LONG).acquire().await?;
    let mut transaction = session.begin().await?;
    fence(&mut transaction, &guard).await?;
    transaction.commit().await?;

    evict(&*cx.open(&url).await?, "b").await?;
    let mut transaction = session.begin().await?;
    let error = fence(&mut transaction, &guard).await.unwrap_err();
    ensure!(
        guard.is_held() && error.kind() == ErrorKind::Lost,
        "{error:#}"
    );
    Ok(transaction.rollback().await?)
}

pub(crate) async fn does_not_hold_up_its_own_release(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let (client, mut session) = (cx.client().await?, session(cx.url()).await?);
    let guard = client.lock("x").acquire().await?;
    let (hold, mut transaction) = (guard.hold(), session.begin().await?);
    fence(&mut transaction, &guard).await?;
    guard.release().await?;
    ensure!(client.lock("x").try_acquire().await?.is_none());
    assert_eq!(
        fence(&mut transaction, &hold).await.unwrap_err().kind(),
        ErrorKind::Lost
    );
    transaction.rollback().await?;
    ensure!(client.lock("x").try_acquire().await?.is_some());
    Ok(())
}

pub(crate) async fn works_under_an_old_snapshot(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let (client, store) = (cx.client().await?, cx.store().await?);
    let mut session = session(cx.url()).await?;
    for level in ["REPEATABLE READ", "SERIALIZABLE"] {
        let renewed = client.lock("renewed").ttl(cx.ttl()).acquire().await?;
        let evicted = client.lock("evicted").lease(LONG).acquire().await?;
        let mut transaction = session.begin().await?;
        let snapshot = format!(
            "SET TRANSACTION ISOLATION LEVEL {level}; \
             SET LOCAL idle_in_transaction_session_timeout = '1min'; SELECT"
        );
        run(&mut transaction, &snapshot).await?;
        sleep(cx.ttl()).await;
        evict(&*store, "evicted").await?;

        fence(&mut transaction, &renewed).await?;
        renewed.release().await?;
        ensure!(client.lock("renewed").try_acquire().await?.is_none());
        let error = fence(&mut transaction, &evicted).await.unwrap_err();
        ensure!(error.kind() == ErrorKind::Lost, "{error:#}");
        transaction.rollback().await?;
    }
    Ok(())
}

pub(crate) async fn refuses_another_store_or_database(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let mut elsewhere = session(&cx.url().replace("/distlock?", "/postgres?")).await?;
    for client in [Client::new(MemoryStore::new())?, cx.client().await?] {
        let guard = client.lock("x").acquire().await?;
        let error = fence(&mut elsewhere.begin().await?, &guard)
            .await
            .unwrap_err();
        ensure!(error.kind() == ErrorKind::Invalid, "{error:#}");
    }
    let moving = Client::new(TwoStores::new(cx.store().await?, MemoryStore::new()))?;
    let (guard, mut here) = (moving.lock("y").acquire().await?, session(cx.url()).await?);
    let error = fence(&mut here.begin().await?, &guard).await.unwrap_err();
    ensure!(error.kind() == ErrorKind::Unsupported, "{error:#}");
    Ok(())
}

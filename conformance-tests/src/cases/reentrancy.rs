//! An owner may take its lock again, and nobody else may.

use crate::kit::*;

cases! {
    the_last_release_frees_the_lock_in_any_order,
    a_reentry_restarts_a_fixed_lease,
    a_reentry_after_expiry_is_lost,
    a_reentry_passes_the_waiters,
    two_owners_shut_each_other_out,
    the_store_shows_the_hold_count: [Has(Inspect)],
    a_reentry_that_would_wait_on_itself_is_refused: [Has(Modes)],
}

async fn the_last_release_frees_the_lock_in_any_order(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let lock = a.owner().lock("x").ttl(cx.ttl());
    let outer = take(lock.clone()).await?;
    let middle = take(lock.clone()).await?;
    let inner = take(lock).await?;
    ensure!(
        inner.hold_count() == 3,
        "at depth three the count is {}",
        inner.hold_count()
    );
    ensure!(
        [middle.token(), inner.token()] == [outer.token(); 2],
        "a re-entry changed the token"
    );
    outer.release().await?;
    inner.release().await?;
    sleep(3 * cx.ttl()).await;
    busy(b.lock("x")).await?;
    middle.release().await?;
    take(b.lock("x")).await.map(drop)
}

async fn a_reentry_restarts_a_fixed_lease(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let outer = take(a.lock("x").lease(cx.ttl())).await?;
    sleep(cx.ttl() / 3).await;
    let reentered = Instant::now();
    let inner = take(outer.owner().lock("x")).await?;
    let next = take_by(cx.after_expiry(), b.lock("x")).await?;
    succeeds(&next, &inner)?;
    succeeds(&next, &outer)?;
    not_before(reentered, cx.ttl())
}

async fn a_reentry_after_expiry_is_lost(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let expired = take(a.lock("x").lease(cx.ttl())).await?;
    let other = take_by(cx.after_expiry(), a.owner().lock("x")).await?;
    succeeds(&other, &expired)?;
    refused(
        Lost,
        "a re-entry after expiry",
        expired.owner().lock("x").try_acquire().await,
    )?;
    still_holds(&other).await
}

async fn a_reentry_passes_the_waiters(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let outer = take(a.lock("x")).await?;
    let mut waiter = b.enqueue(b.lock("x")).await?;
    take(outer.owner().lock("x")).await?.release().await?;
    linger().await;
    waiter.still_waits()?;
    outer.release().await?;
    waiter.granted_by(cx.soon()).await.map(drop)
}

async fn two_owners_shut_each_other_out(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let _guard = take(a.owner().lock("x")).await?;
    busy(a.owner().lock("x")).await?;
    busy(a.lock("x")).await
}

async fn the_store_shows_the_hold_count(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let shows = async |expected: &[u32]| {
        let holders = b.status("x").await?.holders;
        let counts: Vec<_> = holders.iter().map(|holder| holder.hold_count).collect();
        ensure!(
            counts == expected,
            "the store shows hold counts {counts:?}, not {expected:?}"
        );
        Ok(())
    };
    let outer = take(a.lock("x")).await?;
    shows(&[1]).await?;
    let inner = take(outer.owner().lock("x")).await?;
    shows(&[2]).await?;
    outer.release().await?;
    shows(&[1]).await?;
    inner.release().await?;
    shows(&[]).await
}

async fn a_reentry_that_would_wait_on_itself_is_refused(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let reader = take(a.lock("x").shared()).await?;
    let upgrade = by(cx.soon(), "the refusal", reader.owner().lock("x").acquire()).await?;
    refused(Invalid, "going from shared to exclusive", upgrade)?;
    still_holds(&reader).await
}

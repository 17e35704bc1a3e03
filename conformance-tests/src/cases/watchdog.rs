//! A lock is renewed until its release, and no longer.

use distlock_core::Watchdog;

use crate::kit::*;

cases! {
    many_holds_outlast_churn_and_a_blocked_runtime: [Scratch],
    a_new_hold_outlives_the_drop_of_a_lost_guard,
    a_hold_outlasts_three_leases,
    renewal_stops_at_release: [Scratch],
    on_a_blocked_runtime_the_first_look_says_lost: [Scratch],
    a_small_pool_serves_a_holder_and_fifty_waiters: [With(Pool)],
}

async fn many_holds_outlast_churn_and_a_blocked_runtime(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    // Renewing this many is a load of its own, on top of the next heavy case's.
    let ttl = 2 * cx.ttl();
    let turn = heavy_turn().await;
    let mut guards = Vec::new();
    for batch in 0..10 {
        let locks = (0..20).map(|n| take(a.lock(format!("x{batch}-{n}")).ttl(ttl)));
        guards.extend(try_join_all(locks).await?);
    }
    let churn_ends = Instant::now() + ttl;
    while Instant::now() < churn_ends {
        take(a.lock("churn").ttl(ttl)).await?.release().await?;
        sleep(Duration::from_millis(20)).await;
    }
    drop(turn);
    std::thread::sleep(2 * ttl);
    for guard in &guards {
        guard.check().context("a hold did not survive")?;
    }
    for guard in guards.iter().step_by(20) {
        busy(b.lock(guard.name())).await?;
    }
    try_join_all(guards.into_iter().map(Guard::release)).await?;
    Ok(())
}

async fn a_new_hold_outlives_the_drop_of_a_lost_guard(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let old = take(a.lock("x").lease(cx.ttl())).await?;
    let new = take_by(cx.after_expiry(), a.lock("x").ttl(cx.ttl())).await?;
    succeeds(&new, &old)?;
    drop(old);
    sleep(3 * cx.ttl()).await;
    busy(b.lock("x")).await?;
    still_holds(&new).await
}

async fn a_hold_outlasts_three_leases(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let guard = take(a.lock("x").ttl(cx.ttl())).await?;
    let mut waiter = b.enqueue(b.lock("x").ttl(cx.ttl())).await?;
    sleep(3 * cx.ttl()).await;
    guard
        .check()
        .context("the watchdog did not keep the lock")?;
    waiter.still_waits()?;
    guard.release().await?;
    let next = waiter.granted_by(cx.soon()).await?;
    busy(a.lock("x")).await?;
    still_holds(&next).await
}

async fn renewal_stops_at_release(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let turn = heavy_turn().await;
    let cycle = async |lane| {
        for _ in 0..100 {
            take(a.lock(format!("x{lane}")).ttl(cx.ttl()))
                .await?
                .release()
                .await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..10).map(cycle)).await?;
    drop(turn);
    let renewals = a.seen().renewals;
    sleep(cx.ttl() / 2).await;
    ensure!(a.seen().renewals == renewals, "a released lock was renewed");
    let fixed = take(a.lock("x0").lease(cx.ttl())).await?;
    succeeds(&*take_by(cx.after_expiry(), b.lock("x0")).await?, &fixed)
}

async fn on_a_blocked_runtime_the_first_look_says_lost(cx: Context) -> Result<()> {
    let a = Actor::new(cx.store().await?, Watchdog::CallerRuntime)?;
    let guard = take(a.lock("x").ttl(cx.ttl())).await?;
    std::thread::sleep(2 * cx.ttl());
    ensure!(
        !guard.is_held(),
        "a guard is valid after two leases without renewal"
    );
    refused(Lost, "renewing after the block", guard.renew().await)?;
    let b = cx.actor().await?;
    succeeds(&*take_by(cx.soon(), b.lock("x")).await?, &guard)
}

async fn a_small_pool_serves_a_holder_and_fifty_waiters(cx: Context) -> Result<()> {
    let a = cx
        .actor_at(&format!("{}&{}", cx.url(), cx.fixture().pool_option(2)?))
        .await?;
    let guard = take(a.lock("x").ttl(cx.ttl())).await?;
    let turns = try_join_all((0..50).map(|_| a.lock("x").run(async |_| ())));
    let hold_on = async {
        a.has_queued(MAX_WAITING_IN_STORE).await?;
        sleep(2 * cx.ttl()).await;
        take_by(cx.soon(), a.lock("other")).await?.release().await?;
        anyhow::Ok(guard.release().await?)
    };
    let everyone = async { tokio::try_join!(hold_on, async { Ok(turns.await?) }) };
    within(2 * cx.ttl() + LONG, "every waiter's turn", everyone)
        .await?
        .map(drop)
}

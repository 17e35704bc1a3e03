//! A lease lasts as long as its guard says, and its holder hears of the end first.

use distlock_core::Limits;

use crate::kit::*;

cases! {
    a_fixed_lease_that_waited_starts_at_the_grant,
    a_fixed_lease_is_not_stretched_in_the_store: [Scratch],
    a_fixed_lease_runs_out_on_time,
    a_fixed_lease_is_extended_by_hand,
    renewals_do_not_add_up,
    an_expired_guard_is_lost_whoever_came_since,
    the_holder_is_warned_and_then_told,
    odd_leases_last_as_long_as_the_guard_says,
    the_longest_lease_is_honoured: [Scratch],
    leases_past_a_limit_are_refused,
    waits_of_zero_and_for_ever_are_honoured,
    a_wait_that_ends_is_timed_out,
}

async fn a_fixed_lease_that_waited_starts_at_the_grant(cx: Context) -> Result<()> {
    let [a, b, c] = cx.actors().await?;
    let first = take(a.lock("x")).await?;
    let mut waiter = b.enqueue(b.lock("x").lease(cx.ttl())).await?;
    sleep(3 * cx.ttl()).await;
    waiter.still_waits()?;
    let released = Instant::now();
    first.release().await?;
    let second = waiter.granted_by(cx.soon()).await?;
    let third = take_by(cx.after_expiry(), c.lock("x")).await?;
    succeeds(&third, &second)?;
    not_before(released, cx.ttl())
}

async fn a_fixed_lease_is_not_stretched_in_the_store(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    // A store may grant a moment less than was asked, and is then asked for the rest.
    let lease = 3 * cx.ttl();
    let first = a.lock("x").lease(lease).acquire().await?;
    let deadline = cx.soon() + lease;
    sleep(lease / 2).await;
    // The client's release would hide a longer lease in the store.
    a.set_severed(true);
    let second = take_by(deadline, b.lock("x")).await?;
    a.set_severed(false);
    succeeds(&second, &first)
}

async fn a_fixed_lease_runs_out_on_time(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let started = Instant::now();
    let first = take(a.lock("x").lease(cx.ttl())).await?;
    ensure!(
        first.valid_for() < cx.ttl(),
        "the guard promises more than its lease"
    );
    let second = take_by(cx.after_expiry(), b.lock("x")).await?;
    succeeds(&second, &first)?;
    not_before(started, cx.ttl())
}

async fn a_fixed_lease_is_extended_by_hand(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let first = take(a.lock("x").lease(cx.ttl())).await?;
    sleep(cx.ttl() / 3).await;
    let extended = Instant::now();
    still_holds(&first).await?;
    let second = take_by(cx.after_expiry(), b.lock("x")).await?;
    succeeds(&second, &first)?;
    not_before(extended, cx.ttl())
}

async fn renewals_do_not_add_up(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let first = take(a.lock("x").ttl(cx.ttl())).await?;
    for _ in 0..100 {
        still_holds(&first).await?;
        ensure!(
            first.valid_for() < cx.ttl(),
            "the guard promises more than its lease"
        );
    }
    // The client would release a lease that has run out, and so hide a longer one in the store.
    a.set_severed(true);
    let second = take_by(cx.after_expiry(), b.lock("x")).await?;
    a.set_severed(false);
    succeeds(&second, &first)
}

async fn an_expired_guard_is_lost_whoever_came_since(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let names = ["nobody", "left", "holds"];
    let expired = try_join_all(names.map(|name| take(a.lock(name).lease(cx.ttl())))).await?;
    let deadline = cx.after_expiry();
    take_by(deadline, b.lock("left")).await?.release().await?;
    let holder = take_by(deadline, b.lock("holds")).await?;
    for guard in expired {
        by(deadline, "the loss signal", guard.lost()).await?;
        refused(Lost, "renewing an expired lease", guard.renew().await)?;
        refused(Lost, "releasing an expired lease", guard.release().await)?;
    }
    take_by(cx.soon(), b.lock("nobody")).await.map(drop)?;
    take_by(cx.soon(), b.lock("left")).await.map(drop)?;
    busy(a.lock("holds")).await?;
    still_holds(&holder).await
}

async fn the_holder_is_warned_and_then_told(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let guard = take(a.lock("x").lease(cx.ttl())).await?;
    let (deadline, warning) = (cx.after_expiry(), cx.ttl() / 2);
    by(deadline - warning, "the warning", guard.expiring(warning)).await?;
    ensure!(guard.valid_for() <= warning, "the warning came early");
    let error = by(deadline, "the loss signal", guard.lost()).await?;
    ensure!(
        error.kind() == Lost && error.name() == Some("x"),
        "the signal was: {error}"
    );
    ensure!(
        !guard.is_held() && guard.valid_for().is_zero(),
        "a lost guard is valid"
    );
    Ok(())
}

async fn odd_leases_last_as_long_as_the_guard_says(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let outlast = async |millis: u64| {
        let (name, lease) = (format!("x{millis}"), Duration::from_millis(millis));
        // A wait, as a short lease can be over before its grant arrives.
        let first = take_by(Instant::now() + LONG, a.lock(&name).lease(lease)).await?;
        let deadline = cx.soon() + lease.max(cx.limits().least_lease);
        succeeds(&*take_by(deadline, b.lock(&name)).await?, &first)
    };
    try_join_all([100, 999, 1500, 2001].map(outlast))
        .await
        .map(drop)
}

async fn the_longest_lease_is_honoured(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    for lock in [
        a.lock("x").lease(Limits::MAX_LEASE),
        a.lock("x").ttl(Limits::MAX_LEASE),
    ] {
        let guard = take(lock).await?;
        still_holds(&guard).await?;
        busy(b.lock("x")).await?;
        guard.release().await?;
    }
    take(b.lock("x")).await.map(drop)
}

async fn leases_past_a_limit_are_refused(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let tick = Duration::from_millis(1);
    for lease in [
        Duration::ZERO,
        tick,
        Limits::MAX_LEASE + tick,
        Duration::MAX,
    ] {
        for lock in [a.lock("x").lease(lease), a.lock("x").ttl(lease)] {
            let error = refused(
                Invalid,
                &format!("a lease of {lease:?}"),
                lock.acquire().await,
            )?;
            ensure!(
                error.to_string().contains("30 days"),
                "no limit is named in: {error}"
            );
        }
    }
    ensure!(a.seen().acquires == 0, "a refused lease reached the store");
    Ok(())
}

async fn waits_of_zero_and_for_ever_are_honoured(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let guard = a.lock("x").wait(Duration::ZERO).acquire().await?;
    refused(
        TimedOut,
        "a wait of zero",
        b.lock("x").wait(Duration::ZERO).acquire().await,
    )?;
    let waiter = b.enqueue(b.lock("x").wait(Duration::MAX)).await?;
    guard.release().await?;
    waiter.granted_by(cx.soon()).await.map(drop)
}

async fn a_wait_that_ends_is_timed_out(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let guard = take(a.lock("x")).await?;
    let (started, wait) = (Instant::now(), cx.ttl());
    let ended = by(
        cx.after_expiry(),
        "the wait to end",
        b.lock("x").wait(wait).acquire(),
    )
    .await?;
    let error = refused(TimedOut, "a wait behind a holder", ended)?;
    ensure!(started.elapsed() >= wait, "a wait of {wait:?} ended early");
    ensure!(
        error.name() == Some("x"),
        "the lock is not named in: {error}"
    );
    guard.release().await?;
    take_by(cx.soon(), a.lock("x")).await.map(drop)
}

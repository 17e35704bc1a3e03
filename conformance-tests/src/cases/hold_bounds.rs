//! Minimum and maximum holds.

use crate::kit::*;

cases! {
    a_minimum_outlasts_the_release: [Has(MinHold)],
    a_minimum_longer_than_the_lease_outlasts_the_release: [Has(MinHold)],
    a_minimum_that_waited_starts_at_the_grant: [Has(MinHold)],
    all_readers_behind_a_minimum_get_in_when_it_ends: [Has(MinHold), Has(Modes)],
    a_minimum_that_is_over_delays_nobody: [Has(MinHold)],
    a_waiter_that_gives_up_leaves_no_minimum: [Has(MinHold)],
    a_job_started_on_many_hosts_runs_once: [Has(MinHold)],
    releasing_now_ends_a_minimum: [Has(MinHold)],
    only_work_that_succeeds_keeps_its_minimum: [Has(MinHold)],
    a_maximum_ends_a_hold_that_is_being_renewed,
    a_maximum_ends_a_hold_with_a_longer_lease,
    a_maximum_frees_the_lock_of_a_holder_that_has_stopped: [Scratch],
    a_crash_before_the_last_name_leaves_no_minimum: [Scratch, Has(MinHold)],
    a_minimum_on_several_names_outlasts_a_crash: [Scratch, Has(MinHold)],
}

async fn a_minimum_outlasts_the_release(cx: Context) -> Result<()> {
    outlasts_the_release(&cx, LONG, cx.ttl()).await
}

async fn a_minimum_longer_than_the_lease_outlasts_the_release(cx: Context) -> Result<()> {
    outlasts_the_release(&cx, cx.ttl(), 2 * cx.ttl()).await
}

async fn outlasts_the_release(cx: &Context, ttl: Duration, min_hold: Duration) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let started = Instant::now();
    let guard = take(a.lock("x").ttl(ttl).at_least(min_hold)).await?;
    // Queued before the release, so it was told of the lease and not of the minimum.
    let waiter = b.enqueue(b.lock("x")).await?;
    guard.release().await?;
    waiter.granted_by(cx.soon() + min_hold).await.map(drop)?;
    not_before(started, min_hold)
}

async fn all_readers_behind_a_minimum_get_in_when_it_ends(cx: Context) -> Result<()> {
    let [a, b, c] = cx.actors().await?;
    let guard = take(a.lock("x").ttl(LONG).at_least(cx.ttl())).await?;
    let first = b.enqueue(b.lock("x").ttl(LONG).shared()).await?;
    let second = c.enqueue(c.lock("x").ttl(LONG).shared()).await?;
    guard.release().await?;
    let deadline = cx.after_expiry();
    tokio::try_join!(first.granted_by(deadline), second.granted_by(deadline)).map(drop)
}

async fn a_minimum_that_waited_starts_at_the_grant(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let first = take(a.lock("x")).await?;
    let waiter = b.enqueue(b.lock("x").at_least(cx.ttl())).await?;
    sleep(cx.ttl() / 2).await;
    let released = Instant::now();
    first.release().await?;
    drop(waiter.granted_by(cx.soon()).await?);
    take_by(cx.after_expiry(), a.lock("x")).await.map(drop)?;
    not_before(released, cx.ttl())
}

async fn a_minimum_that_is_over_delays_nobody(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let guard = take(a.lock("x").at_least(cx.ttl() / 2)).await?;
    sleep(cx.ttl() / 2).await;
    guard.release().await?;
    take(b.lock("x")).await.map(drop)
}

async fn a_waiter_that_gives_up_leaves_no_minimum(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let guard = take(a.lock("x")).await?;
    drop(b.enqueue(b.lock("x").at_least(LONG)).await?);
    guard.release().await?;
    take_by(cx.soon(), a.lock("x")).await.map(drop)
}

async fn a_job_started_on_many_hosts_runs_once(cx: Context) -> Result<()> {
    let mut runs = 0;
    for host in cx.actors::<4>().await? {
        if let Some(guard) = host.lock("x").at_least(LONG).try_acquire().await? {
            runs += 1;
            guard.release().await?;
        }
        host.shutdown().await?;
    }
    ensure!(runs == 1, "the job ran {runs} times");
    Ok(())
}

async fn releasing_now_ends_a_minimum(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let both = take(a.lock_all(["x", "y"]).at_least(10 * LONG)).await?;
    let waiter = b.enqueue(b.lock("x").at_least(10 * LONG)).await?;
    both.release_now().await?;
    cycle(b.lock("y")).await?;
    // This one got its minimum after a wait.
    waiter.granted_by(cx.soon()).await?.release_now().await?;
    take(a.lock("x")).await.map(drop)
}

async fn only_work_that_succeeds_keeps_its_minimum(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    for outcome in [Err("failed"), Ok(())] {
        let job = a.lock("x").at_least(LONG).wait(Duration::ZERO);
        let returned = job.run_releasing_on_failure(|_| async { outcome }).await?;
        ensure!(returned == outcome, "the work's value was not returned");
    }
    busy(b.lock("x")).await
}

async fn a_maximum_ends_a_hold_that_is_being_renewed(cx: Context) -> Result<()> {
    ends_the_hold(&cx, cx.ttl(), 2 * cx.ttl()).await
}

async fn a_maximum_ends_a_hold_with_a_longer_lease(cx: Context) -> Result<()> {
    ends_the_hold(&cx, LONG, cx.ttl()).await
}

async fn ends_the_hold(cx: &Context, ttl: Duration, max_hold: Duration) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let started = Instant::now();
    let hung = take(a.lock("x").ttl(ttl).at_most(max_hold)).await?;
    // The holder gets a hundredth of its lease to stop in.
    let next = take_by(cx.soon() + max_hold + ttl / 100, b.lock("x")).await?;
    succeeds(&next, &hung)?;
    not_before(started, max_hold)?;
    refused(Lost, "renewing past the maximum", hung.renew().await).map(drop)
}

async fn a_maximum_frees_the_lock_of_a_holder_that_has_stopped(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let stopped = take(a.lock("x").ttl(LONG).at_most(cx.ttl())).await?;
    a.set_severed(true);
    // The lease is a fiftieth longer than the maximum.
    let next = take_by(cx.after_expiry() + cx.ttl() / 10, b.lock("x")).await?;
    a.set_severed(false);
    succeeds(&next, &stopped)
}

async fn a_crash_before_the_last_name_leaves_no_minimum(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let _blocker = take(b.lock("y")).await?;
    let _waiter = a
        .enqueue(a.lock_all(["x", "y"]).ttl(cx.ttl()).at_least(LONG))
        .await?;
    a.set_severed(true);
    let taken = take_by(cx.after_expiry(), b.lock("x")).await;
    a.set_severed(false);
    taken.map(drop)
}

async fn a_minimum_on_several_names_outlasts_a_crash(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let _both = take(a.lock_all(["x", "y"]).ttl(cx.ttl()).at_least(LONG)).await?;
    a.set_severed(true);
    sleep_until(cx.after_expiry()).await;
    let outcome = try_join_all(["x", "y"].map(|name| busy(b.lock(name)))).await;
    a.set_severed(false);
    outcome.map(drop)
}

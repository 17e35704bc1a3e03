//! A client's link goes down, falls silent or is slow.

use crate::Direction::Replies;
use crate::Fault;
use crate::kit::*;

cases! {
    holds_and_waits_survive_connections_that_fall_silent: [With(Link)],
    holds_and_waits_survive_connections_that_are_closed: [With(Link)],
    a_new_guard_needs_no_new_connection: [With(Link), Scratch],
    a_client_that_can_open_no_more_connections_keeps_its_locks: [With(Link)],
    a_hold_survives_a_brief_cut: [With(Link)],
    a_hold_survives_a_brief_silence: [With(Link)],
    a_silent_holder_hears_before_the_next_is_granted: [With(Link)],
    a_waiter_cut_off_past_its_lease_does_not_hold_beside_the_next: [With(Link)],
    a_release_while_the_waiter_is_disconnected_is_noticed: [With(Link)],
    a_silent_link_is_unavailable_in_bounded_time: [With(Link)],
    a_refused_connection_is_unavailable_in_bounded_time: [With(Link)],
    a_wait_that_ends_in_an_outage_is_not_timed_out: [With(Link)],
    replies_later_than_the_lease_give_no_valid_guard: [With(Link)],
    validity_counts_from_the_request: [With(Link)],
    health_fails_during_an_outage_only: [With(Link)],
    a_dead_endpoint_is_passed_over: [With(DeadEndpoint)],
}

/// The client's default, and the most that connecting may take.
const TIMEOUT: Duration = Duration::from_secs(5);

async fn holds_and_waits_survive_connections_that_fall_silent(cx: Context) -> Result<()> {
    survive_on_new_connections(&cx, Fault::SilenceExisting).await
}

async fn holds_and_waits_survive_connections_that_are_closed(cx: Context) -> Result<()> {
    survive_on_new_connections(&cx, Fault::CloseExisting).await
}

async fn survive_on_new_connections(cx: &Context, fault: Fault) -> Result<()> {
    let (b, (a, proxy), ttl) = (cx.actor().await?, cx.linked().await?, 2 * cx.ttl());
    let (held, blocker) = (take(a.lock("x").ttl(ttl)).await?, take(b.lock("y")).await?);
    let waiter = a.enqueue(a.lock("y").ttl(ttl)).await?;
    // So that the fault falls between two renewals.
    sleep(ttl / 2).await;
    proxy.apply(fault);
    sleep(ttl).await;
    held.check()?;
    blocker.release().await?;
    waiter.granted_by(cx.soon()).await.map(drop)?;
    cycle(a.lock("z")).await?;
    // What the old connections had swallowed now arrives, after newer requests.
    proxy.restore();
    linger().await;
    busy(b.lock("x")).await?;
    still_holds(&held).await
}

/// A full server, a changed password and a firewall all keep old connections and refuse new ones.
async fn a_new_guard_needs_no_new_connection(cx: Context) -> Result<()> {
    let (b, (a, proxy), ttl) = (cx.actor().await?, cx.linked().await?, 2 * cx.ttl());
    let guard = take(a.lock("x").ttl(ttl)).await?;
    proxy.apply(Fault::Refuse);
    // With the runtime blocked, the connection that brought the grant is of no use.
    std::thread::sleep(ttl + cx.slack());
    busy(b.lock("x")).await?;
    still_holds(&guard).await
}

async fn a_client_that_can_open_no_more_connections_keeps_its_locks(cx: Context) -> Result<()> {
    let (b, (a, proxy), ttl) = (cx.actor().await?, cx.linked().await?, 2 * cx.ttl());
    // A fixed lease opens what the callers need, and nothing for the watchdog.
    cycle(a.lock("x").lease(ttl)).await?;
    proxy.apply(Fault::Refuse);
    let guard = take(a.lock("x").ttl(ttl)).await?;
    sleep(ttl + cx.slack()).await;
    busy(b.lock("x")).await?;
    guard.check()?;
    drop(guard);
    take_by(cx.soon(), b.lock("x")).await.map(drop)
}

async fn a_hold_survives_a_brief_cut(cx: Context) -> Result<()> {
    survives_briefly(&cx, Fault::Cut).await
}

async fn a_hold_survives_a_brief_silence(cx: Context) -> Result<()> {
    survives_briefly(&cx, Fault::Silence).await
}

async fn survives_briefly(cx: &Context, fault: Fault) -> Result<()> {
    let (b, (a, proxy), ttl) = (cx.actor().await?, cx.linked().await?, 2 * cx.ttl());
    let guard = take(a.lock("x").ttl(ttl)).await?;
    let mut waiter = b.enqueue(b.lock("x")).await?;
    // The first renewal is due after about a third of the validity.
    sleep((guard.valid_for() / 3).saturating_sub(ttl / 8)).await;
    proxy.apply(fault);
    sleep(ttl / 4).await;
    proxy.restore();
    sleep(ttl * 2 / 3).await;
    waiter.still_waits()?;
    still_holds(&guard).await
}

async fn a_silent_holder_hears_before_the_next_is_granted(cx: Context) -> Result<()> {
    let (b, (a, proxy)) = (cx.actor().await?, cx.linked().await?);
    let silent = take(a.lock("x").ttl(cx.ttl())).await?;
    let waiter = b.enqueue(b.lock("x")).await?;
    sleep(cx.ttl() / 2).await;
    proxy.apply(Fault::Silence);
    let next = waiter.granted_by(cx.after_expiry()).await?;
    succeeds(&next, &silent)?;
    proxy.restore();
    linger().await;
    succeeds(&next, &silent)?;
    refused(Lost, "releasing after the silence", silent.release().await)?;
    still_holds(&next).await
}

async fn a_waiter_cut_off_past_its_lease_does_not_hold_beside_the_next(cx: Context) -> Result<()> {
    let ([a, c], (b, proxy)) = (cx.actors().await?, cx.linked().await?);
    let first = take(a.lock("x")).await?;
    let mut cut_off = b.enqueue(b.lock("x").ttl(cx.ttl())).await?;
    let last = c.enqueue(c.lock("x")).await?;
    // Silence, so that word of a grant to the old place is delivered late.
    proxy.apply(Fault::Silence);
    let deadline = cx.after_expiry();
    first.release().await?;
    let holder = last.granted_by(deadline).await?;
    proxy.restore();
    sleep(cx.ttl() / 2).await;
    cut_off.still_waits()?;
    let previous = holder.hold();
    holder.release().await?;
    succeeds(&*cut_off.granted_by(cx.after_expiry()).await?, &previous)
}

async fn a_release_while_the_waiter_is_disconnected_is_noticed(cx: Context) -> Result<()> {
    let (a, (b, proxy)) = (cx.actor().await?, cx.linked().await?);
    let guard = take(a.lock("x")).await?;
    let waiter = b.enqueue(b.lock("x")).await?;
    linger().await;
    proxy.apply(Fault::Cut);
    guard.release().await?;
    linger().await;
    proxy.restore();
    waiter.granted_by(cx.soon()).await.map(drop)
}

async fn a_silent_link_is_unavailable_in_bounded_time(cx: Context) -> Result<()> {
    is_unavailable(&cx, Fault::Silence).await
}

async fn a_refused_connection_is_unavailable_in_bounded_time(cx: Context) -> Result<()> {
    is_unavailable(&cx, Fault::Cut).await
}

async fn a_wait_that_ends_in_an_outage_is_not_timed_out(cx: Context) -> Result<()> {
    let link = cx.link().await?;
    let (a, b) = (cx.actor().await?, cx.actor_at(&link.url).await?);
    let _guard = take(a.lock("x").ttl(LONG)).await?;
    let owner = b.owner();
    let lock = || owner.lock("x").ttl(LONG);
    let mut waiter = b.enqueue(lock().wait(2 * cx.ttl())).await?;
    link.proxy.apply(Fault::Silence);
    let beside = lock().try_acquire().await;
    refused(Unavailable, "a try beside its owner's wait", beside)?;
    refused(Unavailable, "the wait", waiter.outcome().await).map(drop)
}

async fn is_unavailable(cx: &Context, fault: Fault) -> Result<()> {
    let link = cx.link().await?;
    let a = cx.actor_at(&link.url).await?;
    link.proxy.apply(fault);
    let (start, wait) = (cx.soon(), cx.ttl());
    let (waited, tried, connected) = tokio::try_join!(
        by(
            start + wait,
            "a bounded wait to end",
            a.lock("x").wait(wait).acquire()
        ),
        by(start + TIMEOUT, "a try to end", a.lock("y").try_acquire()),
        by(
            start + TIMEOUT,
            "connecting to end",
            (cx.subject.connect)(link.url.clone())
        ),
    )?;
    keeps_the_password(&link.url, refused(Unavailable, "a bounded wait", waited)?)?;
    keeps_the_password(&link.url, refused(Unavailable, "a try", tried)?)?;
    keeps_the_password(&link.url, refused(Unavailable, "connecting", connected)?)?;
    link.proxy.restore();
    cycle(a.lock("z"))
        .await
        .context("after the outage")
        .map(drop)
}

async fn replies_later_than_the_lease_give_no_valid_guard(cx: Context) -> Result<()> {
    let (a, proxy) = cx.linked().await?;
    let held = take(a.lock("x").ttl(cx.ttl())).await?;
    proxy.apply(Fault::Delay(Replies, cx.ttl() * 5 / 4));
    let (_, late) = tokio::try_join!(
        by(cx.after_expiry(), "the loss signal", held.lost()),
        within(
            LONG,
            "the wait to end",
            a.lock("y").ttl(cx.ttl()).wait(2 * cx.ttl()).acquire()
        ),
    )?;
    ensure!(
        !late.is_ok_and(|guard| guard.is_held()),
        "a grant older than its lease is valid"
    );
    proxy.restore();
    linger().await;
    ensure!(!held.is_held(), "a late reply revived a guard");
    Ok(())
}

async fn validity_counts_from_the_request(cx: Context) -> Result<()> {
    let ((a, proxy), ttl, delay) = (cx.linked().await?, 4 * cx.ttl(), Duration::from_millis(400));
    cycle(a.lock("warm").ttl(ttl)).await?;
    proxy.apply(Fault::Delay(Replies, delay));
    let guard = take(a.lock("x").ttl(ttl)).await?;
    ensure!(
        guard.valid_for() <= ttl - delay,
        "the grant's delay is not counted: {guard:?}"
    );
    still_holds(&guard).await?;
    ensure!(
        guard.valid_for() <= ttl - delay,
        "the renewal's delay is not counted: {guard:?}"
    );
    Ok(())
}

async fn a_dead_endpoint_is_passed_over(cx: Context) -> Result<()> {
    let url = cx.fixture().url_with_dead_endpoint(cx.namespace()).await?;
    let (a, b) = (cx.actor_at(&url).await?, cx.actor_at(&url).await?);
    let guard = take(a.lock("x").ttl(cx.ttl())).await?;
    let waiter = b.enqueue(b.lock("x")).await?;
    sleep(2 * cx.ttl()).await;
    guard.release().await?;
    waiter.granted_by(cx.soon()).await.map(drop)
}

async fn health_fails_during_an_outage_only(cx: Context) -> Result<()> {
    let (a, proxy) = cx.linked().await?;
    a.health().await?;
    proxy.apply(Fault::Cut);
    let health = by(cx.soon() + TIMEOUT, "health", a.health()).await?;
    refused(Unavailable, "health in an outage", health)?;
    proxy.restore();
    let recovery = async {
        while a.health().await.is_err() {
            sleep(Duration::from_millis(100)).await;
        }
    };
    by(cx.soon() + TIMEOUT, "health after the outage", recovery).await
}

//! An exchange is broken off at one point after another.

use crate::Direction::{Replies, Requests};
use crate::kit::*;
use crate::{Direction, Fault, Proxy};

cases! {
    a_client_cut_off_after_any_request_frees_the_lock: [With(Link), ManyClients],
    an_acquire_cancelled_with_its_request_held_back_expires: [With(Link), ManyClients],
    an_acquire_cancelled_with_its_reply_held_back_is_withdrawn: [With(Link), ManyClients],
    an_acquire_whose_reply_is_lost_is_not_busy_against_itself: [With(Link)],
    a_reentry_whose_reply_is_lost_counts_once: [With(Link)],
    releases_whose_replies_are_lost_count_once: [With(Link)],
    a_resent_release_knows_that_its_minimum_hold_was_evicted: [With(Link), Has(MinHold), Has(Inspect), Has(Evict)],
    a_ticket_survives_the_loss_of_any_reply: [With(Link), Has(Tickets)],
    a_release_that_is_cut_off_is_left_to_expiry: [With(Link)],
    a_release_that_is_cancelled_goes_on: [With(Link)],
    a_release_during_any_request_of_a_waiter_is_noticed: [With(Link), ManyClients],
    cancellations_on_a_pool_of_one_leave_later_grants_committed: [With(Pool)],
}

async fn a_client_cut_off_after_any_request_frees_the_lock(cx: Context) -> Result<()> {
    let work = async |actor: &Actor, name: &str| {
        let outer = take(actor.lock(name).ttl(cx.ttl())).await?;
        take(outer.owner().lock(name)).await?.release().await?;
        anyhow::Ok(outer.release().await?)
    };
    let (b, (rehearsal, proxy)) = (cx.actor().await?, cx.linked().await?);
    let requests = requests_of(&proxy, work(&rehearsal, "rehearsal")).await?;
    let cut_after = async |k| {
        let ((a, proxy), name) = (cx.linked().await?, format!("x{k}"));
        proxy.apply_after(k, Fault::Cut);
        tokio::select! {
            _ = work(&a, &name) => proxy.apply(Fault::Cut),
            () = until(|| !proxy.is_armed()) => {}
        }
        let taken = take_by(cx.after_expiry(), b.lock(name)).await;
        taken.with_context(|| format!("cut off after request {k}"))
    };
    try_join_all((1..=requests).map(cut_after)).await.map(drop)
}

async fn an_acquire_cancelled_with_its_request_held_back_expires(cx: Context) -> Result<()> {
    // It may arrive after its own release.
    cancel_at_each_request(&cx, Requests, cx.ttl(), cx.ttl()).await
}

async fn an_acquire_cancelled_with_its_reply_held_back_is_withdrawn(cx: Context) -> Result<()> {
    cancel_at_each_request(&cx, Replies, LONG, Duration::ZERO).await
}

async fn cancel_at_each_request(
    cx: &Context,
    held: Direction,
    ttl: Duration,
    lingers: Duration,
) -> Result<()> {
    let (b, (rehearsal, proxy)) = (cx.actor().await?, cx.linked().await?);
    let requests = requests_of(&proxy, take(rehearsal.lock("rehearsal").ttl(ttl))).await?;
    let cancel_at = async |k| {
        let ((a, proxy), name) = (cx.linked().await?, format!("x{k}"));
        let struck = strike(&proxy, k, Fault::Hold(held));
        tokio::select! {
            guard = a.lock(&name).ttl(ttl).acquire() => drop(guard?),
            () = struck => {}
        }
        linger().await;
        // On a slow machine, a grant can have been renewed before it was cancelled.
        let renewals = a.seen().renewals;
        proxy.restore();
        // Asking sooner could win the lock before a ghost has arrived.
        sleep(lingers).await;
        let taken = take_by(cx.soon(), b.lock(name)).await;
        taken
            .map(drop)
            .with_context(|| format!("cancelled after request {k}"))?;
        ensure!(
            a.seen().renewals == renewals,
            "a cancelled acquire was renewed"
        );
        Ok(())
    };
    let first = u64::from(held == Replies);
    try_join_all((first..first + requests).map(cancel_at))
        .await
        .map(drop)
}

/// Drops the reply to the work's k-th request, and with it the connection.
async fn losing_reply<T>(proxy: &Proxy, k: u64, work: impl Future<Output = T>) -> T {
    let (struck, mut work) = (strike(proxy, k, Fault::Drop(Replies)), std::pin::pin!(work));
    let early = tokio::select! {
        done = &mut work => Some(done),
        () = struck => None,
    };
    proxy.restore();
    match early {
        Some(done) => done,
        None => work.await,
    }
}

async fn an_acquire_whose_reply_is_lost_is_not_busy_against_itself(cx: Context) -> Result<()> {
    let (b, (rehearsal, proxy)) = (cx.actor().await?, cx.linked().await?);
    let requests = requests_of(&proxy, take(rehearsal.lock("rehearsal"))).await?;
    for k in 1..=requests {
        let ((a, proxy), name) = (cx.linked().await?, format!("x{k}"));
        let story = async {
            let guard = losing_reply(&proxy, k, take(a.lock(&name))).await?;
            busy(b.lock(&name)).await?;
            guard.release().await?;
            cycle(b.lock(&name)).await
        };
        story.await.with_context(|| format!("without reply {k}"))?;
    }
    Ok(())
}

async fn a_reentry_whose_reply_is_lost_counts_once(cx: Context) -> Result<()> {
    let (b, (a, proxy)) = (cx.actor().await?, cx.linked_and_warm().await?);
    let outer = take(a.lock("x")).await?;
    let inner = losing_reply(&proxy, 1, take(outer.owner().lock("x"))).await?;
    ensure!(
        inner.token() == outer.token() && inner.hold_count() == 2,
        "the re-entry is {inner:?}"
    );
    inner.release().await?;
    busy(b.lock("x")).await?;
    outer.release().await?;
    cycle(b.lock("x")).await.map(drop)
}

async fn releases_whose_replies_are_lost_count_once(cx: Context) -> Result<()> {
    let (b, (a, proxy)) = (cx.actor().await?, cx.linked_and_warm().await?);
    let outer = take(a.lock("x")).await?;
    let inner = take(outer.owner().lock("x")).await?;
    let mut waiter = b.enqueue(b.lock("x")).await?;
    losing_reply(&proxy, 1, inner.release()).await?;
    still_holds(&outer).await?;
    waiter.still_waits()?;
    losing_reply(&proxy, 1, outer.release()).await?;
    let next = waiter.granted_by(cx.soon()).await?;
    linger().await;
    still_holds(&next).await
}

async fn a_resent_release_knows_that_its_minimum_hold_was_evicted(cx: Context) -> Result<()> {
    let (b, (a, proxy)) = (cx.actor().await?, cx.linked_and_warm().await?);
    let kept = take(a.lock("kept").at_least(LONG)).await?;
    let evicted = take(a.lock("evicted").at_least(LONG)).await?;
    b.force_release("evicted", None).await?;
    losing_reply(&proxy, 1, kept.release()).await?;
    let released = losing_reply(&proxy, 1, evicted.release()).await;
    refused(Lost, "releasing after a forced release", released).map(drop)
}

async fn a_ticket_survives_the_loss_of_any_reply(cx: Context) -> Result<()> {
    let b = cx.actor().await?;
    let work = async |a: &Actor| {
        let ticket = take_ticket(b.lock("x").lease(LONG)).await?;
        a.renew_ticket(&ticket).await?;
        anyhow::Ok(a.release_ticket(&ticket).await?)
    };
    let (rehearsal, proxy) = cx.linked().await?;
    for k in 1..=requests_of(&proxy, work(&rehearsal)).await? {
        let (a, proxy) = cx.linked().await?;
        let story = losing_reply(&proxy, k, work(&a));
        story.await.with_context(|| format!("without reply {k}"))?;
    }
    take(b.lock("x")).await.map(drop)
}

async fn a_release_that_is_cut_off_is_left_to_expiry(cx: Context) -> Result<()> {
    let (b, (a, proxy)) = (cx.actor().await?, cx.linked().await?);
    let guard = take(a.lock("x").ttl(cx.ttl())).await?;
    proxy.apply(Fault::Cut);
    let (released, taken) = tokio::join!(guard.release(), take_by(cx.after_expiry(), b.lock("x")));
    // By the time the call gives up, a store may know that the claim has expired.
    if let Err(error) = released {
        ensure!(
            error.kind() == Unavailable,
            "a release that was cut off gave: {error}"
        );
    }
    taken.map(drop)
}

async fn a_release_that_is_cancelled_goes_on(cx: Context) -> Result<()> {
    let (b, (a, proxy)) = (cx.actor().await?, cx.linked().await?);
    let ttl = 2 * cx.ttl();
    let (guard, other) = (
        take(a.lock("x").ttl(ttl)).await?,
        take(a.lock("y").ttl(ttl)).await?,
    );
    let struck = strike(&proxy, 0, Fault::Drop(Requests));
    tokio::select! {
        released = guard.release() => released?,
        () = struck => {}
    }
    proxy.restore();
    take_by(cx.soon() + ttl, b.lock("x")).await.map(drop)?;
    still_holds(&other).await
}

async fn a_release_during_any_request_of_a_waiter_is_noticed(cx: Context) -> Result<()> {
    let (a, (rehearsal, proxy)) = (cx.actor().await?, cx.linked_and_warm().await?);
    let _blocker = take(a.lock("rehearsal")).await?;
    let settle = async {
        let waiter = rehearsal.enqueue(rehearsal.lock("rehearsal")).await?;
        // A store may start to watch only after its answer.
        sleep(Duration::from_millis(100)).await;
        Ok(waiter)
    };
    let requests = requests_of(&proxy, settle).await?;
    let release_at = async |k| {
        let ((b, proxy), name) = (cx.linked_and_warm().await?, format!("x{k}"));
        let guard = take(a.lock(&name)).await?;
        let struck = strike(&proxy, k, Fault::Hold(Requests));
        let waiter = Waiter::start(b.lock(&name));
        tokio::select! {
            () = struck => {}
            queued = async { b.has_queued(1).await?; linger().await; anyhow::Ok(()) } => queued?,
        }
        guard.release().await?;
        proxy.restore();
        let granted = waiter.granted_by(cx.soon()).await;
        granted
            .map(drop)
            .with_context(|| format!("held back after request {k}"))
    };
    // A few at a time: logging in can take a dozen requests, and each has a client of its own.
    for wave in (0..requests).collect::<Vec<_>>().chunks(4) {
        try_join_all(wave.iter().copied().map(release_at)).await?;
    }
    Ok(())
}

async fn cancellations_on_a_pool_of_one_leave_later_grants_committed(cx: Context) -> Result<()> {
    let a = cx
        .actor_at(&format!("{}&{}", cx.url(), cx.fixture().pool_option(1)?))
        .await?;
    let b = cx.actor().await?;
    for polls in 1..=10 {
        let lock = a.lock(format!("cancelled{polls}")).ttl(cx.ttl());
        drop(cancel_after(polls, lock.acquire()).await);
        let guard = take(a.lock(format!("x{polls}"))).await?;
        busy(b.lock(guard.name())).await?;
        cancel_after(polls, guard.renew()).await;
        cancel_after(polls, guard.release()).await;
        take_by(cx.soon(), b.lock(format!("x{polls}")))
            .await?
            .release()
            .await?;
    }
    Ok(())
}

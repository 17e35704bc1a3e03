//! Following who holds a lock, and elections.

use distlock_core::{Term, Token, Watch};
use tokio::sync::mpsc;

use crate::Fault;
use crate::kit::*;
use crate::subject::with_option;

cases! {
    a_thousand_idle_watches_make_fifty_round_trips_a_second: [Has(Inspect), With(Link)],
    a_campaign_goes_on_after_an_outage: [With(Link)],
    a_silent_holder_leaves_the_watch_when_it_expires: [Has(Inspect)],
    a_watch_names_no_holder_in_an_outage: [Has(Inspect), With(Link)],
    a_watch_shows_each_new_holder_and_joins_no_queue: [Has(Inspect)],
    a_watch_shows_the_holders_tokens: [Has(Inspect), Has(Modes), Has(TokenBase)],
    a_leader_that_resigns_hands_over: [Has(Fair)],
}

/// The time within which a new holder is seen.
const SECOND: Duration = Duration::from_secs(1);

/// The watch's next state must come in time, and have the holders with these tokens.
async fn shows(watch: &mut Watch, deadline: Instant, tokens: &[Token]) -> Result<()> {
    let state = by(deadline, "the watch's next state", watch.next()).await?;
    let lock = state.context("the watch ended")??;
    let shown = lock.holders.iter().map(|holder| holder.token);
    ensure!(
        shown.eq(tokens.iter().copied().map(Some)),
        "in place of the holders {tokens:?}, the watch shows {lock:?}"
    );
    Ok(())
}

async fn a_watch_shows_each_new_holder_and_joins_no_queue(cx: Context) -> Result<()> {
    let [a, b, watcher] = cx.actors().await?;
    let mut watch = watcher.watch("x");
    shows(&mut watch, cx.soon() + SECOND, &[]).await?;
    let first = take(a.lock("x")).await?;
    shows(&mut watch, cx.soon() + SECOND, &[first.token()]).await?;

    // Neither a waiter nor a renewal is a change of holders.
    let waiter = b.enqueue(b.lock("x")).await?;
    first.renew().await?;
    let news = tokio::time::timeout(SECOND, watch.next()).await;
    ensure!(news.is_err(), "with the same holder, it shows {news:?}");

    first.release().await?;
    let second = waiter.granted_by(cx.soon()).await?;
    // A store without a queue is free in between, which a slow reader skips.
    sleep(SECOND).await;
    shows(&mut watch, cx.soon(), &[second.token()]).await?;
    second.release().await?;
    shows(&mut watch, cx.soon() + SECOND, &[]).await?;
    let seen = watcher.seen();
    ensure!(seen.acquires + seen.releases == 0, "the watcher wrote");
    Ok(())
}

async fn a_watch_shows_the_holders_tokens(cx: Context) -> Result<()> {
    let url = with_option(cx.url(), "token_base", Some("1000000"));
    let a = cx.actor_at(&url).await?;
    let first = take(a.lock("x").shared()).await?;
    let second = take(a.lock("x").shared()).await?;
    let (mut watch, both) = (a.watch("x"), [first.token(), second.token()]);
    shows(&mut watch, cx.soon() + SECOND, &both).await?;
    first.release().await?;
    shows(&mut watch, cx.soon() + SECOND, &both[1..]).await
}

async fn a_silent_holder_leaves_the_watch_when_it_expires(cx: Context) -> Result<()> {
    let [a, watcher] = cx.actors().await?;
    let guard = take(a.lock("x").ttl(cx.ttl())).await?;
    let mut watch = watcher.watch("x");
    shows(&mut watch, cx.soon() + SECOND, &[guard.token()]).await?;
    a.set_severed(true);
    shows(&mut watch, cx.after_expiry(), &[]).await?;
    ensure!(!guard.is_held(), "a valid guard's lock is shown as free");
    Ok(())
}

async fn a_watch_names_no_holder_in_an_outage(cx: Context) -> Result<()> {
    let (a, (watcher, proxy)) = (cx.actor().await?, cx.linked().await?);
    let guard = take(a.lock("x")).await?;
    let mut watch = watcher.watch("x");
    shows(&mut watch, cx.soon() + SECOND, &[guard.token()]).await?;
    for fault in [Fault::Silence, Fault::Cut] {
        proxy.apply(fault);
        let state = within(2 * SECOND + cx.slack(), "news of the outage", watch.next()).await?;
        refused(
            Unavailable,
            "a watch in an outage",
            state.context("it ended")?,
        )?;
        proxy.restore();
        shows(&mut watch, Instant::now() + LONG, &[guard.token()]).await?;
    }
    Ok(())
}

async fn a_thousand_idle_watches_make_fifty_round_trips_a_second(cx: Context) -> Result<()> {
    let _turn = heavy_turn().await;
    let (a, (watcher, proxy)) = (cx.actor().await?, cx.linked().await?);
    let held = take_many((0..WAVE).map(|n| a.lock(format!("x{n}")))).await?;
    let mut watches = Vec::from_iter((0..1000).map(|n| watcher.watch(format!("x{n}"))));
    let deadline = Instant::now() + LONG;
    try_join_all(watches.iter_mut().enumerate().map(async |(n, watch)| {
        let token = held.get(n).map(|guard| guard.token());
        shows(watch, deadline, token.as_slice()).await
    }))
    .await?;

    let (before, started) = (proxy.traffic().round_trips, Instant::now());
    sleep(2 * SECOND).await;
    let rate = (proxy.traffic().round_trips - before) as f64 / started.elapsed().as_secs_f64();
    ensure!(rate <= 50.0, "they made {rate:.0} round trips a second");

    // The watcher's own locks go on beside its watches.
    let own = take(watcher.lock("x999")).await?;
    shows(&mut watches[999], cx.soon() + SECOND, &[own.token()]).await?;
    still_holds(&own).await?;
    by(cx.soon(), "a release", own.release()).await??;
    release_many(held).await
}

/// Campaigns with work that never ends, until the receiver of its terms is dropped.
fn stand(lock: Lock) -> mpsc::UnboundedReceiver<Term> {
    let (elected, terms) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let work = |term| {
            _ = elected.send(term);
            std::future::pending()
        };
        lock.campaign_until(elected.closed(), work).await
    });
    terms
}

async fn elected_by(deadline: Instant, terms: &mut mpsc::UnboundedReceiver<Term>) -> Result<Term> {
    let term = by(deadline, "a candidate to be elected", terms.recv()).await?;
    term.context("the campaign ended")
}

async fn a_leader_that_resigns_hands_over(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let mut terms_of_a = stand(a.lock("x"));
    let first = elected_by(cx.soon(), &mut terms_of_a).await?;
    let mut terms_of_b = stand(b.lock("x"));
    b.has_queued(1).await?;
    first.resign();
    let second = elected_by(cx.soon(), &mut terms_of_b).await?;
    succeeds(&second, &first)?;
    a.has_queued(1).await?;
    second.resign();
    succeeds(&*elected_by(cx.soon(), &mut terms_of_a).await?, &second)
}

async fn a_campaign_goes_on_after_an_outage(cx: Context) -> Result<()> {
    let (a, proxy) = cx.linked().await?;
    let mut terms = stand(a.lock("x").ttl(cx.ttl()));
    let first = elected_by(Instant::now() + LONG, &mut terms).await?;
    proxy.apply(Fault::Cut);
    by(cx.after_expiry(), "the term to end", first.lost()).await?;
    proxy.restore();
    let second = elected_by(Instant::now() + LONG, &mut terms).await?;
    succeeds(&second, &first)
}

//! What a crowd and an outage cost the store, by count.

use futures_util::future::join_all;

use crate::Fault;
use crate::kit::*;

cases! {
    a_crowd_that_gives_up_costs_the_store_next_to_nothing: [Scratch],
    a_crowd_is_served_in_arrival_order: [Scratch, Has(Fair)],
    acquires_in_an_outage_stay_in_the_client: [Scratch, With(Link)],
}

const CROWD: usize = 1000;

/// A few for each second that a case can take, and far below [`CROWD`].
const MOST_PROBES: usize = 100;

async fn a_crowd_that_gives_up_costs_the_store_next_to_nothing(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let _turn = heavy_turn().await;
    let (holder, bystander) = (
        take(a.lock("x")).await?,
        take(b.lock("y").ttl(cx.ttl())).await?,
    );
    let _patient: Vec<_> = (0..MAX_WAITING_IN_STORE)
        .map(|_| Waiter::start(b.lock("x")))
        .collect();
    b.has_queued(MAX_WAITING_IN_STORE).await?;
    let crowd = (0..CROWD).map(|_| b.lock("x").wait(cx.ttl() / 4).acquire());
    for outcome in join_all(crowd).await {
        refused(TimedOut, "a wait behind a holder", outcome)?;
    }
    let (claims, releases) = (b.seen().told_to_wait.len(), b.seen().releases);
    ensure!(
        claims == MAX_WAITING_IN_STORE && releases <= MOST_PROBES,
        "the store was sent {claims} waiters and {releases} releases"
    );
    still_holds(&bystander).await?;
    still_holds(&holder).await
}

async fn a_crowd_is_served_in_arrival_order(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let (mut holder, mut queue) = (take(a.lock("x")).await?, Vec::new());
    for _ in 0..MAX_WAITING_IN_STORE {
        queue.push(b.enqueue(b.lock("x")).await?);
    }
    queue.extend((0..MAX_WAITING_IN_STORE).map(|_| Waiter::start(b.lock("x"))));
    linger().await;
    // Places in the store come free all at once, and the rest must still not overtake each other.
    for next in queue.split_off(MAX_WAITING_IN_STORE) {
        queue.clear();
        let previous = holder.hold();
        holder.release().await?;
        holder = next.granted_by(cx.after_expiry()).await?;
        succeeds(&holder, &previous)?;
    }
    Ok(())
}

async fn acquires_in_an_outage_stay_in_the_client(cx: Context) -> Result<()> {
    let (a, proxy) = cx.linked_and_warm().await?;
    let held = take(a.lock("held")).await?;
    let acquire = |number: usize| a.lock(format!("x{number}")).wait(cx.ttl() / 4).acquire();
    let acquires_before = a.seen().acquires;
    proxy.apply(Fault::Cut);
    refused(Unavailable, "the first wait", acquire(CROWD).await)?;
    for outcome in join_all((0..CROWD).map(acquire)).await {
        refused(Unavailable, "a wait in an outage", outcome)?;
    }
    proxy.restore();
    let sent = a.seen().acquires - acquires_before;
    // Only one server of a sharded store may be down, so each acquire gets one try there.
    let first_tries = if cx.limits().sharded { CROWD } else { 0 };
    ensure!(
        sent <= first_tries + MOST_PROBES,
        "{sent} acquires were sent"
    );
    still_holds(&held).await?;
    within(LONG, "the releases", a.shutdown()).await??;
    let releases = a.seen().releases;
    ensure!(releases <= 2 * MOST_PROBES, "{releases} releases were sent");
    Ok(())
}

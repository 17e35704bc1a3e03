//! What locks cost the store and the client, where that can be counted.

use tokio::runtime::Handle;

use crate::Direction::Replies;
use crate::Fault;
use crate::kit::*;

cases! {
    a_thousand_idle_waiters_make_fifty_round_trips_a_second: [With(Link), Has(Fair)],
    waits_on_a_thousand_names_leave_nothing_behind: [Scratch],
    abandoned_names_are_cleared_away: [With(StoredItems)],
    connections_have_a_cap: [With(Link)],
    an_uncontended_acquire_and_release_await_one_round_trip_each: [With(Link), Has(Fair), Has(OneStore)],
    a_release_does_not_send_every_waiter_to_the_store: [Has(Fair)],
}

/// Far below the number of locks, and far above what any pool needs.
const MOST_CONNECTIONS: u64 = 64;

/// Queues the locks a few dozen at a time.
async fn enqueue_many(actor: &Actor, locks: impl Iterator<Item = Lock>) -> Result<Vec<Waiter>> {
    let (before, mut waiters) = (actor.seen().told_to_wait.len(), Vec::new());
    for lock in locks {
        waiters.push(Waiter::start(lock));
        if waiters.len() % WAVE == 0 {
            actor.has_queued(before + waiters.len()).await?;
        }
    }
    actor.has_queued(before + waiters.len()).await?;
    Ok(waiters)
}

/// The middle figure, which background traffic and a stalled thread do not move.
fn median(mut figures: Vec<u128>) -> u128 {
    figures.sort_unstable();
    figures[figures.len() / 2]
}

async fn a_thousand_idle_waiters_make_fifty_round_trips_a_second(cx: Context) -> Result<()> {
    let turn = heavy_turn().await;
    let (a, (b, proxy)) = (cx.actor().await?, cx.linked().await?);
    let _guards = take_many((0..WAVE).map(|n| a.lock(format!("x{n}")))).await?;
    let mut waiters = enqueue_many(&b, (0..1000).map(|n| b.lock(format!("x{}", n % WAVE)))).await?;
    drop(turn);
    sleep(cx.slack()).await;
    let (before, started) = (proxy.traffic().round_trips, Instant::now());
    // Each waiter renews its place once in this time.
    sleep(LONG / 3).await;
    let rate = (proxy.traffic().round_trips - before) as f64 / started.elapsed().as_secs_f64();
    ensure!(rate <= 50.0, "they made {rate:.0} round trips a second");
    waiters.iter_mut().try_for_each(Waiter::still_waits)?;
    let _turn = heavy_turn().await;
    while !waiters.is_empty() {
        waiters.truncate(waiters.len().saturating_sub(WAVE));
        cycle(b.lock("pace")).await?;
    }
    Ok(())
}

async fn waits_on_a_thousand_names_leave_nothing_behind(cx: Context) -> Result<()> {
    let turn = heavy_turn().await;
    let [a, b] = cx.actors().await?;
    let tasks = || Handle::current().metrics().num_alive_tasks() as u64;
    let most_tasks = tasks() + MOST_CONNECTIONS;
    let locks = |actor: &Actor, fate: &str| -> Vec<_> {
        (0..334).map(|n| actor.lock(format!("{fate}{n}"))).collect()
    };
    let kept = take_many(locks(&a, "late").into_iter().chain(locks(&a, "cancelled"))).await?;
    let handed_over = take_many(locks(&a, "granted").into_iter()).await?;
    let late = enqueue_many(
        &b,
        locks(&b, "late")
            .into_iter()
            .map(|lock| lock.wait(2 * cx.ttl())),
    )
    .await?;
    let granted = enqueue_many(&b, locks(&b, "granted").into_iter()).await?;
    drop(enqueue_many(&b, locks(&b, "cancelled").into_iter()).await?);
    release_many(handed_over).await?;
    let deadline = Instant::now() + LONG;
    release_many(try_join_all(granted.into_iter().map(|it| it.granted_by(deadline))).await?)
        .await?;
    for mut waiter in late {
        // Hundreds end together, and a store that takes over a second for one is rightly unavailable.
        let outcome = waiter.outcome().await;
        if !outcome.as_ref().is_err_and(|it| it.kind() == Unavailable) {
            refused(TimedOut, "a wait behind a holder", outcome)?;
        }
    }
    release_many(kept).await?;
    drop(turn);
    within(
        LONG,
        "the waits' tasks to end",
        until(|| tasks() <= most_tasks),
    )
    .await?;
    if cx.fixture().offers(crate::Hook::StoredItems) {
        empties(&cx, &a).await?;
    }
    Ok(())
}

async fn abandoned_names_are_cleared_away(cx: Context) -> Result<()> {
    let (store, bystander) = (cx.bare().await?, cx.actor().await?);
    for wave in 0..4 {
        let claims: Vec<_> = (0..25)
            .map(|n| Bare::claim(&format!("x{wave}-{n}"), cx.ttl()))
            .collect::<Result<_>>()?;
        try_join_all(claims.iter().map(|claim| store.granted(claim))).await?;
    }
    let _seen_to_count = take(bystander.lock("held")).await?;
    ensure!(
        cx.fixture().stored_items(cx.namespace()).await? > 0,
        "the fixture sees no stored data"
    );
    sleep(cx.ttl()).await;
    empties(&cx, &bystander).await
}

/// Waits for the namespace to hold next to nothing. A store may tidy up only while it is in use.
async fn empties(cx: &Context, bystander: &Actor) -> Result<()> {
    let deadline = Instant::now() + 3 * LONG;
    loop {
        cycle(bystander.lock("other")).await?;
        match cx.fixture().stored_items(cx.namespace()).await? {
            ..=10 => return Ok(()),
            left => ensure!(Instant::now() < deadline, "{left} items stay in the store"),
        }
        sleep(Duration::from_secs(1)).await;
    }
}

async fn connections_have_a_cap(cx: Context) -> Result<()> {
    let _turn = heavy_turn().await;
    let (a, proxy) = cx.linked().await?;
    // Leases differ too, as a store might keep a connection for each.
    let locks = || {
        (0..200).map(|n| {
            a.lock(format!("x{n}"))
                .ttl(LONG + Duration::from_millis(100 * n))
        })
    };
    let guards = take_many(locks()).await?;
    let _waiters = enqueue_many(&a, locks()).await?;
    linger().await;
    let open = proxy.traffic().open_connections;
    ensure!(
        open <= MOST_CONNECTIONS,
        "200 holds and 200 waits keep {open} connections open"
    );
    release_many(guards).await
}

/// Counts by making each round trip slow, so that those which nobody awaits are left out.
async fn an_uncontended_acquire_and_release_await_one_round_trip_each(cx: Context) -> Result<()> {
    const TRIP: Duration = Duration::from_millis(400);
    let (a, proxy) = cx.linked().await?;
    cycle(a.lock("x")).await?;
    proxy.apply(Fault::Delay(Replies, TRIP));
    let trips_since = |start: Instant| start.elapsed().as_millis() / TRIP.as_millis();
    let (mut acquires, mut releases) = (Vec::new(), Vec::new());
    for _ in 0..5 {
        let start = Instant::now();
        let guard = a.lock("x").acquire().await?;
        acquires.push(trips_since(start));
        let start = Instant::now();
        guard.release().await?;
        releases.push(trips_since(start));
    }
    let counts = format!("acquires awaited {acquires:?} round trips, and releases {releases:?}");
    ensure!(median(acquires) == 1 && median(releases) == 1, counts);
    Ok(())
}

async fn a_release_does_not_send_every_waiter_to_the_store(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let (mut holder, mut queue) = (take(a.lock("x")).await?, Vec::new());
    for _ in 0..20 {
        queue.push(b.enqueue(b.lock("x")).await?);
    }
    let mut sent = Vec::new();
    for next in queue.drain(..5) {
        let before = b.seen().acquires;
        holder.release().await?;
        holder = next.granted_by(cx.soon()).await?;
        linger().await;
        sent.push((b.seen().acquires - before) as u128);
    }
    ensure!(
        median(sent.clone()) <= 3,
        "releases sent {sent:?} of 20 waiters to the store"
    );
    Ok(())
}

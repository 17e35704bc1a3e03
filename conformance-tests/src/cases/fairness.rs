//! Claims are granted in arrival order, and those that leave hold nobody up.

use crate::kit::*;

cases! {
    waiters_keep_their_places_for_several_leases: [Has(Fair)],
    waiters_are_granted_in_arrival_order: [Has(Fair)],
    a_try_does_not_jump_the_queue: [Has(Fair)],
    waiters_that_gave_up_hold_nobody_up,
    a_waiter_moves_up_behind_an_expiring_holder: [Has(Fair)],
}

async fn waiters_keep_their_places_for_several_leases(cx: Context) -> Result<()> {
    served_in_order(&cx, &[cx.ttl(), LONG, cx.ttl(), LONG], 2 * cx.ttl()).await
}

async fn waiters_are_granted_in_arrival_order(cx: Context) -> Result<()> {
    served_in_order(&cx, &[LONG; 12], Duration::ZERO).await
}

async fn served_in_order(cx: &Context, ttls: &[Duration], pause: Duration) -> Result<()> {
    let actors: [_; 3] = cx.actors().await?;
    let mut holder = take(actors[0].lock("x")).await?;
    let mut queue = std::collections::VecDeque::new();
    for (actor, &ttl) in actors.iter().cycle().skip(1).zip(ttls) {
        queue.push_back(actor.enqueue(actor.lock("x").ttl(ttl)).await?);
    }
    sleep(pause).await;
    while let Some(next) = queue.pop_front() {
        let previous = holder.hold();
        holder.release().await?;
        let granted = next.granted_by(cx.soon()).await;
        queue.iter_mut().try_for_each(Waiter::still_waits)?;
        holder = granted?;
        succeeds(&holder, &previous)?;
    }
    Ok(())
}

async fn a_try_does_not_jump_the_queue(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let guard = take(a.lock("x")).await?;
    let _waiter = b.enqueue(b.lock("x")).await?;
    // However slow the waiter is to come for the lock, it is the waiter's.
    b.set_severed(true);
    guard.release().await?;
    let outcome = busy(a.lock("x")).await;
    b.set_severed(false);
    outcome
}

async fn waiters_that_gave_up_hold_nobody_up(cx: Context) -> Result<()> {
    let [a, b, c] = cx.actors().await?;
    let guard = take(a.lock("x")).await?;
    let start = |lock: Lock| {
        (0..10)
            .map(|_| Waiter::start(lock.clone()))
            .collect::<Vec<_>>()
    };
    let (cancelled, timing_out) = (start(b.lock("x")), start(b.lock("x").wait(cx.ttl())));
    b.has_queued(20).await?;
    let mut last = c.enqueue(c.lock("x")).await?;
    drop(cancelled);
    for mut waiter in timing_out {
        refused(TimedOut, "a wait behind a holder", waiter.outcome().await)?;
    }
    linger().await;
    last.still_waits()?;
    guard.release().await?;
    last.granted_by(cx.soon()).await.map(drop)
}

async fn a_waiter_moves_up_behind_an_expiring_holder(cx: Context) -> Result<()> {
    let [a, b, c] = cx.actors().await?;
    let first = take(a.lock("x")).await?;
    let second = b.enqueue(b.lock("x").ttl(cx.ttl())).await?;
    let third = c.enqueue(c.lock("x")).await?;
    first.release().await?;
    let second = second.granted_by(cx.soon()).await?;
    // The last waiter was told of a holder with a long lease, and now has one with a short lease.
    b.set_severed(true);
    let third = third.granted_by(cx.after_expiry()).await?;
    b.set_severed(false);
    succeeds(&third, &second)
}

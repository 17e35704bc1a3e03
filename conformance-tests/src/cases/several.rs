//! Several names at once.

use crate::kit::*;

cases! {
    names_are_taken_all_or_none,
    names_share_one_deadline,
    names_taken_early_are_kept_during_a_long_wait,
    names_in_any_order_do_not_deadlock,
    names_are_lost_as_soon_as_one_is: [Has(Inspect), Has(Evict)],
}

async fn names_are_taken_all_or_none(cx: Context) -> Result<()> {
    let ([a, b], names) = (cx.actors().await?, ["z", "x", "y"]);
    for taken in names {
        let blocker = take(b.lock(taken)).await?;
        busy(a.lock_all(names)).await?;
        cycle(b.lock_all(names.into_iter().filter(|name| *name != taken))).await?;
        blocker.release().await?;
    }
    let guard = take(a.lock_all(names)).await?;
    ensure!(
        guard.tokens().map(|(name, _)| name).eq(names),
        "the guard is {guard:?}"
    );
    try_join_all(names.map(|name| busy(b.lock(name)))).await?;
    guard.release().await?;
    cycle(b.lock_all(names)).await.map(drop)
}

async fn names_share_one_deadline(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let (first, _second) = (take(b.lock("x")).await?, take(b.lock("y")).await?);
    // Long enough that a wait which began again at the second name would overrun the slack.
    let wait = cx.ttl() + 2 * cx.slack();
    let deadline = cx.soon() + wait;
    let mut waiter = a.enqueue(a.lock_all(["x", "y"]).wait(wait)).await?;
    sleep(2 * cx.slack()).await;
    first.release().await?;
    let ended = by(deadline, "the wait to end", waiter.outcome()).await?;
    refused(TimedOut, "a wait for a name that stays busy", ended)?;
    take_by(cx.soon(), b.lock("x")).await.map(drop)
}

async fn names_taken_early_are_kept_during_a_long_wait(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let blocker = take(b.lock("y")).await?;
    let waiter = a.enqueue(a.lock_all(["x", "y"]).lease(cx.ttl())).await?;
    sleep(2 * cx.ttl()).await;
    let released = Instant::now();
    blocker.release().await?;
    let both = waiter.granted_by(cx.soon()).await?;
    succeeds(&*take_by(cx.after_expiry(), b.lock("x")).await?, &both)?;
    not_before(released, cx.ttl())
}

async fn names_in_any_order_do_not_deadlock(cx: Context) -> Result<()> {
    let actors: [_; 3] = cx.actors().await?;
    let take_turns = async |(actor, names): (&Actor, [&str; 3])| {
        for _ in 0..5 {
            actor.lock_all(names).acquire().await?.release().await?;
        }
        anyhow::Ok(())
    };
    let orders = [["x", "y", "z"], ["z", "y", "x"], ["y", "z", "x"]];
    within(
        LONG,
        "every turn",
        try_join_all(actors.iter().zip(orders).map(take_turns)),
    )
    .await?
    .map(drop)
}

async fn names_are_lost_as_soon_as_one_is(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let guard = take(a.lock_all(["x", "y", "z"]).ttl(cx.ttl())).await?;
    b.force_release("y", None).await?;
    let error = by(cx.soon() + cx.ttl() / 3, "the loss signal", guard.lost()).await?;
    ensure!(error.name() == Some("y"), "the signal was: {error}");
    refused(Lost, "releasing after a loss", guard.release().await)?;
    take_by(cx.soon(), b.lock_all(["x", "y", "z"]))
        .await
        .map(drop)
}

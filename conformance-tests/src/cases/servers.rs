//! Things that happen to the servers.

use super::exclusion::contend;
use crate::kit::*;

cases! {
    an_erased_claim_is_lost_and_not_recreated: [With(Erase)],
    clients_carry_on_without_caches_or_history: [With(DropCaches)],
    clients_carry_on_after_a_restart: [With(Restart)],
    clients_carry_on_after_the_leader_is_killed: [With(KillLeader)],
    clients_carry_on_after_the_leader_is_cut_off: [With(IsolateLeader)],
    a_holder_is_told_when_the_data_is_lost: [With(LoseData)],
}

/// How long servers may take to elect, and clients to find them. No promise puts a figure on it.
const RECOVERY: Duration = Duration::from_secs(60);

/// Repeats a call for as long as the store is unavailable.
async fn persist<T>(
    call: impl AsyncFn() -> distlock_core::Result<T>,
) -> Result<distlock_core::Result<T>> {
    let answered = async {
        loop {
            match call().await {
                Err(error) if error.kind() == Unavailable => linger().await,
                answer => return answer,
            }
        }
    };
    within(RECOVERY, "the store to serve again", answered).await
}

async fn an_erased_claim_is_lost_and_not_recreated(cx: Context) -> Result<()> {
    let ([a, b], ttl) = (cx.actors().await?, 3 * cx.ttl());
    let erased = take(a.lock("x").ttl(ttl)).await?;
    let waiter = b.enqueue(b.lock("x").ttl(ttl)).await?;
    cx.fixture().erase(cx.namespace(), "x").await?;
    let deadline = cx.soon() + ttl / 3;
    by(deadline, "the holder to hear", erased.lost()).await?;
    let next = waiter.granted_by(deadline).await?;
    succeeds(&next, &erased)?;
    next.release().await?;
    sleep(ttl / 3).await;
    cycle(b.lock("x")).await.map(drop)
}

async fn clients_carry_on_without_caches_or_history(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let guard = take(a.lock("x")).await?;
    let waiter = b.enqueue(b.lock("x")).await?;
    // So that there is history after the waiter's arrival to compact.
    cycle(a.lock("y")).await?;
    cx.fixture().drop_caches().await?;
    still_holds(&guard).await?;
    let previous = guard.hold();
    guard.release().await?;
    succeeds(&*waiter.granted_by(cx.soon()).await?, &previous)
}

async fn clients_carry_on_after_a_restart(cx: Context) -> Result<()> {
    carry_on(&cx, LONG, Duration::ZERO, cx.fixture().restart()).await
}

async fn clients_carry_on_after_the_leader_is_killed(cx: Context) -> Result<()> {
    let kill = cx.fixture().kill_leader(cx.namespace(), "x");
    carry_on(&cx, 2 * cx.ttl(), 3 * cx.ttl(), kill).await
}

async fn clients_carry_on_after_the_leader_is_cut_off(cx: Context) -> Result<()> {
    let isolate = cx.fixture().isolate_leader(cx.namespace(), "x");
    carry_on(&cx, 2 * cx.ttl(), 3 * cx.ttl(), isolate).await
}

/// One client holds through the upset and for `hold_on` more, if it can, while another waits.
async fn carry_on(
    cx: &Context,
    ttl: Duration,
    hold_on: Duration,
    upset: impl Future<Output = Result<()>>,
) -> Result<()> {
    let actors: [_; 2] = cx.actors().await?;
    let [a, b] = &actors;
    let guard = take(a.lock("x").ttl(ttl)).await?;
    let first = guard.hold();
    let holder = async {
        b.has_queued(1).await?;
        upset.await?;
        _ = tokio::time::timeout(hold_on, guard.lost()).await;
        // Whether it has kept the lock is up to the length of the outage.
        drop(guard);
        anyhow::Ok(())
    };
    let is_durable = cx.fixture().keeps_acknowledged_writes();
    let waiter = async {
        let next = persist(async || b.lock("x").ttl(ttl).acquire().await).await??;
        if is_durable {
            succeeds(&next, &first)?;
        }
        Ok(next.token())
    };
    let ((), token) = tokio::try_join!(holder, waiter)?;
    if !is_durable {
        // Until then two servers may each think that they lead, and nothing is promised.
        cx.fixture().heal().await?;
    }
    for actor in &actors {
        let later = persist(async || actor.lock("x").ttl(ttl).acquire().await).await??;
        rises(token.max(first.token()), later.token())?;
    }
    within(
        RECOVERY,
        "the same clients to take turns",
        contend(&actors, "x", 5),
    )
    .await?
}

async fn a_holder_is_told_when_the_data_is_lost(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let guard = take(a.lock("x")).await?;
    cx.fixture().lose_data().await?;
    refused(
        Lost,
        "the next renewal",
        persist(async || guard.renew().await).await?,
    )?;
    let again = persist(async || a.lock("x").acquire().await).await??;
    if cx.fixture().tokens_outlive_the_data() {
        rises(guard.token(), again.token())?;
    }
    still_holds(&again).await
}

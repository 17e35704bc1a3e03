//! Things that happen to the servers.

use distlock_core::backend::Marker;

use super::exclusion::contend;
use crate::kit::*;

cases! {
    an_erased_claim_is_lost_and_not_recreated: [With(Erase)],
    clients_carry_on_without_caches_or_history: [With(DropCaches)],
    clients_carry_on_after_a_restart: [With(Restart)],
    clients_carry_on_after_the_leader_is_killed: [With(KillLeader)],
    clients_carry_on_after_the_leader_is_cut_off: [With(IsolateLeader)],
    a_leader_that_is_cut_off_grants_nothing_twice: [With(IsolateLeader), Has(SafeFailover)],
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
    if !cx.fixture().keeps_acknowledged_writes() {
        return carry_on(&cx, LONG, async |_| cx.fixture().restart().await).await;
    }
    let has_markers = cx.subject.abilities(cx.namespace()).await?.markers;
    // This one turns no client away.
    let marker = Marker::MovedHere { token_base: 0 };
    let restart = async |guard: &Guard| {
        if has_markers {
            cx.store().await?.add_marker(marker).await?;
        }
        // Some stores cap a guard's validity, and none promises a hold through a longer outage.
        let in_time = Instant::now() + guard.valid_for() / 2;
        cx.fixture().restart().await?;
        if Instant::now() < in_time {
            let renewed = persist(async || guard.renew().await).await?;
            renewed.context("the hold did not survive the restart")?;
        } else {
            eprintln!("The restart took most of the guard's validity, so its hold may be lost.");
        }
        if has_markers {
            let connect = async || (cx.subject.connect)(cx.url().to_owned()).await;
            let found = persist(async || connect().await?.marker().await).await??;
            ensure!(found == Some(marker), "the marker is now {found:?}");
        }
        Ok(())
    };
    carry_on(&cx, 2 * RECOVERY, restart).await
}

async fn clients_carry_on_after_the_leader_is_killed(cx: Context) -> Result<()> {
    fail_over(&cx, cx.fixture().kill_leader(cx.namespace(), "x")).await
}

async fn clients_carry_on_after_the_leader_is_cut_off(cx: Context) -> Result<()> {
    fail_over(&cx, cx.fixture().isolate_leader(cx.namespace(), "x")).await
}

/// Whether the holder keeps its lock is up to the length of the election.
async fn fail_over(cx: &Context, depose: impl Future<Output = Result<()>>) -> Result<()> {
    let fixture = cx.fixture();
    let upset = async |guard: &Guard| {
        depose.await?;
        let election = Instant::now() + 3 * cx.ttl();
        _ = tokio::time::timeout_at(election, guard.lost()).await;
        if fixture.keeps_exclusion() && !fixture.keeps_acknowledged_writes() {
            // Such a store may grant nothing while a server is missing.
            sleep_until(election).await;
            fixture.heal().await?;
        }
        Ok(())
    };
    carry_on(cx, 2 * cx.ttl(), upset).await
}

/// One client holds through the upset, if it can, while another waits.
async fn carry_on(
    cx: &Context,
    ttl: Duration,
    upset: impl AsyncFnOnce(&Guard) -> Result<()>,
) -> Result<()> {
    let actors: [_; 2] = cx.actors().await?;
    let [a, b] = &actors;
    // A server that has just started may grant nothing yet.
    let guard = persist(async || a.lock("x").ttl(ttl).acquire().await).await??;
    let first = guard.hold();
    let holder = async {
        b.has_queued(1).await?;
        upset(&guard).await?;
        drop(guard);
        anyhow::Ok(())
    };
    let keeps_exclusion = cx.fixture().keeps_exclusion();
    let waiter = async {
        let next = persist(async || b.lock("x").ttl(ttl).acquire().await).await??;
        if keeps_exclusion {
            succeeds(&next, &first)?;
        }
        Ok(next.token())
    };
    let ((), token) = tokio::try_join!(holder, waiter)?;
    if !keeps_exclusion {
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

/// Asks a leader that does not yet know that it is cut off, and then whoever has replaced it.
async fn a_leader_that_is_cut_off_grants_nothing_twice(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let warm = persist(async || a.lock("x").acquire().await).await??;
    warm.release().await?;
    cx.fixture().isolate_leader(cx.namespace(), "x").await?;
    // With a fixed lease, no renewal tells the holder that its grant was forgotten.
    let asking = a.lock("x").lease(LONG).try_acquire();
    let (early, ()) = tokio::join!(asking, sleep(3 * cx.ttl()));
    let early = match early {
        Err(error) if error.kind() == Unavailable => return Ok(()),
        early => early?,
    };
    cx.fixture().heal().await?;
    let b = cx.actor().await?;
    match (
        early,
        persist(async || b.lock("x").try_acquire().await).await??,
    ) {
        (Some(early), Some(late)) => succeeds(&late, &early),
        _ => Ok(()),
    }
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

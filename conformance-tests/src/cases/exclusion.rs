//! Guards that conflict are never valid together.

use std::cell::RefCell;

use distlock_core::{Client, Hold, Watchdog};

use crate::kit::*;

cases! {
    a_holder_shuts_out_other_clients,
    tasks_on_one_client_shut_each_other_out,
    futures_joined_in_one_task_shut_each_other_out,
    a_guard_works_on_another_thread,
    no_try_wins_against_a_holder,
    contenders_hold_one_at_a_time,
    a_race_for_a_new_name_has_one_winner: [Scratch, Alone],
}

async fn a_holder_shuts_out_other_clients(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let first = take(a.lock("x")).await?;
    busy(b.lock("x")).await?;
    take(b.lock("y")).await?.release().await?;
    let hold = first.hold();
    first.release().await?;
    succeeds(&*take(b.lock("x")).await?, &hold)
}

async fn tasks_on_one_client_shut_each_other_out(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let guard = take(a.lock("x")).await?;
    tokio::spawn(busy(a.lock("x"))).await??;
    let mut waiter = a.enqueue(a.lock("x")).await?;
    linger().await;
    waiter.still_waits()?;
    guard.release().await?;
    waiter.granted_by(cx.soon()).await.map(drop)
}

async fn futures_joined_in_one_task_shut_each_other_out(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let guards = try_join_all((0..4).map(|_| a.lock("x").try_acquire())).await?;
    let winners = guards.iter().flatten().count();
    ensure!(
        winners == 1,
        "{winners} of four joined futures hold the lock"
    );
    Ok(())
}

async fn a_guard_works_on_another_thread(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let (guard, other) = (take(a.lock("x")).await?, b.lock("x"));
    let on_another_runtime = move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(async {
            still_holds(&guard).await?;
            busy(other).await?;
            anyhow::Ok(guard.release().await?)
        })
    };
    tokio::task::spawn_blocking(on_another_runtime).await??;
    take(b.lock("x")).await.map(drop)
}

async fn no_try_wins_against_a_holder(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let guard = take(a.lock("x")).await?;
    for _ in 0..100 {
        busy(b.lock("x")).await?;
    }
    guard.release().await?;
    // None of the tries may have left a claim behind.
    take(a.lock("x")).await.map(drop)
}

async fn contenders_hold_one_at_a_time(cx: Context) -> Result<()> {
    let actors: [_; 4] = cx.actors().await?;
    within(LONG, "forty turns", contend(&actors, "x", 10)).await?
}

/// Has each client take its turns, and checks every grant against the one before.
pub(super) async fn contend(actors: &[Actor], name: &str, turns: usize) -> Result<()> {
    let latest = RefCell::new(None::<Hold>);
    let take_turns = async |actor: &Actor| {
        for _ in 0..turns {
            let guard = actor.lock(name).acquire().await?;
            if let Some(previous) = latest.replace(Some(guard.hold())) {
                succeeds(&guard, &previous)?;
            }
            sleep(Duration::from_millis(2)).await;
            guard.release().await?;
        }
        anyhow::Ok(())
    };
    try_join_all(actors.iter().map(take_turns)).await.map(drop)
}

async fn a_race_for_a_new_name_has_one_winner(cx: Context) -> Result<()> {
    let connect = async |_| {
        let builder = Client::builder(cx.store().await?).watchdog(Watchdog::CallerRuntime);
        anyhow::Ok(cx.adopt(builder.build()?))
    };
    let clients = try_join_all((0..32).map(connect)).await?;
    // The first race is for an empty namespace, too.
    for race in 0..200 {
        let tries = clients
            .iter()
            .map(|client| client.lock(format!("x{race}")).try_acquire());
        let mut winners: Vec<_> = try_join_all(tries).await?.into_iter().flatten().collect();
        ensure!(
            winners.len() == 1,
            "race {race} had {} winners",
            winners.len()
        );
        winners.remove(0).release().await?;
    }
    Ok(())
}

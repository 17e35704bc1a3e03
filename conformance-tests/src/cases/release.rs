//! However a holder or a waiter goes, its claim goes too.

use std::future::pending;

use distlock_core::{CheckedRunError, RunError};

use crate::kit::*;

cases! {
    a_dropped_guard_frees_the_lock,
    a_panic_frees_the_lock,
    an_aborted_task_frees_the_lock,
    a_guard_dropped_outside_any_runtime_frees_the_lock,
    an_acquire_cancelled_at_any_point_leaves_nothing,
    shutdown_ends_holds_and_waits,
    run_returns_the_value_and_frees_the_lock,
    run_stops_its_work_when_the_lock_is_lost,
    run_checked_gives_the_value_with_a_loss_that_the_release_finds: [Has(Inspect), Has(Evict)],
}

/// Holds, lets `lose` do away with the guard, and expects the lock to come free at once.
async fn frees(cx: Context, lose: impl AsyncFnOnce(Guard) -> Result<()>) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let guard = take(a.lock("x")).await?;
    let hold = guard.hold();
    let waiter = b.enqueue(b.lock("x")).await?;
    lose(guard).await?;
    succeeds(&*waiter.granted_by(cx.soon()).await?, &hold)
}

async fn a_dropped_guard_frees_the_lock(cx: Context) -> Result<()> {
    frees(cx, async |_guard| Ok(())).await
}

async fn a_panic_frees_the_lock(cx: Context) -> Result<()> {
    frees(cx, async |guard| {
        let task = tokio::spawn(async move {
            let _guard = guard;
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new(()))
        });
        ensure!(
            task.await.is_err_and(|ended| ended.is_panic()),
            "the task did not panic"
        );
        Ok(())
    })
    .await
}

async fn an_aborted_task_frees_the_lock(cx: Context) -> Result<()> {
    frees(cx, async |guard| {
        let task = tokio::spawn(async move {
            let _guard = guard;
            pending::<()>().await;
        });
        tokio::task::yield_now().await;
        task.abort();
        Ok(())
    })
    .await
}

async fn a_guard_dropped_outside_any_runtime_frees_the_lock(cx: Context) -> Result<()> {
    frees(cx, async |guard| {
        let (done, dropped) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || {
            drop(guard);
            done.send(())
        });
        dropped.await.context("dropping the guard panicked")
    })
    .await
}

async fn an_acquire_cancelled_at_any_point_leaves_nothing(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    for polls in 1..=8 {
        let name = format!("x{polls}");
        drop(cancel_after(polls, a.lock(&name).ttl(cx.ttl()).acquire()).await);
        // An acquire may arrive after its own release, and then has to expire.
        take_by(cx.after_expiry(), b.lock(&name))
            .await?
            .release()
            .await?;
    }
    sleep(cx.ttl() / 2).await;
    let renewals = a.seen().renewals;
    sleep(cx.ttl() / 2).await;
    ensure!(
        a.seen().renewals == renewals,
        "a cancelled acquire is being renewed"
    );
    for polls in 1..=8 {
        take_by(cx.soon(), b.lock(format!("x{polls}")))
            .await
            .map(drop)?;
    }
    Ok(())
}

async fn shutdown_ends_holds_and_waits(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let (held, blocker) = (take(a.lock("held")).await?, take(b.lock("awaited")).await?);
    let mut waiter = a.enqueue(a.lock("awaited")).await?;
    a.shutdown().await?;
    succeeds(&*take(b.lock("held")).await?, &held)?;
    refused(Lost, "a wait across a shutdown", waiter.outcome().await)?;
    ensure!(
        a.lock("new").try_acquire().await.is_err(),
        "a client took a lock after shutdown"
    );
    blocker.release().await?;
    take_by(cx.soon(), b.lock("awaited")).await.map(drop)
}

async fn run_returns_the_value_and_frees_the_lock(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let work = async |hold| busy(b.lock("x")).await.map(|()| hold);
    let hold = a.lock("x").run(work).await??;
    let next = take(b.lock("x")).await?;
    succeeds(&next, &hold)?;
    let blocked = a.lock("x").wait(Duration::ZERO).run(async |_| ()).await;
    ensure!(
        matches!(blocked, Err(RunError::NotAcquired(_))),
        "behind a holder, run gave {blocked:?}"
    );
    Ok(())
}

async fn run_stops_its_work_when_the_lock_is_lost(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let run = a.lock("x").lease(cx.ttl()).run(|_| pending::<()>());
    let ended = by(
        cx.after_expiry() + cx.slack(),
        "the work to be stopped",
        run,
    )
    .await?;
    ensure!(
        matches!(ended, Err(RunError::Interrupted(_))),
        "past its lease, run gave {ended:?}"
    );
    Ok(())
}

async fn run_checked_gives_the_value_with_a_loss_that_the_release_finds(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    ensure!(
        a.lock("x").run_checked(async |_| 7).await? == 7,
        "the value changed"
    );
    let evict = async |_| {
        b.force_release("x", None)
            .await
            .map(|removed| removed.len())
    };
    let ended = a.lock("x").run_checked(evict).await;
    ensure!(
        matches!(ended, Err(CheckedRunError::Lost { value: Ok(1), .. })),
        "after a forced release, run_checked gave {ended:?}"
    );
    ensure!(a.lock("x").run(evict).await?? == 1, "run hid the value");
    Ok(())
}

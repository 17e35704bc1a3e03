//! Named locks, and queues longer than the head that is read of them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::{Context, Fixture, Target};
use distlock_core::backend::{Acquired, Claim, Release};
use distlock_core::{Client, Mode};
use distlock_mysql::MySqlStore;
use distlock_testbed::Testbed;
use futures_util::future::try_join_all;
use tokio::time::timeout;

use crate::{claim, sql};

pub(crate) fn cases(target: Target<Testbed>) -> Target<Testbed> {
    target
        .case(
            "waking::a_named_lock_is_held_until_the_guard_is_dropped",
            a_named_lock_is_held_until_the_guard_is_dropped,
        )
        .case(
            "waking::a_ticket_keeps_no_named_lock",
            a_ticket_keeps_no_named_lock,
        )
        .case(
            "waking::a_writer_past_the_head_keeps_later_readers_out",
            a_writer_past_the_head_keeps_later_readers_out,
        )
        .case(
            "waking::a_waiter_far_back_polls_seldom_on_one_connection",
            a_waiter_far_back_polls_seldom_on_one_connection,
        )
        .case(
            "waking::only_the_first_waiters_open_a_second_connection",
            only_the_first_waiters_open_a_second_connection,
        )
}

async fn a_named_lock_is_held_until_the_guard_is_dropped(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let client = cx.client().await?;
    let guard = client.lock("x").acquire().await?;
    let named_lock = format!("'dlock:{}'", client.status("x").await?.holders[0].id);
    assert_eq!(
        sql(&testbed, &format!("SELECT IS_FREE_LOCK({named_lock})")).await?,
        "0"
    );
    // The watchdog's connection sends this release, and the named lock is on another.
    drop(guard);
    assert_eq!(
        sql(&testbed, &format!("SELECT GET_LOCK({named_lock}, 20)")).await?,
        "1"
    );
    Ok(())
}

async fn a_ticket_keeps_no_named_lock(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let client = cx.client().await?;
    let guard = client
        .lock("x")
        .lease(Duration::from_secs(60))
        .acquire()
        .await?;
    let ticket = guard.into_ticket().await?;
    let named_lock = format!("'dlock:{}'", client.status("x").await?.holders[0].id);
    assert_eq!(
        sql(&testbed, &format!("SELECT GET_LOCK({named_lock}, 20)")).await?,
        "1"
    );
    Ok(client.release_ticket(&ticket).await?)
}

async fn a_writer_past_the_head_keeps_later_readers_out(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let store = cx.store().await?;
    let modes = [
        [Mode::Shared; 60].as_slice(),
        &[Mode::Exclusive],
        &[Mode::Shared; 60],
    ]
    .concat();
    let claims = modes.iter().map(|&mode| claim("x", mode));
    let claims: Vec<Claim> = claims.collect::<Result<_>>()?;
    let expected: Vec<_> = (0..claims.len()).map(|place| place < 60).collect();
    for _first_then_resent in 0..2 {
        let answers = try_join_all(claims.iter().map(|claim| store.acquire(claim)));
        let answers = timeout(Duration::from_secs(20), answers).await??;
        assert!(
            !answers
                .iter()
                .any(|answer| matches!(answer, Acquired::Busy))
        );
        let granted = answers
            .iter()
            .map(|answer| matches!(answer, Acquired::Granted(_)));
        assert_eq!(granted.collect::<Vec<_>>(), expected);
    }
    Ok(())
}

async fn a_waiter_far_back_polls_seldom_on_one_connection(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let store = cx.store().await?;
    let ahead = (0..100).map(|_| claim("x", Mode::Exclusive));
    let ahead: Vec<Claim> = ahead.collect::<Result<_>>()?;
    try_join_all(ahead.iter().map(|claim| store.acquire(claim))).await?;

    let link = testbed.link(cx.namespace()).await?;
    let client = Client::new(MySqlStore::connect(&link.url.parse()?).await?)?;
    let before = link.proxy.traffic();
    let mut waiter = std::pin::pin!(client.lock("x").acquire());
    let queued = timeout(Duration::from_secs(3), &mut waiter).await;
    assert!(queued.is_err(), "it did not wait: {queued:?}");
    let after = link.proxy.traffic();
    // The next waiter makes over 60.
    let round_trips = after.round_trips - before.round_trips;
    assert!(round_trips <= 20, "{round_trips} round trips");
    assert_eq!(after.connections, before.connections);

    let releases: Vec<_> = (ahead.into_iter())
        .map(|claim| Release::new(claim, Duration::ZERO))
        .collect();
    try_join_all(releases.iter().map(|release| store.release(release))).await?;
    // It renews its place only after ten seconds, so it is a poll that wakes it.
    Ok(timeout(Duration::from_secs(5), waiter)
        .await??
        .release()
        .await?)
}

async fn only_the_first_waiters_open_a_second_connection(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let store = cx.store().await?;
    for _holder_and_waiters in 0..8 {
        store.acquire(&claim("x", Mode::Exclusive)?).await?;
    }
    let mut waiting = Vec::new();
    for expected in [2, 1] {
        let link = cx.link().await?;
        let waiter = cx.open(&link.url).await?;
        let place = waiter.acquire(&claim("x", Mode::Exclusive)?).await?;
        tokio::time::sleep(Duration::from_millis(500)).await;
        assert_eq!(link.proxy.traffic().connections, expected);
        waiting.push((link, waiter, place));
    }
    // A client that waits again listens from further back.
    store.acquire(&claim("x", Mode::Exclusive)?).await?;
    let (link, waiter, _) = &waiting[1];
    let _place = waiter.acquire(&claim("x", Mode::Exclusive)?).await?;
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(link.proxy.traffic().connections, 2);
    Ok(())
}

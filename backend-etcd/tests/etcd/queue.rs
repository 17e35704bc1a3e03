//! Joining a queue, and following it through a watch.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use distlock_conformance::{Context, Direction, Fault, Fixture as _};
use distlock_core::Mode;
use distlock_core::backend::{Acquired, Release, holders};
use distlock_testbed::Testbed;
use etcd_client::WatchOptions;
use futures_util::future::try_join_all;
use tokio::time::sleep;

use crate::kit::{LONG_LEASE, claim, driver, grant, keys_under, prefix, until_waiters, within};

pub(crate) async fn a_busy_try_writes_nothing(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let store = cx.store().await?;
    for _ in 0..2 {
        grant(&*store, &claim("job", Mode::Permits(2), LONG_LEASE)?).await?;
    }
    let mut etcd = driver(&testbed).await?;
    let everything = WatchOptions::new().with_prefix();
    let mut changes = etcd.watch(prefix(&cx, "job"), Some(everything)).await?;
    assert!(changes.message().await?.is_some_and(|it| it.created()));

    for mode in [
        Mode::Exclusive,
        Mode::Shared,
        Mode::Permits(2),
        Mode::Permits(20),
    ] {
        let claim = claim("job", mode, LONG_LEASE)?.with_queueing(false);
        assert!(matches!(store.acquire(&claim).await?, Acquired::Busy));
    }

    let marker = prefix(&cx, "job") + "marker";
    etcd.put(&marker[..], "", None).await?;
    let first = changes.message().await?.context("the watch ended")?;
    let changed = first.events()[0].kv().context("an event has a key")?;
    assert_eq!(changed.key_str()?, marker);
    Ok(())
}

pub(crate) async fn simultaneous_tries_fill_the_permits_exactly(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let stores = [cx.store().await?, cx.store().await?];
    for (mode, room) in [(Mode::Permits(7), 7), (Mode::Shared, 24)] {
        let name = mode.to_string();
        let try_once = async |number: usize| {
            let claim = claim(&name, mode, LONG_LEASE)?.with_queueing(false);
            anyhow::Ok(stores[number % 2].acquire(&claim).await?)
        };
        let answers = try_join_all((0..24).map(try_once)).await?;
        let tokens = BTreeSet::from_iter(answers.iter().filter_map(|answer| match answer {
            Acquired::Granted(grant) => Some(grant.token),
            _ => None,
        }));
        let status = cx.client().await?.status(&name).await?;
        assert_eq!((tokens.len(), status.holders.len()), (room, room));
        assert_eq!(status.waiters, []);
    }
    Ok(())
}

pub(crate) async fn a_waiter_deleted_with_its_holder_is_not_granted(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let client = cx.client().await?;
    let _holder = client.lock("job").acquire().await?;
    let waiter = tokio::spawn(client.lock("job").acquire());
    until_waiters(&client, "job", 1).await?;
    let lost_place = client.status("job").await?.waiters[0].token;

    testbed.erase(cx.namespace(), "job").await?;
    let guard = within(cx.slack(), waiter).await???;
    assert!(Some(guard.token()) > lost_place);
    guard.renew().await?;
    Ok(())
}

/// The queue stays long enough for claims to join it without reading it.
pub(crate) async fn a_long_queue_follows_the_grant_rule(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    const MODES: [Mode; 4] = [
        Mode::Exclusive,
        Mode::Shared,
        Mode::Permits(2),
        Mode::Permits(9),
    ];
    // Enough that no client has more waiters than it puts in the store.
    let clients = try_join_all((0..4).map(|_| cx.client())).await?;
    let observer = cx.client().await?;
    let mut random = fastrand::Rng::with_seed(2380);
    let mut mode = Mode::Exclusive;
    let mut queue = VecDeque::new();
    for step in 0..200 {
        if step < 150 {
            if random.u8(..4) == 0 {
                mode = MODES[random.usize(..MODES.len())];
            }
            let lock = clients[random.usize(..clients.len())].lock("job");
            let lock = match mode {
                Mode::Shared => lock.shared(),
                Mode::Permits(permits) => lock.permits(permits),
                _ => lock,
            };
            queue.push_back((mode, tokio::spawn(lock.acquire())));
            while claims_on(&observer).await? < queue.len() {}
        }
        if step >= 50 {
            let holding = holders(queue.iter().map(|(mode, _)| *mode));
            if queue.range(holding..).any(|(_, task)| task.is_finished()) {
                bail!("a claim was granted out of turn at step {step}");
            }
            let (_, holder) = queue.remove(random.usize(..holding)).context("a holder")?;
            within(cx.slack(), holder).await???.release().await?;
        }
    }
    Ok(())
}

pub(crate) async fn a_waiter_far_back_sleeps_until_it_is_near(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let (store, link) = (cx.store().await?, cx.link().await?);
    let linked = cx.open(&link.url).await?;
    let release_all =
        async |claims: &[Release]| try_join_all(claims.iter().map(|it| store.release(it))).await;
    // A client that has waited at the front watches the whole lock, and must stop doing so.
    for (name, length, was_at_front) in [("new", 60, false), ("watched", 180, true)] {
        let (mut ahead, mut _front_place) = (Vec::new(), None);
        for position in 0..length {
            let claim = claim(name, Mode::Exclusive, LONG_LEASE)?;
            match was_at_front && position == 1 {
                true => _front_place = Some(linked.acquire(&claim).await?),
                false => drop(store.acquire(&claim).await?),
            }
            ahead.push(Release::new(claim, Duration::ZERO));
        }
        let waiter = claim(name, Mode::Exclusive, LONG_LEASE)?;
        let Acquired::Queued(mut place) = linked.acquire(&waiter).await? else {
            bail!("the last claim did not have to wait");
        };
        let (first, rest) = ahead.split_at(if was_at_front { 40 } else { 0 });
        if let Some(front) = first.get(1) {
            linked.release(front).await?;
        }
        release_all(first).await?;

        let moment = || sleep(Duration::from_millis(10));
        let before = link.proxy.traffic().stopped_replies;
        // The proxy counts a message that nobody asked for only if it holds it back.
        for release in &rest[..40] {
            link.proxy.apply(Fault::Hold(Direction::Replies));
            store.release(release).await?;
            moment().await;
            link.proxy.restore();
            moment().await;
        }
        let heard = link.proxy.traffic().stopped_replies - before;
        assert!(heard < 20, "{name}: {heard} messages during 40 releases");

        release_all(&rest[40..]).await?;
        within(cx.slack(), place.take_wake().context("it cannot be woken")?).await?;
        grant(&*linked, &waiter).await?;
    }
    Ok(())
}

async fn claims_on(client: &distlock_core::Client) -> Result<usize> {
    let status = client.status("job").await?;
    Ok(status.holders.len() + status.waiters.len())
}

pub(crate) async fn a_silent_watch_sends_its_waiter_back(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let link = cx.link().await?;
    let (holder, client) = (cx.client().await?, cx.connect(&link.url).await?);
    let guard = holder.lock("job").acquire().await?;
    let waiter = tokio::spawn(client.lock("job").acquire());
    crate::kit::until_waiters(&holder, "job", 1).await?;

    link.proxy.apply(Fault::SilenceExisting);
    guard.release().await?;
    // Its own refresh would come after 10 s.
    let before_its_refresh = Duration::from_secs(8);
    Ok(within(before_its_refresh, waiter)
        .await???
        .release()
        .await?)
}

pub(crate) async fn quiet_watches_are_kept_and_wake_their_own_waiters(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (holder, client) = (cx.client().await?, cx.client().await?);
    let mut waits = Vec::new();
    for name in ["first", "second"] {
        let guard = holder.lock(name).acquire().await?;
        waits.push((guard, tokio::spawn(client.lock(name).acquire())));
        until_waiters(&holder, name, 1).await?;
    }

    // Longer than a dead stream is kept. A waiter that went back to the store would rewrite its key.
    sleep(Duration::from_millis(3500)).await;
    let keys = keys_under(&testbed, &format!("/{}/", cx.namespace())).await?;
    assert_eq!(Vec::from_iter(keys.iter().map(|key| key.version())), [1; 4]);

    for (guard, waiter) in waits {
        guard.release().await?;
        within(cx.slack(), waiter).await???.release().await?;
    }
    Ok(())
}

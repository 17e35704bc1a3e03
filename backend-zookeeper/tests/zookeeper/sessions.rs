//! Leases on top of sessions, and nodes that a living session must not keep.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use distlock_conformance::{Context, Direction, Fault};
use distlock_core::backend::{Acquired, Claim, Release, Released, Renewal, Wake};
use distlock_core::{DistLock, ErrorKind, Mode, Token};
use distlock_testbed::Testbed;
use tokio::time::{sleep, timeout};

use crate::support::{LONG, PATIENCE, children, claim, driver, lock_path, place, until_children};

const SECOND: Duration = Duration::from_secs(1);

/// Tries again while the store is unavailable, as the client would.
async fn resent(store: &dyn DistLock, claim: &Claim) -> Result<Token> {
    let tries = async {
        loop {
            match place(store, claim).await {
                Ok((token, _)) => return token,
                Err(_) => sleep(SECOND / 20).await,
            }
        }
    };
    timeout(PATIENCE, tries)
        .await
        .context("the store never came back")
}

pub(crate) async fn connections_are_capped_whatever_the_leases(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let link = cx.link().await?;
    let (store, zk) = (cx.open(&link.url).await?, driver(&testbed).await?);
    // Falling, so that no lease can use the session of an earlier one. The last is 3.2 s.
    for step in 0..20 {
        let lease = Duration::from_millis((30_000.0 * 0.89_f64.powi(step)) as u64);
        let claim = claim(&format!("job{step}"), Mode::Exclusive, lease)?;
        resent(&*store, &claim).await?;
        let lock = lock_path(&cx, claim.name());
        let node = children(&zk, &lock).await?.remove(0);
        let record: serde_json::Value =
            serde_json::from_slice(&zk.get_data(&format!("{lock}/{node}")).await?.0)?;
        let session_timeout = if step < 8 {
            lease
        } else {
            cx.limits().least_lease
        };
        assert_eq!(record["lease_ms"], session_timeout.as_millis() as u64);
    }
    assert!(link.proxy.traffic().open_connections <= 9);
    Ok(())
}

pub(crate) async fn a_client_outlives_its_session(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let link = cx.link().await?;
    let (cut_off, other) = (cx.connect(&link.url).await?, cx.client().await?);
    let lost = cut_off.lock("job").ttl(cx.ttl()).acquire().await?;
    link.proxy.apply(Fault::Cut);
    // Nothing but the end of the session can free the lock.
    let between = other.lock("job").wait(PATIENCE).acquire().await?;
    assert!(!lost.is_held());
    assert_eq!(lost.lost().await.kind(), ErrorKind::Lost);
    let token = between.token();
    between.release().await?;

    link.proxy.restore();
    let again = cut_off
        .lock("job")
        .ttl(cx.ttl())
        .wait(PATIENCE)
        .acquire()
        .await?;
    assert!(again.token() > token);
    Ok(again.renew().await?)
}

pub(crate) async fn a_resent_acquire_finds_its_node(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let link = cx.link().await?;
    let (store, zk) = (cx.open(&link.url).await?, driver(&testbed).await?);
    place(&*store, &claim("warm-up", Mode::Exclusive, LONG)?).await?;
    let (claim, lock) = (claim("job", Mode::Exclusive, LONG)?, lock_path(&cx, "job"));

    link.proxy.apply(Fault::Drop(Direction::Replies));
    let (answer, made) = tokio::join!(store.acquire(&claim), async {
        let made = until_children(&zk, &lock, 1).await;
        link.proxy.restore();
        link.proxy.apply(Fault::CloseExisting);
        made
    });
    made?;
    assert_eq!(
        answer.err().map(|it| it.kind()),
        Some(ErrorKind::Unavailable)
    );
    let before = children(&zk, &lock).await?;

    let token = resent(&*store, &claim).await?;
    assert_eq!(children(&zk, &lock).await?, before);
    assert_eq!(
        zk.get_data(&format!("{lock}/{}", before[0])).await?.1.czxid,
        token.get()
    );
    Ok(())
}

pub(crate) async fn an_abandoned_acquire_leaves_no_node(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let link = cx.link().await?;
    let (store, zk) = (cx.open(&link.url).await?, driver(&testbed).await?);
    place(&*store, &claim("warm-up", Mode::Exclusive, LONG)?).await?;
    let (claim, lock) = (claim("job", Mode::Exclusive, LONG)?, lock_path(&cx, "job"));

    link.proxy.apply(Fault::Drop(Direction::Replies));
    tokio::select! {
        answer = store.acquire(&claim) => panic!("a dropped reply arrived: {answer:?}"),
        made = until_children(&zk, &lock, 1) => made?,
    }
    link.proxy.apply(Fault::Cut);
    assert!(
        store
            .release(&Release::new(claim, Duration::ZERO))
            .await
            .is_err()
    );
    link.proxy.restore();
    until_children(&zk, &lock, 0).await?;
    assert_eq!(children(&zk, &lock_path(&cx, "warm-up")).await?.len(), 1);
    Ok(())
}

pub(crate) async fn a_failed_release_is_finished_later(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let link = cx.link().await?;
    let (store, zk) = (cx.open(&link.url).await?, driver(&testbed).await?);
    let month = 30 * 24 * 3600 * SECOND;
    let (kept, left) = (
        claim("kept", Mode::Exclusive, month)?,
        claim("left", Mode::Exclusive, month)?,
    );
    let (_, validity) = place(&*store, &kept).await?;
    assert_eq!(validity, LONG);
    place(&*store, &left).await?;

    link.proxy.apply(Fault::Cut);
    link.proxy.apply(Fault::Drop(Direction::Requests));
    let release = Release::new(left, Duration::ZERO);
    assert!(store.release(&release).await.is_err());
    link.proxy.restore();
    until_children(&zk, &lock_path(&cx, "left"), 0).await?;
    assert_eq!(children(&zk, &lock_path(&cx, "kept")).await?.len(), 1);
    // `Gone` would tell a client whose first try could not connect that it had lost the lock.
    assert_eq!(store.release(&release).await?, Released::Removed);
    Ok(())
}

/// Has a new claim wait, and gives its token and what wakes it.
async fn waiting(store: &dyn DistLock) -> Result<(Token, impl Future<Output = Wake> + use<>)> {
    match store.acquire(&claim("job", Mode::Exclusive, LONG)?).await? {
        Acquired::Queued(place) => {
            Ok((place.token, place.into_wake().context("nothing wakes it")?))
        }
        other => bail!("a claim that should wait got {other:?}"),
    }
}

pub(crate) async fn the_second_in_line_holds_without_a_request(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let (link, holder) = (cx.link().await?, claim("job", Mode::Exclusive, LONG)?);
    let (holders, waiters) = (cx.store().await?, cx.open(&link.url).await?);
    place(&*holders, &holder).await?;
    let (token, wake) = waiting(&*waiters).await?;

    link.proxy.apply(Fault::Hold(Direction::Requests));
    holders
        .release(&Release::new(holder, Duration::ZERO))
        .await?;
    assert_eq!(timeout(PATIENCE, wake).await?, Wake::Granted(token));
    link.proxy.restore();
    Ok(())
}

pub(crate) async fn the_second_in_line_does_not_hold_once_its_node_is_gone(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (store, zk, lock) = (
        cx.store().await?,
        driver(&testbed).await?,
        lock_path(&cx, "job"),
    );
    place(&*store, &claim("job", Mode::Exclusive, LONG)?).await?;
    let (_, wake) = waiting(&*store).await?;

    // In one transaction, the waiter's node first, so that it hears of both at once.
    let mut nodes = children(&zk, &lock).await?;
    nodes.sort_by(|a, b| b.rsplit('-').next().cmp(&a.rsplit('-').next()));
    let mut deletions = zk.new_multi_writer();
    for node in nodes {
        deletions.add_delete(&format!("{lock}/{node}"), None)?;
    }
    deletions.commit().await?;
    assert_eq!(timeout(PATIENCE, wake).await?, Wake::Recheck);
    Ok(())
}

pub(crate) async fn a_waiter_hears_only_of_what_it_waits_for(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let link = cx.link().await?;
    let (store, zk) = (cx.store().await?, driver(&testbed).await?);
    let (first, second) = (
        claim("job", Mode::Exclusive, LONG)?,
        claim("job", Mode::Exclusive, LONG)?,
    );
    place(&*store, &first).await?;
    let (token, _) = place(&*store, &second).await?;
    let waiter = tokio::spawn(cx.connect(&link.url).await?.lock("job").acquire());
    until_children(&zk, &lock_path(&cx, "job"), 3).await?;

    let before = link.proxy.traffic().requests;
    store.release(&Release::new(first, Duration::ZERO)).await?;
    for hold_count in 1..=20 {
        store
            .renew(&Renewal::new(second.clone(), token, hold_count))
            .await?;
        let behind = claim("job", Mode::Exclusive, LONG)?;
        place(&*store, &behind).await?;
        store.release(&Release::new(behind, Duration::ZERO)).await?;
    }
    // The rest of its joining, a ping and a refresh.
    let requests = link.proxy.traffic().requests - before;
    assert!(requests <= 6, "the waiter made {requests} requests");

    store.release(&Release::new(second, Duration::ZERO)).await?;
    timeout(PATIENCE, waiter).await???.release().await?;
    Ok(())
}

pub(crate) async fn validity_allows_for_a_followers_late_report(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let link = cx.link().await?;
    let (store, job) = (
        cx.open(&link.url).await?,
        claim("job", Mode::Exclusive, LONG)?,
    );
    let (_, on_time) = place(&*store, &job).await?;
    assert_eq!(on_time, LONG * 4 / 5 - cx.limits().least_lease / 4);

    // Too short to end the connection, and the leader hears nothing meanwhile.
    let stall = 8 * SECOND;
    link.proxy.apply(Fault::Silence);
    sleep(stall).await;
    link.proxy.restore();
    assert!(place(&*store, &job).await?.1 <= LONG - stall);
    Ok(())
}

/// Needs a server whose sessions last from 4 to 6 seconds.
pub(crate) async fn the_servers_bounds_are_kept(cx: Context, _: Arc<Testbed>) -> Result<()> {
    assert_eq!(cx.limits().least_lease, 4 * SECOND);
    assert_eq!(cx.slack(), 3 * SECOND);
    let store = cx.store().await?;
    for (lease, granted) in [(4, 4), (5, 5), (30, 6), (3600, 6)] {
        let claim = claim(&format!("job{lease}"), Mode::Exclusive, lease * SECOND)?;
        assert_eq!(place(&*store, &claim).await?.1, granted * SECOND);
    }

    let client = cx.client().await?;
    let guard = client.lock("fixed").lease(LONG).acquire().await?;
    assert!(
        timeout(8 * SECOND, guard.lost()).await.is_err(),
        "a fixed lease ended with its session's timeout"
    );
    assert!(client.lock("fixed").try_acquire().await?.is_none());
    Ok(())
}

//! What is done about a server that can lose acknowledged writes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::{Context, Fixture};
use distlock_core::backend::{Acquired, Release, Released, Renewal, Renewed};
use distlock_core::{ErrorKind, Mode};
use distlock_testbed::Testbed;
use redis::InfoDict;
use tokio::time::{Instant, timeout};

use crate::kit::{Admin, FAILOVER, LONG, SOON, claim, fails_as, granted, queue_up, until};

/// On a server that has no replica.
pub(crate) async fn an_unreplicated_grant_is_refused_and_undone(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let url = format!("{}&min_replicas=1", cx.url());
    let (careful, plain) = (cx.connect(&url).await?, cx.client().await?);
    let refused = careful.lock("a").ttl(LONG).wait(cx.slack()).acquire().await;
    assert!(fails_as(ErrorKind::Unavailable, refused).contains("min_replicas"));
    let _guard = plain.lock("a").wait(SOON).acquire().await?;

    let (store, held) = (cx.open(&url).await?, claim("b", Mode::Exclusive, LONG)?);
    let token = granted(cx.store().await?.acquire(&held).await?)?;
    let renewal = Renewal::new(held.clone(), token, 1);
    fails_as(ErrorKind::Unavailable, store.renew(&renewal).await);
    let release = Release::new(held, Duration::ZERO);
    assert_eq!(store.release(&release).await?, Released::Removed);
    Ok(())
}

/// `WAIT` blocks its connection, so two can be blocked at once only if neither is behind the other.
pub(crate) async fn a_grant_that_waits_for_replicas_holds_up_no_renewal(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let admin = Admin::for_key(&testbed, "").await?;
    let store = cx.open(&format!("{}&min_replicas=1", cx.url())).await?;
    let (holder, newcomer) = (
        claim("a", Mode::Exclusive, LONG)?,
        claim("b", Mode::Exclusive, LONG)?,
    );
    let token = granted(cx.store().await?.acquire(&holder).await?)?;
    let renewal = Renewal::new(holder, token, 1);
    let keep_asking = async {
        loop {
            let (acquired, renewed) = tokio::join!(store.acquire(&newcomer), store.renew(&renewal));
            fails_as(ErrorKind::Unavailable, acquired);
            fails_as(ErrorKind::Unavailable, renewed);
        }
    };
    let both_wait = async || {
        let clients: InfoDict = admin.run(&["INFO", "clients"]).await?;
        Ok(clients.get("blocked_clients") == Some(2))
    };
    tokio::select! {
        seen = until("the grant and the renewal wait side by side", SOON, both_wait) => seen,
        never = keep_asking => never,
    }
}

pub(crate) async fn a_deposed_primary_cannot_renew_or_hand_over(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let url = format!("{}&min_replicas=1", cx.url());
    let (a, b) = (cx.connect(&url).await?, cx.connect(&url).await?);
    let renewed = a.lock("renewed").ttl(cx.ttl()).acquire().await?;
    let released = a.lock("handed").ttl(3 * cx.ttl()).acquire().await?;
    let waiter = queue_up(&b, "handed").await?;
    let old_primary = testbed.leader(cx.namespace(), "handed").await?;

    testbed.isolate(old_primary).await?;
    released.release().await?;
    let lost = async {
        timeout(cx.ttl() + cx.slack(), renewed.lost()).await?;
        anyhow::Ok(())
    };
    let handed = async {
        let guard = timeout(FAILOVER, waiter).await???;
        // Had the old primary's word been taken, the new one would not know of this holder.
        let moved = async || Ok(testbed.leader(cx.namespace(), "handed").await? != old_primary);
        until("another server is the primary", cx.slack(), moved).await?;
        let holders = b.status("handed").await?.holders;
        assert_eq!(holders[0].token, Some(guard.token()));
        Ok(())
    };
    tokio::try_join!(lost, handed).map(drop)
}

pub(crate) async fn grants_wait_out_the_restart_grace(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    const GRACE: Duration = Duration::from_secs(4);
    let holder = claim("held", Mode::Exclusive, LONG)?;
    let token = granted(cx.store().await?.acquire(&holder).await?)?;
    let before_restart = Instant::now();
    testbed.restart().await?;

    let for_long = cx.open(&format!("{}&restart_grace=1h", cx.url())).await?;
    for _first_then_one_that_finds_it in 0..2 {
        let once = claim("tried", Mode::Exclusive, LONG)?.with_queueing(false);
        let refused = fails_as(ErrorKind::Unavailable, for_long.acquire(&once).await);
        assert!(refused.contains("restart_grace"));
    }
    let renewed = for_long.renew(&Renewal::new(holder, token, 1)).await?;
    assert_eq!(renewed, Renewed::ValidFor(LONG));

    let briefly = cx
        .connect(&format!("{}&restart_grace=4s", cx.url()))
        .await?;
    let _guard = briefly.lock("awaited").wait(GRACE + SOON).acquire().await?;
    assert!(before_restart.elapsed() >= GRACE);
    Ok(())
}

pub(crate) async fn no_guard_is_valid_for_longer_than_the_restart_grace(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    const GRACE: Duration = Duration::from_secs(3);
    let url = format!("{}&restart_grace=3s", cx.url());
    let (a, b) = (cx.connect(&url).await?, cx.connect(&url).await?);
    let guard = a.lock("a").ttl(LONG).wait(GRACE + SOON).acquire().await?;
    assert!(guard.valid_for() <= GRACE, "granted");
    guard.renew().await?;
    assert!(guard.valid_for() <= GRACE, "renewed");

    let waiter = queue_up(&b, "a").await?;
    guard.release().await?;
    let next = timeout(SOON, waiter).await???;
    assert!(next.valid_for() <= GRACE, "handed over");
    assert!(
        timeout(GRACE, next.lost()).await.is_err(),
        "not renewed in time"
    );
    Ok(())
}

pub(crate) async fn a_ticket_cannot_outlast_the_restart_grace(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    const GRACE: Duration = Duration::from_secs(3);
    let client = cx
        .connect(&format!("{}&restart_grace=3s", cx.url()))
        .await?;
    let lock = || client.lock("a").wait(GRACE + SOON);
    let too_long = lock().lease(LONG).at_least(LONG).acquire().await?;
    let error = too_long.into_ticket().await.unwrap_err();
    assert!(error.to_string().contains("restart_grace"), "{error}");
    assert!(client.status("a").await?.is_free());

    let ticket = lock().lease(GRACE).acquire().await?.into_ticket().await?;
    Ok(client.release_ticket(&ticket).await?)
}

/// On a server that syncs every write. It is killed without the snapshot that a restart takes.
pub(crate) async fn a_synced_log_keeps_a_hold_through_a_crash(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let lease = 10 * LONG;
    let holder = claim("a", Mode::Exclusive, lease)?;
    let token = granted(cx.store().await?.acquire(&holder).await?)?;
    testbed.kill(0).await?;
    testbed.heal().await?;

    let store = cx.store().await?;
    let rival = claim("a", Mode::Exclusive, lease)?.with_queueing(false);
    assert!(matches!(store.acquire(&rival).await?, Acquired::Busy));
    let renewed = store.renew(&Renewal::new(holder, token, 1)).await?;
    assert_eq!(renewed, Renewed::ValidFor(lease));
    Ok(())
}

pub(crate) async fn a_full_server_still_renews_and_releases(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (admin, store) = (Admin::for_key(&testbed, "").await?, cx.store().await?);
    let (holder, newcomer) = (
        claim("a", Mode::Exclusive, LONG)?,
        claim("b", Mode::Exclusive, LONG)?,
    );
    let token = granted(store.acquire(&holder).await?)?;

    admin.exec(&["CONFIG", "SET", "maxmemory", "1"]).await?;
    let acquired = store.acquire(&newcomer).await;
    // Newer servers refuse this connection its subscription.
    let on_a_new_connection = async {
        let store = cx.store().await?;
        let renewed = store.renew(&Renewal::new(holder.clone(), token, 1)).await?;
        let released = store.release(&Release::new(holder, Duration::ZERO)).await?;
        anyhow::Ok((renewed, released))
    };
    let answers = on_a_new_connection.await;
    admin.exec(&["CONFIG", "SET", "maxmemory", "0"]).await?;

    assert!(fails_as(ErrorKind::Unavailable, acquired).contains("OOM"));
    assert_eq!(answers?, (Renewed::ValidFor(LONG), Released::Removed));
    assert!(store.inspect(newcomer.name()).await?.is_free());
    Ok(())
}

pub(crate) async fn unsafe_settings_are_warned_of(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (admin, store) = (Admin::for_key(&testbed, "").await?, cx.store().await?);
    let limit = |bytes, policy| {
        [
            "CONFIG",
            "SET",
            "maxmemory",
            bytes,
            "maxmemory-policy",
            policy,
        ]
    };
    admin.exec(&limit("1gb", "volatile-lru")).await?;
    let evicting = store.warnings().await;
    admin.exec(&limit("0", "noeviction")).await?;
    assert!(evicting?.concat().contains("volatile-lru"));

    let [forgetful] = &store.warnings().await?[..] else {
        panic!("a server with the defaults deserves one warning")
    };
    assert!(forgetful.contains("append-only"));
    for (fsync, skips, warnings) in [
        ("everysec", "no", 1),
        ("always", "yes", 1),
        ("always", "no", 0),
    ] {
        let set = |aof| ["CONFIG", "SET", "appendonly", aof, "appendfsync", fsync];
        admin
            .exec(&["CONFIG", "SET", "no-appendfsync-on-rewrite", skips])
            .await?;
        admin.exec(&set("yes")).await?;
        let found = store.warnings().await;
        admin.exec(&set("no")).await?;
        assert_eq!(found?.len(), warnings, "{fsync}");
    }
    let graceful = cx.open(&format!("{}&restart_grace=30s", cx.url())).await?;
    assert_eq!(graceful.warnings().await?, [""; 0]);
    Ok(())
}

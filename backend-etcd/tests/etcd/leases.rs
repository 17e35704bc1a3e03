//! Claims share leases, and none lives longer or shorter for it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use distlock_conformance::Context;
use distlock_core::Mode;
use distlock_core::backend::{Release, Renewal};
use distlock_testbed::Testbed;
use etcd_client::{LeaseGrantOptions, PutOptions};
use futures_util::future::try_join_all;
use tokio::runtime::Handle;

use crate::kit::{LONG_LEASE, claim, driver, grant, keys_under, prefix};

pub(crate) async fn a_renewal_never_moves_a_key_to_an_earlier_lease(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    // Each store goes on using its first lease of this length for minutes.
    let early = cx.store().await?;
    let late = early
        .for_watchdog(&Handle::current())
        .context("a store for the watchdog")?;
    let claim = claim("job", Mode::Exclusive, 100 * LONG_LEASE)?;
    let token = grant(&*early, &claim).await?.token;
    let lease = async || anyhow::Ok(keys_under(&testbed, &prefix(&cx, "job")).await?[0].lease());
    let first = lease().await?;

    late.renew(&Renewal::new(claim.clone(), token, 1)).await?;
    let second = lease().await?;
    assert_ne!(second, first);

    early.renew(&Renewal::new(claim.clone(), token, 2)).await?;
    grant(&*early, &claim).await?;
    assert_eq!(lease().await?, second);
    assert_eq!(early.inspect(claim.name()).await?.holders[0].hold_count, 2);
    Ok(())
}

pub(crate) async fn a_tickets_lease_is_judged_by_its_time_and_not_its_id(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (client, mut etcd) = (cx.client().await?, driver(&testbed).await?);
    let guard = client.lock("job").lease(10 * LONG_LEASE).acquire().await?;
    let ticket = guard.into_ticket().await?;
    let key = keys_under(&testbed, &prefix(&cx, "job")).await?.remove(0);
    let random = fastrand::i64(1..1 << 20);
    for (id, seconds, at_least) in [(i64::MAX - random, 60, 270), (random, 900, 870)] {
        let options = LeaseGrantOptions::new().with_id(id);
        etcd.lease_grant(seconds, Some(options)).await?;
        let options = PutOptions::new().with_lease(id).with_ignore_value();
        etcd.put(key.key(), "", Some(options)).await?;

        client.renew_ticket(&ticket).await?;
        let left = client.status("job").await?.holders[0].time_left;
        assert!(left >= Some(Duration::from_secs(at_least)), "{left:?}");
    }
    Ok(client.release_ticket(&ticket).await?)
}

pub(crate) async fn a_late_request_leaves_a_key_on_its_tickets_lease(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (first, other) = (cx.store().await?, cx.store().await?);
    let claim = claim("job", Mode::Exclusive, LONG_LEASE)?;
    let token = grant(&*first, &claim).await?.token;
    let ticket = claim
        .clone()
        .with_lease(10 * LONG_LEASE)
        .for_ticket(claim.id());
    other.renew(&Renewal::new(ticket, token, 1)).await?;
    let lease = async || anyhow::Ok(keys_under(&testbed, &prefix(&cx, "job")).await?[0].lease());
    let tickets = lease().await?;

    grant(&*first, &claim).await?;
    first.renew(&Renewal::new(claim, token, 1)).await?;
    assert_eq!(lease().await?, tickets);
    Ok(())
}

pub(crate) async fn claims_share_leases(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let store = cx.store().await?;
    let take = async |number: u32| {
        let claim = claim(&number.to_string(), Mode::Exclusive, 100 * LONG_LEASE)?;
        grant(&*store, &claim).await
    };
    try_join_all((0..100).map(take)).await?;

    let stored = keys_under(&testbed, &format!("/{}/", cx.namespace())).await?;
    let leases = BTreeSet::from_iter(stored.iter().map(|key| key.lease()));
    assert_eq!((stored.len(), leases.len()), (100, 1));
    Ok(())
}

pub(crate) async fn the_keys_on_one_lease_are_capped(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let store = cx.store().await?;
    let watchdog = store
        .for_watchdog(&Handle::current())
        .context("a store for the watchdog")?;
    let assert_capped = async || {
        let mut counts = BTreeMap::new();
        for key in keys_under(&testbed, &format!("/{}/", cx.namespace())).await? {
            *counts.entry(key.lease()).or_insert(0) += 1;
        }
        assert_eq!(counts.values().sum::<u32>(), 600);
        assert!(counts.values().all(|&keys| keys <= 256), "{counts:?}");
        assert!(counts.len() <= 10, "{counts:?}");
        anyhow::Ok(())
    };
    let take = async |number: u32| {
        let claim = claim(&number.to_string(), Mode::Exclusive, 100 * LONG_LEASE)?;
        let token = grant(&*store, &claim).await?.token;
        anyhow::Ok(Renewal::new(claim, token, 1))
    };
    let renewals = try_join_all((0..600).map(take)).await?;
    assert_capped().await?;
    try_join_all(renewals.iter().map(|renewal| watchdog.renew(renewal))).await?;
    assert_capped().await
}

pub(crate) async fn released_claims_leave_room_on_their_lease(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let store = cx.store().await?;
    let cycle = async |number: u32| {
        let claim = claim(&number.to_string(), Mode::Exclusive, 100 * LONG_LEASE)?;
        grant(&*store, &claim).await?;
        anyhow::Ok(store.release(&Release::new(claim, Duration::ZERO)).await?)
    };
    grant(&*store, &claim("first", Mode::Exclusive, 100 * LONG_LEASE)?).await?;
    for _ in 0..3 {
        try_join_all((0..100).map(cycle)).await?;
    }
    grant(&*store, &claim("last", Mode::Exclusive, 100 * LONG_LEASE)?).await?;

    let stored = keys_under(&testbed, &format!("/{}/", cx.namespace())).await?;
    assert_eq!(stored[0].lease(), stored[1].lease());
    Ok(())
}

pub(crate) async fn a_client_carries_on_after_its_lease_is_revoked(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let client = cx.client().await?;
    let lock = || client.lock("job").ttl(100 * LONG_LEASE);
    let first = lock().acquire().await?;
    let lease = keys_under(&testbed, &prefix(&cx, "job")).await?[0].lease();
    driver(&testbed).await?.lease_revoke(lease).await?;

    let second = lock().acquire().await?;
    assert!(second.token() > first.token());
    assert!(first.renew().await.is_err());
    Ok(())
}

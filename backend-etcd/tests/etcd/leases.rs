//! Claims share leases, and none lives longer or shorter for it.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use distlock_conformance::Context;
use distlock_core::Mode;
use distlock_core::backend::Renewal;
use distlock_testbed::Testbed;
use futures_util::future::try_join_all;
use tokio::runtime::Handle;

use crate::kit::{LONG_LEASE, claim, driver, grant, keys_under, prefix};

pub(crate) async fn a_renewal_never_moves_a_key_to_an_earlier_lease(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    // Each store goes on using its first lease of this length for minutes.
    let early = cx.store().await?;
    let late = early.for_watchdog(&Handle::current()).context("a twin")?;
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

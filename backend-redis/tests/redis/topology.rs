//! Finding the right server, and noticing when it has changed.

use std::sync::Arc;

use anyhow::Result;
use distlock_conformance::{Context, Fault};
use distlock_core::backend::{Renewal, Renewed};
use distlock_core::{ErrorKind, Mode};
use distlock_testbed::Testbed;
use tokio::time::timeout;

use crate::kit::{
    Admin, FAILOVER, LONG, SOON, claim, endpoints, fails_as, granted, key, queue_up, until,
};

pub(crate) async fn a_silent_subscription_sends_its_waiter_back(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let link = cx.link().await?;
    let (a, b) = (cx.client().await?, cx.connect(&link.url).await?);
    let guard = a.lock("a").ttl(LONG).acquire().await?;
    let waiter = queue_up(&b, "a").await?;

    link.proxy.apply(Fault::SilenceExisting);
    guard.release().await?;
    timeout(SOON, waiter).await???.release().await?;
    Ok(())
}

/// The old primary goes on answering, so no failure tells the client to look elsewhere.
pub(crate) async fn a_client_leaves_a_deposed_primary(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (stayer, namespace) = (cx.client().await?, cx.namespace());
    assert!(stayer.warnings().await?.concat().contains("min_replicas"));
    let old_primary = testbed.leader(namespace, "a").await?;
    testbed.isolate(old_primary).await?;
    let moved = async || Ok(testbed.leader(namespace, "a").await? != old_primary);
    until("another server is the primary", FAILOVER, moved).await?;

    // Its grants need a replica, which the old primary no longer has.
    let newcomer = cx.connect(&format!("{}&min_replicas=1", cx.url())).await?;
    let _guard = newcomer.lock("a").wait(FAILOVER).acquire().await?;
    let sees_it = async || Ok(!stayer.status("a").await?.is_free());
    until("the first client is on the new primary", SOON, sees_it).await
}

pub(crate) async fn a_frozen_node_stalls_no_other(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (store, namespace) = (cx.store().await?, cx.namespace());
    let frozen = testbed.leader(namespace, "stuck").await?;
    let mut name = String::from("free");
    while testbed.leader(namespace, &name).await? == frozen {
        name.push('e');
    }
    let (stuck, free) = (
        claim("stuck", Mode::Exclusive, LONG)?,
        claim(&name, Mode::Exclusive, LONG)?,
    );
    granted(store.acquire(&stuck).await?)?;
    let renewal = Renewal::new(free.clone(), granted(store.acquire(&free).await?)?, 1);

    testbed.pause(frozen).await?;
    let mut hanging = store.acquire(&stuck);
    assert!(timeout(cx.slack() / 4, &mut hanging).await.is_err());
    let (renewed, ()) = tokio::join!(store.renew(&renewal), async { store.reconnect() });
    assert_eq!(renewed?, Renewed::ValidFor(LONG));
    fails_as(ErrorKind::Unavailable, timeout(SOON, hanging).await?);
    testbed.resume(frozen).await
}

pub(crate) async fn a_hold_and_a_waiter_follow_their_slot(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (a, b) = (cx.client().await?, cx.client().await?);
    let guard = a.lock("a").ttl(LONG).acquire().await?;
    let waiter = queue_up(&b, "a").await?;

    move_slot_of(&testbed, &key(cx.namespace(), "a")).await?;
    guard.renew().await?;
    assert!(!waiter.is_finished());
    let token = guard.token();
    guard.release().await?;
    assert!(timeout(SOON, waiter).await???.token() > token);
    Ok(())
}

async fn move_slot_of(testbed: &Testbed, key: &str) -> Result<()> {
    let source = Admin::for_key(testbed, key).await?;
    let slot = (source.run::<u16>(&["CLUSTER", "KEYSLOT", key]).await?).to_string();
    let source_id: String = source.run(&["CLUSTER", "MYID"]).await?;
    for endpoint in endpoints(testbed).await? {
        let target = Admin::at(&endpoint).await?;
        let target_id: String = target.run(&["CLUSTER", "MYID"]).await?;
        let replication: String = target.run(&["INFO", "replication"]).await?;
        if target_id == source_id || !replication.contains("role:master") {
            continue;
        }
        let set_slot = |state, node| ["CLUSTER", "SETSLOT", &slot, state, node];
        target.exec(&set_slot("IMPORTING", &source_id)).await?;
        source.exec(&set_slot("MIGRATING", &target_id)).await?;
        let keys: Vec<String> = source
            .run(&["CLUSTER", "GETKEYSINSLOT", &slot, "1000"])
            .await?;
        let port = endpoint.port().unwrap_or_default().to_string();
        let [user, password] =
            [endpoint.user(), endpoint.password()].map(Option::unwrap_or_default);
        let mut migrate = vec!["MIGRATE", endpoint.host(), &port, "", "0", "5000"];
        migrate.extend(["AUTH2", &user, &password, "KEYS"]);
        migrate.extend(keys.iter().map(String::as_str));
        source.exec(&migrate).await?;
        target.exec(&set_slot("NODE", &target_id)).await?;
        return source.exec(&set_slot("NODE", &target_id)).await;
    }
    anyhow::bail!("the cluster has one primary")
}

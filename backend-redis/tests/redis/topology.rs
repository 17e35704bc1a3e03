//! Finding the right server, and noticing when it has changed.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::{Context, Fault};
use distlock_core::backend::{Endpoint, Release, Renewal, Renewed};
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

/// Behind one name, as hosted servers have it, only a new connection can reach the new primary.
pub(crate) async fn a_client_dials_again_when_its_server_is_demoted(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let admin = Admin::for_key(&testbed, "").await?;
    let newcomer = claim("a", Mode::Exclusive, LONG)?;
    // With stale data the answer is READONLY, and without it MASTERDOWN.
    for serves_stale_data in ["no", "yes"] {
        for min_replicas in [0, 1] {
            let store = cx
                .open(&format!("{}&min_replicas={min_replicas}", cx.url()))
                .await?;
            admin
                .exec(&[
                    "CONFIG",
                    "SET",
                    "replica-serve-stale-data",
                    serves_stale_data,
                ])
                .await?;
            admin.exec(&["REPLICAOF", "127.0.0.1", "1"]).await?;
            let refused = store.acquire(&newcomer).await;
            let dialed_again = store.acquire(&newcomer).await;
            admin.exec(&["REPLICAOF", "NO", "ONE"]).await?;

            fails_as(ErrorKind::Unavailable, refused);
            let text = fails_as(ErrorKind::Unavailable, dialed_again);
            assert!(text.contains("is a replica"), "{text}");
        }
    }
    Ok(())
}

pub(crate) async fn a_frozen_node_stalls_no_other(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let store = cx.store().await?;
    let (frozen, name, _) = two_shards(&testbed, cx.namespace(), "stuck").await?;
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
    let guard = a.lock("{a}").ttl(LONG).acquire().await?;
    let waiter = queue_up(&b, "{a}").await?;
    let (home, _, away) = two_shards(&testbed, cx.namespace(), "{a}").await?;
    let (lock, nodes) = (key(cx.namespace(), "{a}"), endpoints(&testbed).await?);

    let keys_are_moved = async {
        // The slot's owner now answers ASK, for locks that have left it and for new ones.
        guard.renew().await?;
        let name = "{a}new";
        let first = a.lock(name).ttl(LONG).acquire().await?;
        assert!(b.lock(name).try_acquire().await?.is_none());
        let second = queue_up(&b, name).await?;
        first.release().await?;
        Ok(timeout(SOON, second).await???.release().await?)
    };
    move_slot(&lock, &nodes[home], &nodes[away], keys_are_moved).await?;
    guard.renew().await?;
    assert!(!waiter.is_finished());
    let token = guard.token();
    guard.release().await?;
    let next = timeout(SOON, waiter).await???;
    assert!(next.token() > token);

    // Both nodes must have heard of the first move, or its news could undo the second.
    let home_node = Admin::at(&nodes[home]).await?;
    let away_node = Admin::at(&nodes[away]).await?;
    until("the nodes agree on the epoch", SOON, async || {
        Ok(epoch(&home_node).await? == epoch(&away_node).await?)
    })
    .await?;
    move_slot(&lock, &nodes[away], &nodes[home], async { Ok(()) }).await?;
    Ok(next.release().await?)
}

/// A node that is giving up a slot stops a script at the first key that is missing.
pub(crate) async fn a_hand_off_that_fails_midway_is_not_announced(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    const NAME: &str = "{aaab}";
    let (client, store) = (cx.client().await?, cx.store().await?);
    let holder = claim(NAME, Mode::Exclusive, LONG)?;
    granted(store.acquire(&holder).await?)?;
    let waiter = queue_up(&client, NAME).await?;
    let (home, _, away) = two_shards(&testbed, cx.namespace(), NAME).await?;
    let nodes = endpoints(&testbed).await?;
    let (source, target) = (
        Admin::at(&nodes[home]).await?,
        Admin::at(&nodes[away]).await?,
    );
    // The script starts only if all its keys exist, and the counter does so just after a claim.
    let counter = format!("\x01{NAME}{}", key(cx.namespace(), ""));
    source.exec(&["SET", &counter, "1", "EX", "60"]).await?;

    let slot = (source.run::<u16>(&["CLUSTER", "KEYSLOT", NAME]).await?).to_string();
    let target_id: String = target.run(&["CLUSTER", "MYID"]).await?;
    source
        .exec(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &target_id])
        .await?;
    let released = store.release(&Release::new(holder, Duration::ZERO)).await;
    source
        .exec(&["CLUSTER", "SETSLOT", &slot, "STABLE"])
        .await?;

    fails_as(ErrorKind::Unavailable, released);
    if let Ok(guard) = timeout(cx.slack(), waiter).await {
        let _guard = guard??;
        assert!(!client.status(NAME).await?.holders.is_empty());
    }
    Ok(())
}

async fn epoch(node: &Admin) -> Result<Option<u64>> {
    let info: redis::InfoDict = node.run(&["CLUSTER", "INFO"]).await?;
    Ok(info.get("cluster_current_epoch"))
}

/// Moves the key's slot from one primary to another, as resharding does. `midway` runs once the
/// keys have moved, and before the slot does.
async fn move_slot(
    key: &str,
    from: &Endpoint,
    to: &Endpoint,
    midway: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (source, target) = (Admin::at(from).await?, Admin::at(to).await?);
    let slot = (source.run::<u16>(&["CLUSTER", "KEYSLOT", key]).await?).to_string();
    let source_id: String = source.run(&["CLUSTER", "MYID"]).await?;
    let target_id: String = target.run(&["CLUSTER", "MYID"]).await?;
    let set_slot = |state, node| ["CLUSTER", "SETSLOT", &slot, state, node];
    target.exec(&set_slot("IMPORTING", &source_id)).await?;
    source.exec(&set_slot("MIGRATING", &target_id)).await?;

    let keys: Vec<String> = source
        .run(&["CLUSTER", "GETKEYSINSLOT", &slot, "1000"])
        .await?;
    let port = to.port().unwrap_or_default().to_string();
    let [user, password] = [to.user(), to.password()].map(Option::unwrap_or_default);
    let mut migrate = vec!["MIGRATE", to.host(), &port, "", "0", "5000"];
    migrate.extend(["AUTH2", &user, &password, "KEYS"]);
    migrate.extend(keys.iter().map(String::as_str));
    source.exec(&migrate).await?;
    let outcome = midway.await;

    target.exec(&set_slot("NODE", &target_id)).await?;
    source.exec(&set_slot("NODE", &target_id)).await?;
    outcome
}

/// The node that has the lock, a name that another node has, and that node.
async fn two_shards(
    testbed: &Testbed,
    namespace: &str,
    name: &str,
) -> Result<(usize, String, usize)> {
    let (home, mut other) = (testbed.leader(namespace, name).await?, String::new());
    loop {
        other.push('x');
        match testbed.leader(namespace, &other).await? {
            node if node == home => {}
            node => return Ok((home, other, node)),
        }
    }
}

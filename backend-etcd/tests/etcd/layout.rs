//! What is stored, and what is left alone.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::Context;
use distlock_core::backend::{Acquired, Release, Released};
use distlock_core::{DistLock, ErrorKind, LockStatus, Mode};
use distlock_testbed::Testbed;
use etcd_client::{PutOptions, Txn, TxnOp};
use futures_util::FutureExt;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use crate::kit::{LONG_LEASE, claim, driver, grant, keys_under, prefix, with_option};

async fn list(store: &dyn DistLock, prefix: &str) -> Result<Vec<LockStatus>> {
    let mut page = store.list(prefix, None).await?;
    let mut locks = page.locks;
    while let Some(cursor) = page.next {
        page = store.list(prefix, Some(&cursor)).await?;
        locks.extend(page.locks);
    }
    Ok(locks)
}

pub(crate) async fn a_claim_is_one_leased_key(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let owner = cx.client().await?.owner();
    let lock = || owner.lock("50%/é").permits(3).label("\"me\"");
    let (outer, inner) = (lock().acquire().await?, lock().acquire().await?);

    let stored = keys_under(&testbed, &format!("/{}/", cx.namespace())).await?;
    let [stored] = &stored[..] else {
        panic!("{stored:?}");
    };
    let id = &cx.client().await?.status("50%/é").await?.holders[0].id;
    let suffix = stored.key_str()?.strip_prefix(&prefix(&cx, "50%25%2Fé"));
    assert_eq!(suffix.map(str::len), Some(32), "{stored:?}");
    assert_eq!(stored.create_revision(), outer.token().get());
    assert_ne!(stored.lease(), 0);
    let since = &serde_json::from_slice::<Value>(stored.value())?["since"];
    assert_eq!(
        stored.value_str()?,
        format!(
            r#"{{"distlock":1,"mode":3,"holds":2,"id":"{id}","since":{since},"label":"\"me\""}}"#
        )
    );

    inner.release().await?;
    outer.release().await?;
    let left = keys_under(&testbed, &format!("/{}/", cx.namespace())).await?;
    assert!(left.is_empty(), "{left:?}");
    Ok(())
}

/// Deleted keys slow down every read of their lock until they are compacted.
pub(crate) async fn a_key_is_reused_only_after_a_clean_release(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let store = cx.store().await?;
    let take = async || {
        let claim = claim("job", Mode::Exclusive, LONG_LEASE)?;
        grant(&*store, &claim).await?;
        let mut stored = keys_under(&testbed, &prefix(&cx, "job")).await?;
        let key = stored.remove(0).into_key_value().0;
        anyhow::Ok((Release::new(claim, Duration::ZERO), key))
    };
    let (first, first_key) = take().await?;
    store.release(&first).await?;
    let (second, second_key) = take().await?;
    assert_eq!(second_key, first_key);
    assert_eq!(store.release(&first).await?, Released::Gone);
    assert!(matches!(
        store.acquire(&first.claim).await?,
        Acquired::Queued(_)
    ));
    assert_eq!(store.release(&first).await?, Released::Removed);

    // For all the store knows, this cancelled request could still arrive.
    assert!(store.release(&second).now_or_never().is_none());
    store.release(&second).await?;
    let (_, third_key) = take().await?;
    assert_ne!(third_key, second_key);
    Ok(())
}

pub(crate) async fn a_newer_version_is_refused(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let value = json!({"mode": "new", "distlock": 2}).to_string();
    let key = prefix(&cx, "job") + "newer";
    driver(&testbed).await?.put(key, value, None).await?;

    let client = cx.client().await?;
    for error in [
        client.lock("job").acquire().await.unwrap_err(),
        client.lock("job").try_acquire().await.unwrap_err(),
        client.status("job").await.unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert!(error.to_string().contains("version 2"), "{error}");
    }
    client.lock("other").acquire().await?.release().await?;
    client.shutdown().await?;
    assert_eq!(keys_under(&testbed, &prefix(&cx, "job")).await?.len(), 1);
    Ok(())
}

/// Namespaces and names are drawn from the same few pieces, so that they often extend each other.
pub(crate) async fn no_two_names_or_namespaces_meet(cx: Context, _: Arc<Testbed>) -> Result<()> {
    const PIECES: [&str; 8] = ["a", "/", "%", "%2F", "%25", "0", ".", "é"];
    let mut random = fastrand::Rng::with_seed(2379);
    let mut text = || -> String {
        let length = random.usize(1..4);
        (0..length).map(|_| PIECES[random.usize(..8)]).collect()
    };
    let nested = ["a", "a/a", "/a", "a/", "/a/a", "a%2Fa"].map(str::to_owned);
    let names: BTreeSet<_> = (0..60).map(|_| text()).chain(nested.clone()).collect();
    let namespaces: BTreeSet<_> = (0..4).map(|_| text()).chain(nested).collect();

    // The prefix keeps the locks that have no namespace away from other cases.
    let url = with_option(cx.url(), "key_prefix", Some(&prefix(&cx, "root")));
    let mut stores = Vec::new();
    for namespace in namespaces.iter().map(|it| Some(&it[..])).chain([None]) {
        let store = cx.open(&with_option(&url, "namespace", namespace)).await?;
        let take =
            async |name| grant(&*store, &claim(name, Mode::Exclusive, 4 * LONG_LEASE)?).await;
        try_join_all(names.iter().map(|name| take(name))).await?;
        stores.push(store);
    }
    for store in stores {
        for start in ["", "a", "/", "%2"] {
            let locks = list(&*store, start).await?;
            assert!(locks.iter().all(|lock| lock.waiters.is_empty()));
            let mut listed = Vec::from_iter(locks.iter().map(|lock| lock.name.as_str()));
            listed.sort();
            let expected = Vec::from_iter(names.iter().filter(|name| name.starts_with(start)));
            assert_eq!(listed, expected);
        }
    }
    Ok(())
}

pub(crate) async fn keys_without_a_lease_are_never_listed_or_evicted(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let key = prefix(&cx, "config") + "port";
    driver(&testbed).await?.put(&key[..], "80", None).await?;

    let client = cx.client().await?;
    assert!(client.lock("config").try_acquire().await?.is_none());
    assert_eq!(list(&*cx.store().await?, "").await?, []);
    let error = client.force_release("config", None).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    assert_eq!(keys_under(&testbed, &key).await?.len(), 1);
    Ok(())
}

/// No page shows a lease on etcd 3.7. On earlier releases, the page has to end before the leased key.
pub(crate) async fn a_lock_is_listed_though_its_page_shows_no_lease(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let mut etcd = driver(&testbed).await?;
    for (batch, name) in ["config"; 9].into_iter().chain(["job"]).enumerate() {
        let key = |number| format!("{}{batch}-{number}", prefix(&cx, name));
        let puts = (0..100).map(|number| TxnOp::put(key(number), "", None));
        etcd.txn(Txn::new().and_then(Vec::from_iter(puts))).await?;
    }
    let lease = PutOptions::new().with_lease(etcd.lease_grant(120, None).await?.id());
    etcd.put(prefix(&cx, "job") + "leased", "", Some(lease))
        .await?;

    let locks = list(&*cx.store().await?, "").await?;
    assert_eq!(
        Vec::from_iter(locks.iter().map(|lock| &*lock.name)),
        ["job"]
    );
    Ok(())
}

pub(crate) async fn pages_show_each_lock_once_and_whole(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    // No page holds a whole number of these locks.
    const LOCKS: usize = 30;
    const CLAIMS: usize = 73;
    let mut etcd = driver(&testbed).await?;
    let lease = PutOptions::new().with_lease(etcd.lease_grant(120, None).await?.id());
    for lock in 0..LOCKS {
        let key = |claim| format!("{}{claim}", prefix(&cx, &lock.to_string()));
        let puts = (0..CLAIMS).map(|claim| TxnOp::put(key(claim), "", Some(lease.clone())));
        etcd.txn(Txn::new().and_then(Vec::from_iter(puts))).await?;
    }

    let store = cx.store().await?;
    assert!(store.list("", None).await?.next.is_some());
    let locks = list(&*store, "").await?;
    let names = BTreeSet::from_iter(locks.iter().map(|lock| &lock.name));
    assert_eq!((locks.len(), names.len()), (LOCKS, LOCKS));
    assert!(locks.iter().all(|lock| lock.waiters.len() == CLAIMS - 1));
    Ok(())
}

pub(crate) async fn a_key_from_a_restored_snapshot_is_not_adopted(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (store, reader) = (cx.store().await?, claim("job", Mode::Shared, LONG_LEASE)?);
    grant(&*store, &reader).await?;
    let old = keys_under(&testbed, &prefix(&cx, "job")).await?.remove(0);
    store.release(&Release::new(reader, Duration::ZERO)).await?;
    let leased = Some(PutOptions::new().with_lease(old.lease()));
    let mut driver = driver(&testbed).await?;
    driver.put(old.key(), old.value(), leased).await?;

    let writer = claim("job", Mode::Exclusive, LONG_LEASE)?;
    grant(&*store, &writer).await?;
    let holders = store.inspect(writer.name()).await?.holders;
    assert_eq!((holders.len(), holders[0].mode), (1, Mode::Exclusive));
    Ok(())
}

//! What is stored, and where.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use distlock_conformance::Context;
use distlock_core::backend::{Acquired, Renewal};
use distlock_core::{Client, ErrorKind, Mode};
use distlock_testbed::Testbed;
use futures_util::future::try_join_all;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use zookeeper_client::{Acls, CreateMode, CreateOptions};

use crate::support::{LONG, children, claim, driver, lock_path, place, servers, until_children};

const PERSISTENT: CreateOptions = CreateMode::Persistent.with_acls(Acls::anyone_all());

async fn listed(client: &Client) -> Result<Vec<String>> {
    let (mut listing, mut names) = (client.list(""), Vec::new());
    while let Some(page) = listing.next_page().await? {
        names.extend(page.iter().map(|lock| lock.name.to_string()));
    }
    Ok(names)
}

pub(crate) async fn claims_are_stored_as_documented(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (store, zk) = (cx.store().await?, driver(&testbed).await?);
    let modes = [
        (Mode::Exclusive, "x"),
        (Mode::Shared, "s"),
        (Mode::Permits(3), "p3"),
    ];
    for (sequence, (mode, letter)) in modes.into_iter().enumerate() {
        let claim = claim("job", mode, LONG)?;
        let (token, _) = place(&*store, &claim).await?;
        let node = format!("job/_c_{}-v1-{letter}-lock-{sequence:010}", claim.id());
        let (data, stat) = zk.get_data(&lock_path(&cx, &node)).await?;
        assert_eq!(
            data,
            br#"{"label":"tester","hold_count":1,"lease_ms":30000}"#
        );
        assert_eq!(stat.czxid, token.get());
        assert_ne!(stat.ephemeral_owner, 0);
        if sequence == 0 {
            store.renew(&Renewal::new(claim, token, 2)).await?;
            let (data, _) = zk.get_data(&lock_path(&cx, &node)).await?;
            assert_eq!(
                data,
                br#"{"label":"tester","hold_count":2,"lease_ms":30000}"#
            );
        }
    }
    Ok(())
}

pub(crate) async fn names_map_to_the_documented_paths(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let chroot = format!("/{}/made/on/demand", cx.namespace());
    let url = format!("zookeeper://{}{chroot}", servers(&testbed).await?);
    let (client, zk) = (cx.connect(&url).await?, driver(&testbed).await?);
    for (name, child) in [
        ("nightly", "nightly"),
        ("订单 7.a@b", "订单 7.a@b"),
        ("a/b", "a%2Fb"),
        ("100%", "100%25"),
        (".", "%2E"),
        ("..", "%2E."),
        ("zookeeper", "%7Aookeeper"),
        ("@shop", "%40shop"),
        ("\u{e000}\u{fffd}🔒", "%EE%80%80%EF%BF%BD%F0%9F%94%92"),
    ] {
        let _guard = client.lock(name).acquire().await?;
        let claims = children(&zk, &format!("{chroot}/{child}")).await?;
        assert_eq!(claims.len(), 1, "{name:?} is not at {child:?}");
    }
    Ok(())
}

pub(crate) async fn any_names_and_namespaces_stay_apart(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    const PIECES: [&str; 16] = [
        "a",
        "@",
        "/",
        ".",
        "%",
        "%40",
        "%2F",
        "2E",
        "zookeeper",
        "lock-0000000000",
        " ",
        "\u{d7ff}",
        "\u{f8ff}",
        "\u{ffef}",
        "\u{fff0}",
        "\u{10000}",
    ];
    let namespaces = [
        None,
        Some("a"),
        Some("@a"),
        Some("a/a"),
        Some(".."),
        Some("%40a"),
    ];
    let chroot = format!(
        "zookeeper://{}/{}",
        servers(&testbed).await?,
        cx.namespace()
    );
    let mut random = fastrand::Rng::with_seed(7);
    let mut held = Vec::new();
    for namespace in namespaces {
        let option =
            namespace.map(|it| format!("?namespace={}", utf8_percent_encode(it, NON_ALPHANUMERIC)));
        let client = cx
            .connect(&format!("{chroot}{}", option.unwrap_or_default()))
            .await?;
        let mut names: BTreeSet<String> = (0..100)
            .map(|_| {
                (0..random.usize(1..4))
                    .map(|_| PIECES[random.usize(..PIECES.len())])
                    .collect()
            })
            .collect();
        names.extend(
            namespaces
                .iter()
                .flatten()
                .flat_map(|it| [it.to_string(), format!("@{it}")]),
        );
        let guards = try_join_all(names.iter().map(|name| client.lock(name).try_acquire())).await?;
        for (name, guard) in names.iter().zip(&guards) {
            assert!(
                guard.is_some(),
                "{name:?} in {namespace:?} met another lock"
            );
        }
        held.push((client, names, guards));
    }
    for (client, names, _) in &held {
        assert_eq!(listed(client).await?, Vec::from_iter(names.iter().cloned()));
    }
    Ok(())
}

pub(crate) async fn a_newer_version_is_refused(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (client, zk) = (cx.client().await?, driver(&testbed).await?);
    let lock = lock_path(&cx, "job");
    zk.mkdir(&lock, &PERSISTENT).await?;
    let sequential = CreateMode::EphemeralSequential.with_acls(Acls::anyone_all());
    zk.create(&format!("{lock}/_c_new:1-v2-what-lock-"), b"", &sequential)
        .await?;
    for error in [
        client.lock("job").acquire().await.err(),
        client.lock("job").try_acquire().await.err(),
        client.status("job").await.err(),
    ] {
        let error = error.context("a newer layout was accepted")?;
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("version 2"), "{error}");
    }
    assert_eq!(children(&zk, &lock).await?.len(), 1);
    Ok(())
}

pub(crate) async fn a_busy_try_makes_no_node(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (store, zk) = (cx.store().await?, driver(&testbed).await?);
    place(&*store, &claim("job", Mode::Shared, LONG)?).await?;
    let before = zk.check_stat(&lock_path(&cx, "job")).await?;
    for mode in [Mode::Exclusive, Mode::Permits(2)] {
        let answer = store
            .acquire(&claim("job", mode, LONG)?.with_queueing(false))
            .await?;
        assert!(matches!(answer, Acquired::Busy));
    }
    assert_eq!(zk.check_stat(&lock_path(&cx, "job")).await?, before);
    Ok(())
}

/// These names are also too many for the transaction that closes one session.
pub(crate) async fn listing_passes_the_reply_limit(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (store, zk) = (cx.store().await?, driver(&testbed).await?);
    let names: Vec<_> = (0..3200)
        .map(|n| format!("{n:04}{}", "x".repeat(500)))
        .collect();
    for names in names.chunks(100) {
        let claims = names
            .iter()
            .map(|name| claim(name, Mode::Exclusive, 10 * LONG));
        let claims = claims.collect::<Result<Vec<_>>>()?;
        try_join_all(claims.iter().map(|claim| place(&*store, claim))).await?;
    }
    // The first page moves megabytes, and this case is about its size, not its speed.
    let patient = Client::builder(cx.store().await?).timeout(LONG).build()?;
    assert_eq!(listed(&patient).await?, names);

    let mut sessions = BTreeSet::new();
    for name in [&names[0], &names[3199]] {
        let lock = lock_path(&cx, name);
        let node = children(&zk, &lock).await?.remove(0);
        sessions.insert(
            zk.get_data(&format!("{lock}/{node}"))
                .await?
                .1
                .ephemeral_owner,
        );
    }
    assert_eq!(sessions.len(), 2);
    Ok(())
}

/// Needs a server that collects no containers meanwhile.
pub(crate) async fn only_lock_nodes_of_our_own_are_deleted(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (client, zk) = (cx.client().await?, driver(&testbed).await?);
    let (base, theirs) = (format!("/@{}", cx.namespace()), lock_path(&cx, "theirs"));
    zk.mkdir(&theirs, &PERSISTENT).await?;
    zk.set_data(&theirs, b"", None).await?;
    for name in ["theirs", "theirs", "alone", "alone"] {
        client.lock(name).acquire().await?.release().await?;
    }
    let holder = client.lock("contended").acquire().await?;
    let waiter = tokio::spawn(cx.client().await?.lock("contended").acquire());
    until_children(&zk, &lock_path(&cx, "contended"), 2).await?;
    holder.release().await?;
    waiter.await??.release().await?;

    until_children(&zk, &base, 1).await?;
    assert_eq!(children(&zk, &base).await?, ["theirs"]);
    let stat = zk
        .check_stat(&theirs)
        .await?
        .context("their node is gone")?;
    assert!(
        stat.version == 1 && stat.czxid < stat.mzxid,
        "their node was replaced"
    );
    Ok(())
}

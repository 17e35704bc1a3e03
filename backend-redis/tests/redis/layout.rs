//! What is stored, and what happens when something else is.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use distlock_conformance::Context;
use distlock_core::backend::{Acquired, ClaimId, Release, Renewal, Renewed};
use distlock_core::{ErrorKind, Mode};
use distlock_testbed::Testbed;
use futures_util::future::try_join_all;
use tokio::time::{Duration, timeout};

use crate::kit::{Admin, LONG, SOON, claim, fails_as, granted, key, queue_up};

type Fields = BTreeMap<String, String>;

async fn helper_key(admin: &Admin, lock: &str) -> Result<String> {
    let pattern = format!("\x01{{????}}{lock}");
    let [helper]: [String; 1] = admin.run(&["KEYS", &pattern]).await?;
    Ok(helper)
}

pub(crate) async fn a_holder_is_one_field_with_its_hold_count(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let name = cx.namespace();
    let admin = Admin::for_key(&testbed, name).await?;
    let client = cx.connect(&testbed.bare_url().await?).await?;
    let owner = client.owner();
    let outer = owner.lock(name).ttl(LONG).acquire().await?;
    let id = client.status(name).await?.holders.remove(0).id;
    id.parse::<ClaimId>()?;
    let with_count = |count: &str| Fields::from([(id.clone(), count.to_owned())]);
    assert_eq!(
        admin.run::<Fields>(&["HGETALL", name]).await?,
        with_count("1")
    );
    assert!((20_000..=30_000).contains(&admin.run::<i64>(&["PTTL", name]).await?));

    let inner = owner.lock(name).ttl(LONG).acquire().await?;
    let waiter = queue_up(&client, name).await?;
    assert_eq!(
        admin.run::<Fields>(&["HGETALL", name]).await?,
        with_count("2")
    );
    inner.release().await?;
    assert_eq!(
        admin.run::<Fields>(&["HGETALL", name]).await?,
        with_count("1")
    );

    outer.release().await?;
    timeout(SOON, waiter).await???.release().await?;
    let left: Vec<String> = admin.run(&["KEYS", &format!("*{name}")]).await?;
    assert_eq!(left, [""; 0]);
    Ok(())
}

pub(crate) async fn the_helper_key_is_as_documented(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    // The hash tag puts the lock in the slot of `aaab`, whatever the namespace.
    let lock = key(cx.namespace(), "{aaab}");
    let helper = format!("\x01{{aaab}}{lock}");
    let (admin, store) = (Admin::for_key(&testbed, &lock).await?, cx.store().await?);
    let holder = claim("{aaab}", Mode::Shared, LONG)?;
    let token = granted(store.acquire(&holder).await?)?;
    let record = format!("1 {} {token} -1 a label", holder.id());
    assert_eq!(admin.run::<String>(&["GET", &helper]).await?, record);
    let deadline: u64 = admin.run(&["PEXPIRETIME", &helper]).await?;

    let waiter = claim("{aaab}", Mode::Permits(3), LONG)?;
    let Acquired::Queued(place) = store.acquire(&waiter).await? else {
        panic!("a permit was granted beside a reader")
    };
    let entries: Vec<String> = admin.run(&["ZRANGE", &helper, "0", "-1"]).await?;
    assert_eq!(entries.len(), 6, "{entries:?}");
    let (id, deadline) = (holder.id(), format!("{deadline:015}"));
    for index in [
        format!("i{id}"),
        format!("d{deadline}"),
        format!("h{deadline}"),
    ] {
        let entry = format!("{index} {deadline} holds {record}");
        assert!(entries.contains(&entry), "{entries:?} lacks {entry}");
    }
    let words: Vec<_> = entries[5].splitn(4, ' ').collect();
    assert_eq!(words[0], format!("w{:019}", place.token.get()));
    assert_eq!(
        words[3],
        format!("1 {} {} 3 a label", waiter.id(), place.token)
    );
    let channel = format!("distlock:{}", key(cx.namespace(), words[2]));
    let (_, listeners): (String, u32) = admin.run(&["PUBSUB", "NUMSUB", &channel]).await?;
    assert_eq!(listeners, 1);
    Ok(())
}

pub(crate) async fn the_hash_lives_as_long_as_its_longest_holder(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let lock = key(cx.namespace(), "a");
    let (admin, store) = (Admin::for_key(&testbed, &lock).await?, cx.store().await?);
    let (long, short) = (
        claim("a", Mode::Shared, 10 * LONG)?,
        claim("a", Mode::Shared, LONG)?,
    );
    granted(store.acquire(&long).await?)?;
    let token = granted(store.acquire(&short).await?)?;
    store.renew(&Renewal::new(short, token, 1)).await?;
    assert!(admin.run::<i64>(&["PTTL", &lock]).await? > 270_000);

    store.release(&Release::new(long, Duration::ZERO)).await?;
    assert!((1..=30_000).contains(&admin.run::<i64>(&["PTTL", &lock]).await?));
    Ok(())
}

pub(crate) async fn deleting_the_hash_frees_the_lock(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let store = cx.store().await?;
    for (name, readers) in [("one", 1), ("three", 3)] {
        let mut renewals = Vec::new();
        for _ in 0..readers {
            let reader = claim(name, Mode::Shared, LONG)?;
            let token = granted(store.acquire(&reader).await?)?;
            renewals.push(Renewal::new(reader, token, 1));
        }
        let lock = key(cx.namespace(), name);
        (Admin::for_key(&testbed, &lock).await?.exec(&["DEL", &lock])).await?;

        assert!(store.inspect(renewals[0].claim.name()).await?.is_free());
        assert_eq!(store.renew(&renewals[0]).await?, Renewed::Gone);
        granted(store.acquire(&claim(name, Mode::Exclusive, LONG)?).await?)?;
        for renewal in &renewals {
            assert_eq!(store.renew(renewal).await?, Renewed::Gone);
        }
    }
    Ok(())
}

pub(crate) async fn other_data_fails_only_its_own_request(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let names = ["{t}free", "{t}string", "{t}hash", "{t}also-free"];
    let [_, string, hash, _] = names.map(|name| key(cx.namespace(), name));
    let (admin, store) = (Admin::for_key(&testbed, &hash).await?, cx.store().await?);
    admin.exec(&["SET", &string, "mine"]).await?;
    admin.exec(&["HSET", &hash, "visits", "7"]).await?;

    let [a, b, c, d] = names.map(|name| claim(name, Mode::Exclusive, LONG).expect("a good name"));
    let answers = tokio::join!(
        store.acquire(&a),
        store.acquire(&b),
        store.acquire(&c),
        store.acquire(&d)
    );
    granted(answers.0?)?;
    assert!(fails_as(ErrorKind::Invalid, answers.1).contains("holds other data"));
    assert!(fails_as(ErrorKind::Invalid, answers.2).contains("holds other data"));
    granted(answers.3?)?;

    fails_as(ErrorKind::Invalid, store.inspect(c.name()).await);
    store.evict(c.name(), "visits").await?;
    assert_eq!(admin.run::<String>(&["GET", &string]).await?, "mine");
    assert_eq!(admin.run::<String>(&["HGET", &hash, "visits"]).await?, "7");
    assert_eq!(admin.run::<i64>(&["PTTL", &hash]).await?, -1);
    Ok(())
}

pub(crate) async fn fields_written_into_a_held_lock_are_kept(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let store = cx.open(&testbed.bare_url().await?).await?;
    assert!(store.warnings().await?.concat().contains("namespace="));
    let data = Fields::from([("name".to_owned(), "x".to_owned())]);
    // One holder and several take different paths, and any request can be the first to come.
    for readers in [1, 3] {
        for first in ["release", "renew", "acquire"] {
            let name = format!("{}-{readers}-{first}", cx.namespace());
            let admin = Admin::for_key(&testbed, &name).await?;
            let mut held = Vec::new();
            for _ in 0..readers {
                let reader = claim(&name, Mode::Shared, LONG)?;
                let token = granted(store.acquire(&reader).await?)?;
                held.push(Renewal::new(reader, token, 1));
            }
            admin.exec(&["HSET", &name, "name", "x"]).await?;

            let newcomer = claim(&name, Mode::Shared, LONG)?;
            let release = |held: Renewal| Release::new(held.claim, LONG * (readers / 3));
            let told = match first {
                "renew" => store.renew(&held[0]).await.map(drop),
                "acquire" => store.acquire(&newcomer).await.map(drop),
                _ => store.release(&release(held.remove(0))).await.map(drop),
            };
            assert!(fails_as(ErrorKind::Invalid, told).contains("namespace="));
            assert_eq!(admin.run::<i64>(&["PTTL", &name]).await?, -1, "{name}");

            for reader in held {
                fails_as(ErrorKind::Invalid, store.release(&release(reader)).await);
            }
            fails_as(ErrorKind::Invalid, store.acquire(&newcomer).await);
            assert_eq!(admin.run::<Fields>(&["HGETALL", &name]).await?, data);
            assert_eq!(admin.run::<i64>(&["PTTL", &name]).await?, -1, "{name}");
        }
    }
    Ok(())
}

pub(crate) async fn other_data_keeps_its_own_expiry_and_frees_no_lock(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let lock = key(cx.namespace(), "a");
    let (admin, store) = (Admin::for_key(&testbed, &lock).await?, cx.store().await?);
    let holder = claim("a", Mode::Exclusive, LONG)?;
    let renewal = Renewal::new(holder.clone(), granted(store.acquire(&holder).await?)?, 1);
    admin.exec(&["HSET", &lock, "name", "x"]).await?;
    admin.exec(&["EXPIRE", &lock, "3600"]).await?;
    fails_as(ErrorKind::Invalid, store.renew(&renewal).await);
    assert!(admin.run::<i64>(&["TTL", &lock]).await? > 3000);

    admin.exec(&["HDEL", &lock, "name"]).await?;
    let rival = claim("a", Mode::Exclusive, LONG)?.with_queueing(false);
    assert!(matches!(store.acquire(&rival).await?, Acquired::Busy));
    assert_eq!(store.renew(&renewal).await?, Renewed::ValidFor(LONG));
    assert!((1..=30).contains(&admin.run::<i64>(&["TTL", &lock]).await?));
    Ok(())
}

pub(crate) async fn a_newer_layout_is_refused_and_left_alone(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let lock = key(cx.namespace(), "a");
    let (admin, store) = (Admin::for_key(&testbed, &lock).await?, cx.store().await?);
    let first = claim("a", Mode::Shared, LONG)?;
    granted(store.acquire(&first).await?)?;
    let helper = helper_key(&admin, &lock).await?;

    let newer: [&[&str]; 4] = [
        &["SET", &helper, "2 who knows"],
        &["ZADD", &helper, "0", "d1 1 holds 2 who knows"],
        &["ZADD", &helper, "0", "who knows"],
        &["HSET", &helper, "version", "2"],
    ];
    for write in newer {
        admin.exec(&["DEL", &helper]).await?;
        admin.exec(write).await?;
        let before: Vec<u8> = admin.run(&["DUMP", &helper]).await?;
        let second = claim("a", Mode::Shared, LONG)?;
        let release = Release::new(first.clone(), Duration::ZERO);
        assert!(fails_as(ErrorKind::Unsupported, store.acquire(&second).await).contains("newer"));
        fails_as(ErrorKind::Unsupported, store.release(&release).await);
        fails_as(ErrorKind::Unsupported, store.inspect(first.name()).await);
        assert_eq!(admin.run::<Vec<u8>>(&["DUMP", &helper]).await?, before);
    }
    Ok(())
}

pub(crate) async fn tokens_rise_while_the_clock_is_behind(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let counter = format!("\x01{{afps}}{}", key(cx.namespace(), ""));
    let (admin, store) = (Admin::for_key(&testbed, &counter).await?, cx.store().await?);
    let now = granted(store.acquire(&claim("a", Mode::Exclusive, LONG)?).await?)?;
    let in_an_hour = now.get() + 3_600_000_000;
    admin
        .exec(&["SET", &counter, &in_an_hour.to_string()])
        .await?;

    let next = granted(store.acquire(&claim("b", Mode::Exclusive, LONG)?).await?)?;
    assert_eq!(next.get(), in_an_hour + 1);
    assert!(admin.run::<i64>(&["PTTL", &counter]).await? > 3_500_000);

    // A queue keeps its order even without the counter.
    admin.exec(&["DEL", &counter]).await?;
    let waiter = store.acquire(&claim("b", Mode::Exclusive, LONG)?).await?;
    assert!(matches!(waiter, Acquired::Queued(place) if place.token > next));
    Ok(())
}

/// On a cluster this also shows that a lock's keys share a slot, wherever its braces are.
pub(crate) async fn random_names_and_namespaces_never_meet(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    const PIECES: [&str; 12] = ["{", "}", "{}", "a", ":", "*", "?", "[", "]", "\\", " ", "é"];
    let mut random = fastrand::Rng::with_seed(6379);
    let mut text = |most| -> String {
        let pieces = random.usize(1..=most);
        (0..pieces)
            .map(|_| PIECES[random.usize(..PIECES.len())])
            .collect()
    };
    // Every key starts alike, so that a careless separator would make some of them meet.
    let stem = cx.namespace();
    let mut scopes = vec![(testbed.bare_url().await?, stem)];
    for suffix in ["", "a", "%3A", "%7B", "%7Ba%7D", "*", "%5C"] {
        scopes.push((testbed.url(&format!("{stem}{suffix}")).await?, ""));
    }

    let mut taken = Vec::new();
    for (url, start) in scopes {
        let store = cx.open(&url).await?;
        let names: BTreeSet<_> = (0..60).map(|_| format!("{start}{}", text(3))).collect();
        let take = async |name: &String| {
            granted(
                store
                    .acquire(&claim(name, Mode::Exclusive, 2 * LONG)?)
                    .await?,
            )
        };
        try_join_all(names.iter().map(take)).await?;
        taken.push((store, start, names));
    }
    for (store, start, names) in taken {
        for prefix in [start.to_owned(), format!("{start}{}", text(1))] {
            let (mut listed, mut page) = (BTreeSet::new(), store.list(&prefix, None).await?);
            loop {
                listed.extend(page.locks.iter().map(|lock| lock.name.to_string()));
                let Some(cursor) = page.next else { break };
                page = store.list(&prefix, Some(&cursor)).await?;
            }
            let expected = names.iter().filter(|name| name.starts_with(&prefix));
            assert_eq!(listed, expected.cloned().collect(), "under {prefix:?}");
        }
    }
    Ok(())
}

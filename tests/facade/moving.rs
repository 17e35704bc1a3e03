//! The steps of a move, on stores in memory. The command's tests run them on real servers.

use std::time::Duration;

use distlock::backend::{Acquired, Claim, StoreUrl, with_option};
use distlock::moving::{self, MoveStep, MoveUrl, open_unchecked};
use distlock::testing::TestStore;
use distlock::{Credentials, ErrorKind, Mode, Name, Result, Token, connect, connect_lazy};
use tokio::time::{sleep, timeout};

const MINUTE: Duration = Duration::from_secs(60);

struct Urls {
    old: String,
    new: String,
    both: String,
}

/// The old store's tokens are far above the new one's.
async fn start(test: &str) -> Result<Urls> {
    let old = format!("memory://{test}-old?token_base=1000000");
    let new = format!("memory://{test}-new");
    let both = moving::start(&old, &new).await?.url;
    Ok(Urls { old, new, both })
}

async fn token(url: &str) -> Result<Token> {
    let lock = connect(url).await?.lock("x");
    Ok(lock.run(async |hold| hold.token()).await?)
}

async fn is_busy(url: &str) -> Result<bool> {
    match connect(url).await?.lock("x").try_acquire().await? {
        Some(guard) => guard.release().await.map(|()| false),
        None => Ok(true),
    }
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.err().expect("it must be refused");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_client_of_both_excludes_a_client_of_either() -> Result<()> {
    let Urls { old, new, both } = start("either").await?;
    for (first, second) in [(&old, &both), (&both, &old), (&new, &both), (&both, &new)] {
        let guard = connect(first).await?.lock("x").acquire().await?;
        assert!(is_busy(second).await?, "{first} beside {second}");
        let waiter = tokio::spawn(connect(second).await?.lock("x").acquire());
        sleep(MINUTE).await;
        let status = connect(&both).await?.status("x").await?;
        let holders = Vec::from_iter(status.holders.iter().map(|holder| holder.token));
        assert_eq!(holders, [Some(guard.token())], "{status:?}");
        assert_eq!(status.waiters.len(), 1, "{status:?}");
        guard.release().await?;
        waiter.await.unwrap()?.release().await?;
        assert!(!is_busy(&both).await?, "a busy try left a part behind");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_holders_token_is_the_same_on_either_side_of_the_marker() -> Result<()> {
    let Urls { both, .. } = start("holder").await?;
    let (client, operator) = (connect(&both).await?, connect(&both).await?);
    let guard = client.lock("x").acquire().await?;
    let ticket = client.lock("y").lease(MINUTE * 10).acquire().await?;
    let ticket = ticket.into_ticket().await?;
    let waiter = tokio::spawn(client.lock("x").acquire());
    let new = moving::finish(&both).await?;
    sleep(MINUTE).await;

    guard.check()?;
    let watched = operator.watch("x").next().await.unwrap()?;
    assert_eq!(watched.holders[0].token, Some(guard.token()));
    let listed = operator.list("x").next_page().await?.unwrap();
    assert_eq!(listed[0].holders[0].token, Some(guard.token()));
    assert!(is_busy(&new).await?);
    operator.renew_ticket(&ticket).await?;
    operator.release_ticket(&ticket).await?;
    assert!(connect(&new).await?.status("y").await?.is_free());

    let removed = operator.force_release("x", Some(guard.token())).await?;
    assert_eq!(removed.len(), 1);
    let next = waiter.await.unwrap()?;
    assert!(next.token() > guard.token());
    for url in [&both, &new] {
        let status = connect(url).await?.status("x").await?;
        assert_eq!(status.holders[0].token, Some(next.token()), "{url}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn losing_either_part_loses_the_lock_and_the_other_can_be_removed() -> Result<()> {
    let Urls { old, new, both } = start("losing").await?;
    let client = connect(&both).await?;
    for one in [&old, &new] {
        let renewed = client.lock("x").acquire().await?;
        let fixed = client.lock("y").lease(MINUTE * 60).acquire().await?;
        for name in ["x", "y"] {
            connect(one).await?.force_release(name, None).await?;
        }
        assert!(timeout(MINUTE, renewed.lost()).await.is_ok());
        assert!(client.watch("y").next().await.unwrap()?.is_free());
        assert_eq!(client.force_release("y", None).await?.len(), 1);
        assert_refused(fixed.release().await, ErrorKind::Lost, "no longer has");
        client
            .lock_all(["x", "y"])
            .acquire()
            .await?
            .release()
            .await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_either_store_grants_nothing_and_leaves_nothing() -> Result<()> {
    let Urls { both, .. } = start("outage").await?;
    let client = connect(&both).await?;
    for name in ["outage-old", "outage-new"] {
        let (store, guard) = (TestStore::named(name)?, client.lock("y").acquire().await?);
        store.set_available(false);
        assert_refused(
            client.lock("x").try_acquire().await,
            ErrorKind::Unavailable,
            "test",
        );
        assert_refused(client.health().await, ErrorKind::Unavailable, "test");
        assert!(timeout(MINUTE, guard.lost()).await.is_ok());
        store.set_available(true);
        assert!(!is_busy(&both).await?);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn finish_waits_for_holders_waiters_and_minimum_holds_of_the_old_store() -> Result<()> {
    let Urls { old, both, .. } = start("alone").await?;
    let (straggler, rolled) = (connect(&old).await?, connect(&both).await?);
    let is_refused = async |words| {
        assert_refused(moving::finish(&both).await, ErrorKind::Invalid, words);
        let status = moving::status(&both).await.unwrap();
        assert_eq!(
            (status.step, status.in_old_alone.len()),
            (MoveStep::Started, 1)
        );
    };
    let guard = rolled.lock("x").acquire().await?;
    let _rolled_waiter = tokio::spawn(rolled.lock("x").acquire());
    let waiter = tokio::spawn(straggler.lock("x").label("web-3").acquire());
    is_refused(r#""web-3" on "x""#).await;
    waiter.abort();

    let holder = straggler.lock("y").at_least(MINUTE).acquire().await?;
    is_refused(r#"on "y""#).await;
    holder.release().await?;
    is_refused("minimum hold on").await;
    sleep(MINUTE).await;
    moving::finish(&both).await?;
    guard.check()
}

#[tokio::test(start_paused = true)]
async fn a_repeated_finish_still_sees_a_client_of_the_old_store() -> Result<()> {
    let Urls { old, both, .. } = start("straggler").await?;
    let idle_until_now = connect(&old).await?;
    moving::finish(&both).await?;
    let _guard = idle_until_now.lock("x").acquire().await?;
    assert_refused(moving::finish(&both).await, ErrorKind::Invalid, "alone");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_waiter_in_the_new_store_that_dies_soon_leaves_the_old_one() -> Result<()> {
    let Urls { old, new, both } = start("dead").await?;
    let holder = connect(&new).await?.lock("x").acquire().await?;
    let store = distlock::open(&both).await?;
    let claim = Claim::new(Name::new("x")?, Mode::Exclusive, MINUTE * 60, "dies".into());
    assert!(matches!(store.acquire(&claim).await?, Acquired::Queued(_)));
    sleep(MINUTE).await;
    assert!(!is_busy(&old).await?);

    holder.release().await?;
    assert!(matches!(store.acquire(&claim).await?, Acquired::Granted(_)));
    sleep(MINUTE * 59).await;
    assert!(is_busy(&old).await? && is_busy(&new).await?);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_late_request_from_before_the_marker_hides_no_holder() -> Result<()> {
    let Urls { new, both, .. } = start("late").await?;
    let client = connect(&both).await?;
    moving::finish(&both).await?;
    let guard = client.lock("x").acquire().await?;
    let (claim, _) = guard.stored_claims().next().unwrap();
    let late = claim.clone().with_id(claim.id().with_tag(2));
    let new = open_unchecked(&new.parse()?).await?;
    new.acquire(&late).await?;
    assert_eq!(
        client.status("x").await?.holders[0].token,
        Some(guard.token())
    );
    guard.release().await?;
    assert!(new.inspect(late.name()).await?.is_free());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn outdated_urls_are_refused_until_the_marker_is_cleared() -> Result<()> {
    let Urls { old, new, both } = start("outdated").await?;
    let finished = moving::finish(&both).await?;
    let base = StoreUrl::parse(&finished)?.scope().token_base();
    let with_base = |base: i64| with_option(&new, "token_base", Some(&base.to_string()));
    assert_refused(connect(&old).await, ErrorKind::Invalid, "have moved to");
    for url in [new.clone(), with_base(base - 1)] {
        assert_refused(
            connect(url).await,
            ErrorKind::Invalid,
            &format!("token_base={base}"),
        );
    }
    connect(with_base(base + 1)).await?;
    connect(format!("{old}&namespace=other")).await?;
    assert_refused(
        moving::start(&old, "memory://").await,
        ErrorKind::Invalid,
        "marker",
    );

    assert_refused(moving::clear(&both).await, ErrorKind::Invalid, "one store");
    moving::clear(&old).await?;
    connect(&old).await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn either_marker_counts_and_a_repeated_finish_keeps_the_base() -> Result<()> {
    let Urls { old, new, both } = start("repeat").await?;
    let (first, second) = tokio::try_join!(moving::finish(&both), moving::finish(&both))?;
    assert_eq!(first, second);
    assert_eq!(moving::start(&old, &new).await?.url, both);
    for loses_its_copy in [&old, &new] {
        let before = token(&first).await?;
        open_unchecked(&loses_its_copy.parse()?)
            .await?
            .remove_marker()
            .await?;
        let step = moving::status(&both).await?.step;
        assert!(matches!(step, MoveStep::MarkedInOne { .. }), "{step:?}");
        assert!(token(&both).await? > before);
        assert_eq!(moving::finish(&both).await?, first);
        let step = moving::status(&both).await?.step;
        assert!(matches!(step, MoveStep::Finished { .. }), "{step:?}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn tokens_rise_through_a_second_move_and_a_move_back() -> Result<()> {
    let Urls { old, both, .. } = start("again").await?;
    let mut tokens = vec![token(&old).await?, token(&both).await?];
    let mut present = moving::finish(&both).await?;
    for next in ["memory://again-third?token_base=9000000000000000", &old] {
        if next == old {
            assert_refused(
                moving::start(&present, next).await,
                ErrorKind::Invalid,
                "move clear",
            );
            moving::clear(next).await?;
        }
        let both = moving::start(&present, next).await?.url;
        tokens.extend([token(&present).await?, token(&both).await?]);
        present = moving::finish(&both).await?;
        tokens.extend([token(&both).await?, token(&present).await?]);
    }
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    assert_refused(connect(&both).await, ErrorKind::Invalid, "move");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_url_for_both_keeps_each_stores_options() -> Result<()> {
    let old = "rediss+cluster://u:p%40s+s@a,b?tls_ca=/my ca.pem&namespace=a%26b#insecure";
    for (new, shared) in [
        ("etcd://c?namespace=a%26b", Some("a&b")),
        ("etcd://c", None),
    ] {
        let both = StoreUrl::parse(&MoveUrl::new(old, new)?.expose())?;
        assert_eq!(both.scope().namespace(), shared);
        for (found, given) in MoveUrl::from_url(&both)?.stores()?.iter().zip([old, new]) {
            let given = StoreUrl::parse(given)?;
            assert_eq!(
                (found.scheme(), found.location()),
                (given.scheme(), given.location())
            );
            assert_eq!(
                (found.scope(), found.fragment()),
                (given.scope(), given.fragment())
            );
            assert!(found.options().eq(given.options()));
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn mistaken_urls_are_refused_without_their_passwords() -> Result<()> {
    use ErrorKind::{Invalid, Unsupported};
    let Urls { old, both, .. } = start("mistakes").await?;
    assert_refused(moving::start(&old, &old).await, Invalid, "same store");
    assert_refused(
        moving::start(&both, &old).await,
        Invalid,
        "two stores already",
    );
    assert_refused(moving::finish(&old).await, Invalid, "move start");
    assert_refused(
        connect(format!("{both}&token_base=1")).await,
        Unsupported,
        "token_base",
    );
    let callback = || async { Ok::<_, std::io::Error>(Credentials::new("secret")) };
    let with_callback = distlock::connect_with_credentials(&both, callback).await;
    assert_refused(with_callback, Unsupported, "password_file");
    for url in [
        "move://?old=redis://:secret@127.0.0.1:1",
        "move://?old=redis://:secret@127.0.0.1:1?db=1&namespace=a&new=memory://",
        "move://secret?old=memory://&new=memory://",
        "move://?old=secret&new=memory://",
    ] {
        let error = connect_lazy(url).unwrap_err();
        assert_eq!(error.kind(), Invalid, "{url}");
        assert!(!format!("{error:?}").contains("secret"), "{error:?}");
    }
    Ok(())
}

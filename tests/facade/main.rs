//! `connect`, the blocking client, and what only some of the stores can do.

mod moving;

use distlock::{ErrorKind, Result};

#[tokio::test]
async fn a_named_memory_store_is_shared_and_a_plain_one_is_not() -> Result<()> {
    for (url, shared) in [("memory://", false), ("MEMORY://facade", true)] {
        let _guard = distlock::connect(url).await?.lock("a").acquire().await?;
        let second = distlock::connect(url)
            .await?
            .lock("a")
            .try_acquire()
            .await?;
        assert_eq!(second.is_none(), shared, "{url}");
    }
    Ok(())
}

#[tokio::test]
async fn an_unknown_scheme_is_invalid() {
    for url in [
        "mongodb://me:secret@127.0.0.1:1",
        "memory+cluster://",
        "redis+ring://me:secret@127.0.0.1:1",
    ] {
        let error = distlock::connect(url).await.unwrap_err();
        let compiled_out = url.starts_with("redis") && !cfg!(feature = "redis");
        let expected = if compiled_out {
            ErrorKind::Unsupported
        } else {
            ErrorKind::Invalid
        };
        assert_eq!(error.kind(), expected, "{url}");
        assert!(!format!("{error:?}").contains("secret"));
    }
}

#[tokio::test]
async fn a_store_that_is_compiled_out_names_its_feature() {
    for (scheme, feature, enabled) in [
        ("valkey", "redis", cfg!(feature = "redis")),
        ("redis+sentinel", "redis", cfg!(feature = "redis")),
        ("mariadb", "mysql", cfg!(feature = "mysql")),
        ("postgresql", "postgres", cfg!(feature = "postgres")),
        ("etcds", "etcd", cfg!(feature = "etcd")),
        ("sqlite", "sqlite", cfg!(feature = "sqlite")),
        ("zookeeper", "zookeeper", cfg!(feature = "zookeeper")),
    ] {
        // A backend that is there refuses the option before it dials.
        let url = format!("{scheme}://127.0.0.1:1/x?typo=1");
        let error = distlock::connect(&url).await.unwrap_err();
        let lazy = distlock::connect_lazy(&url).unwrap_err();
        assert_eq!(lazy.to_string(), error.to_string());
        let (kind, words) = match enabled {
            true => (ErrorKind::Invalid, "typo"),
            false => (ErrorKind::Unsupported, &*format!("the {feature:?} feature")),
        };
        assert!(
            error.kind() == kind && error.to_string().contains(words),
            "{scheme}: {error}"
        );
    }
}

#[tokio::test]
async fn a_lazy_client_refuses_a_bad_url_as_connect_does() {
    for url in [
        "localhost",
        "memory://?typo=1",
        "memory://?token_base=-1",
        "redis://127.0.0.1:1?password_file=/no/such/file",
        "rediss://127.0.0.1:1?tls_ca=/no/such/file",
        "redis://127.0.0.1:1/not-a-number",
        "mysql://me@127.0.0.1:1/db?password_file=/no/such/file",
        "mysql://me@127.0.0.1:1/db?pool_size=0",
        "postgres://me@127.0.0.1:1/db?password_file=/no/such/file",
        "etcd://me@127.0.0.1:1?password_file=/no/such/file",
        "etcds://127.0.0.1:1?tls_ca=/no/such/file",
        "zookeeper://me@127.0.0.1:1?password_file=/no/such/file",
        "zookeeper://127.0.0.1:1?acl=creator",
        "zookeeper://127.0.0.1:1/a//b",
        "sqlite://:memory:",
    ] {
        let error = distlock::connect(url).await.unwrap_err();
        let lazy = distlock::connect_lazy(url).expect_err(url);
        assert_eq!(lazy.to_string(), error.to_string());
    }
}

#[tokio::test(start_paused = true)]
async fn a_test_s_outage_reaches_a_program_that_connects_by_url() -> Result<()> {
    let store = distlock::testing::TestStore::named("late")?;
    store.set_available(false);
    let error = distlock::connect("memory://late").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    let locks = distlock::connect_lazy("memory://late")?;
    assert!(locks.health().await.is_err());
    store.set_available(true);
    locks.health().await
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn a_lazy_client_opens_its_file_on_first_use() -> anyhow::Result<()> {
    let directory = tempfile::tempdir()?;
    let file = directory.path().join("locks.db");
    let locks = distlock::connect_lazy(format!("sqlite://{}", file.display()))?;
    assert!(!file.exists());
    locks.health().await?;
    assert!(file.exists());
    Ok(locks.lock("a").acquire().await?.release().await?)
}

#[cfg(all(
    feature = "redis",
    feature = "mysql",
    feature = "postgres",
    feature = "etcd",
    feature = "zookeeper"
))]
#[tokio::test]
async fn a_lazy_client_starts_before_its_store() -> anyhow::Result<()> {
    use std::time::Duration;

    use distlock_conformance::{Fault, Fixture};
    use distlock_testbed::{Setup, Testbed};

    let start_early = async |setup| {
        let testbed = Testbed::new(setup);
        let link = testbed.link("lazy").await?;
        let url = format!("{}&token_base={}", link.url, 1_i64 << 60);
        let eager = distlock::connect(testbed.url("lazy").await?).await?;
        link.proxy.apply(Fault::Cut);
        let locks = distlock::connect_lazy(url)?;
        let down = locks.health().await.unwrap_err();
        assert_eq!(down.kind(), ErrorKind::Unavailable, "{setup}: {down}");

        let ttl = Duration::from_secs(2);
        let waiter = tokio::spawn(locks.lock("a").ttl(ttl).acquire());
        tokio::time::sleep(Duration::from_millis(500)).await;
        link.proxy.restore();
        let guard = waiter.await??;
        assert!(guard.token().get() > 1 << 60, "{setup}");
        assert_eq!(locks.limits(), eager.limits(), "{setup}");
        locks.health().await?;
        anyhow::Ok((guard, link, testbed))
    };
    let held = tokio::try_join!(
        start_early(Setup::Redis),
        start_early(Setup::Mysql),
        start_early(Setup::Postgres),
        start_early(Setup::Etcd),
        start_early(Setup::Zookeeper),
    )?;
    // The watchdog needs a connection of its own to keep the locks through this.
    let held = <[_; 5]>::from(held);
    let longest = held.iter().map(|(guard, ..)| guard.valid_for()).max();
    std::thread::sleep(longest.unwrap_or_default() + Duration::from_millis(100));
    for (guard, _link, _testbed) in held {
        guard.release().await?;
    }
    Ok(())
}

#[cfg(all(feature = "redis", feature = "mysql", feature = "etcd"))]
#[tokio::test]
async fn a_release_that_could_not_connect_at_first_still_finds_a_forced_release()
-> anyhow::Result<()> {
    use std::time::Duration;

    use distlock_conformance::{Fault, Fixture};
    use distlock_testbed::{Setup, Testbed};

    for setup in [Setup::Redis, Setup::Mysql, Setup::Etcd] {
        let testbed = Testbed::new(setup);
        let link = testbed.link("unsent").await?;
        let operator = distlock::connect(testbed.url("unsent").await?).await?;
        let locks = distlock::connect(&link.url).await?;
        let guard = locks
            .lock("a")
            .ttl(Duration::from_secs(600))
            .acquire()
            .await?;
        operator.force_release("a", None).await?;

        link.proxy.apply(Fault::Cut);
        // This finds out that the old connection is dead, so the release is not sent over it.
        let probe = locks
            .lock("b")
            .wait(Duration::from_millis(1))
            .acquire()
            .await;
        assert_eq!(probe.unwrap_err().kind(), ErrorKind::Unavailable);
        let restore = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            link.proxy.restore();
        };
        let (released, ()) = tokio::join!(guard.release(), restore);
        assert_eq!(
            released.map_err(|error| error.kind()),
            Err(ErrorKind::Lost),
            "{setup:?}"
        );
    }
    Ok(())
}

#[cfg(feature = "blocking")]
mod blocking {
    use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
    use std::thread;
    use std::time::Duration;

    use distlock::blocking::{Hold, connect};
    use distlock::{CheckedRunError, ErrorKind, Result};

    #[test]
    fn threads_take_turns_with_rising_tokens() -> Result<()> {
        let locks = connect("memory://")?;
        let (counter, last_token) = (AtomicI64::new(0), AtomicI64::new(0));
        let increment = |hold: &Hold| {
            let read = counter.load(SeqCst);
            thread::yield_now();
            counter.store(read + 1, SeqCst);
            assert!(last_token.swap(hold.token().get(), SeqCst) < hold.token().get());
        };
        thread::scope(|threads| {
            for _ in 0..8 {
                threads
                    .spawn(|| (0..25).for_each(|_| locks.lock("counter").run(increment).unwrap()));
            }
        });
        assert_eq!(counter.into_inner(), 200);
        Ok(())
    }

    #[test]
    fn a_test_store_works_without_a_runtime() -> Result<()> {
        let store = distlock::testing::TestStore::named("threads")?;
        store.set_available(false);
        let locks = distlock::blocking::connect_lazy("memory://threads")?;
        assert_eq!(locks.health().unwrap_err().kind(), ErrorKind::Unavailable);
        store.set_available(true);
        let guard = locks.lock("a").acquire()?;
        store.revoke("a")?;
        assert_eq!(guard.release().unwrap_err().kind(), ErrorKind::Lost);
        Ok(())
    }

    #[cfg(feature = "redis")]
    #[test]
    fn a_credentials_callback_may_block_and_its_error_is_the_cause() -> Result<()> {
        let fetch = || {
            // This panics on a thread that runs async tasks.
            let runtime = tokio::runtime::Builder::new_current_thread().build();
            runtime.unwrap().block_on(async { Err("no token today") })
        };
        let url = "redis://me@127.0.0.1:1";
        let lazy = distlock::blocking::connect_lazy_with_credentials(url, fetch)?;
        let eager = distlock::blocking::connect_with_credentials(url, fetch);
        for error in [lazy.health().unwrap_err(), eager.unwrap_err()] {
            assert!(
                format!("{error:#}").ends_with("no token today"),
                "{error:#}"
            );
        }
        Ok(())
    }

    #[test]
    fn a_ticket_passes_to_another_client() -> Result<()> {
        let (first, last) = (connect("memory://steps")?, connect("memory://steps")?);
        let guard = first
            .lock("deploy")
            .lease(Duration::from_secs(60))
            .acquire()?;
        let ticket = guard.into_ticket()?;
        drop(first);
        assert!(last.renew_ticket(&ticket)? > Duration::from_secs(30));
        last.release_ticket(&ticket)?;
        assert!(last.status("deploy")?.is_free());
        Ok(())
    }

    #[test]
    fn only_work_that_succeeds_keeps_its_minimum_hold() -> Result<()> {
        let locks = connect("memory://")?;
        let job = || (locks.lock("job").at_least(Duration::from_secs(60))).wait(Duration::ZERO);
        let panics = || job().run_releasing_on_failure(|_| -> Result<()> { panic!("on purpose") });
        assert!(thread::scope(|threads| threads.spawn(panics).join()).is_err());
        for outcome in [Err("failed"), Ok(())] {
            assert_eq!(job().run_releasing_on_failure(|_| outcome)?, outcome);
        }
        assert!(!locks.status("job")?.is_free());
        Ok(())
    }

    #[test]
    fn a_sleeping_thread_keeps_a_renewed_lock_and_loses_a_fixed_one() -> Result<()> {
        let locks = connect("memory://")?;
        let renewed = locks.lock("a").ttl(Duration::from_secs(1)).acquire()?;
        let fixed = locks.lock("b").lease(Duration::from_secs(3)).acquire()?;
        assert_eq!(fixed.lost().kind(), ErrorKind::Lost);
        assert_eq!(renewed.owner().lock("a").acquire()?.hold_count(), 2);
        assert!(locks.lock("a").try_acquire()?.is_none());
        renewed.release()
    }

    #[test]
    fn a_stuck_holder_is_found_and_evicted() -> Result<()> {
        let locks = connect("memory://")?;
        let guard = locks
            .lock_all(["job/1", "job/2", "other"])
            .shared()
            .label("stuck")
            .acquire()?;
        assert_eq!(locks.list("job/").collect::<Result<Vec<_>>>()?.len(), 2);
        assert_eq!(
            locks.status("job/1")?.holders[0].label.as_deref(),
            Some("stuck")
        );
        assert_eq!(locks.force_release("job/1", Some(guard.token()))?.len(), 1);
        assert_eq!(guard.renew().unwrap_err().kind(), ErrorKind::Lost);
        locks.shutdown()
    }

    #[test]
    fn checked_work_that_outlives_its_lock_gives_its_value_with_the_loss() -> Result<()> {
        let locks = connect("memory://")?;
        assert_eq!(locks.lock("a").run_checked(|_| 7)?, 7);
        let short = locks.lock("a").lease(Duration::from_millis(300));
        let outlived = short.run_checked(|hold| hold.lost().kind());
        assert!(matches!(
            outlived,
            Err(CheckedRunError::Lost {
                value: ErrorKind::Lost,
                ..
            })
        ));
        Ok(())
    }

    #[test]
    fn cloning_a_guard_warns_and_does_not_keep_the_lock() -> Result<()> {
        let guard = connect("memory://")?.lock("a").acquire()?;
        #[expect(deprecated)]
        let hold: Hold = guard.clone();
        drop(guard);
        assert!(!hold.is_held());
        Ok(())
    }

    #[tokio::test]
    async fn the_last_guard_can_be_dropped_inside_a_runtime() -> Result<()> {
        let url = "memory://dropped-in-a-runtime";
        let guard = thread::spawn(move || connect(url)?.lock("a").acquire())
            .join()
            .unwrap()?;
        drop(guard);
        distlock::connect(url)
            .await?
            .lock("a")
            .wait(Duration::from_secs(10))
            .acquire()
            .await
            .map(drop)
    }
}

#[cfg(feature = "blocking")]
#[test]
fn a_blocking_leader_can_make_blocking_calls_and_is_watched() -> Result<()> {
    let locks = distlock::blocking::connect("memory://")?;
    let (mut watch, mut terms) = (locks.watch("a"), 0);
    locks.lock("a").campaign(|term| {
        let mut states = watch.by_ref().flatten().flat_map(|lock| lock.holders);
        assert!(states.any(|leader| leader.token == Some(term.token())));
        assert!(term.renew().is_ok() && !term.is_ending());
        terms += 1;
        if terms == 2 {
            assert!(locks.shutdown().is_ok());
            term.ending();
        }
    })?;
    assert!(terms == 2 && watch.next().is_none());
    Ok(())
}

#[cfg(feature = "blocking")]
#[test]
fn a_blocking_leader_that_is_stopped_keeps_its_lock_until_its_work_returns() -> Result<()> {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    let locks = distlock::blocking::connect("memory://")?;
    let (stop, mut held) = (Arc::new(AtomicBool::new(false)), Vec::new());
    locks.lock("a").campaign_until(stop.clone(), |term| {
        std::thread::scope(|scope| {
            scope.spawn(|| stop.store(true, SeqCst));
            term.ending();
        });
        held.push(term.renew().is_ok());
    })?;
    assert_eq!(held, [true]);
    assert!(locks.status("a")?.is_free());
    Ok(())
}

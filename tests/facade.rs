//! `connect`, the blocking client, and what only some of the stores can do.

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
        "postgres://me:secret@localhost",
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
        let error = distlock::connect(format!("{scheme}://127.0.0.1:1/x?typo=1"))
            .await
            .unwrap_err();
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

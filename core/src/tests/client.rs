//! Behaviour of the client that no store can change, timed exactly under a paused clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::span;

use crate::backend::{Acquired, Claim, Grant, Release, Released, Renewal, Renewed, async_trait};
use crate::{
    Client, DistLock, Error, ErrorKind, Guard, Hold, Listing, Lock, MemoryStore, Owner, Result,
    RunError,
};

const SECOND: Duration = Duration::from_secs(1);

/// Renewals of names that start with this are never answered.
const ON_DEAD_SHARD: &str = "dead/";

/// The memory store, with the three required methods alone, and faults to switch on.
#[derive(Default)]
pub(super) struct Plain {
    store: MemoryStore,
    longest_validity: Option<Duration>,
    /// Whether it queues even the claims that ask not to be.
    always_queues: bool,
    silent: AtomicBool,
    /// What the next release fails with, and whether it is carried out all the same.
    release_failure: Mutex<Option<(Error, bool)>>,
    reconnects: AtomicUsize,
}

impl Plain {
    async fn reach(&self) -> &MemoryStore {
        if self.silent.load(SeqCst) {
            std::future::pending::<()>().await;
        }
        &self.store
    }
}

#[async_trait]
impl DistLock for Plain {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        Ok(
            match self
                .reach()
                .await
                .acquire(&claim.clone().with_queueing(self.always_queues))
                .await?
            {
                Acquired::Granted(grant) => Acquired::Granted(Grant::new(
                    grant.token,
                    self.longest_validity.unwrap_or(grant.validity),
                )),
                other => other,
            },
        )
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        if renewal.claim.name().starts_with(ON_DEAD_SHARD) {
            std::future::pending::<()>().await;
        }
        let renewed = self.reach().await.renew(renewal).await?;
        Ok(self
            .longest_validity
            .filter(|_| renewed != Renewed::Gone)
            .map_or(renewed, Renewed::ValidFor))
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        let failure = self.release_failure.lock().take();
        let Some((error, arrives)) = failure else {
            return self.reach().await.release(release).await;
        };
        if arrives {
            self.store.release(release).await?;
        }
        Err(error)
    }

    fn reconnect(&self) {
        self.reconnects.fetch_add(1, SeqCst);
    }
}

fn client_on(store: Plain) -> (Client, Arc<Plain>) {
    let store = Arc::new(store);
    (Client::builder(store.clone()).build().unwrap(), store)
}

#[test]
fn handles_and_futures_cross_threads() {
    fn shareable<T: Send + Sync + 'static>(_: Option<T>) {}
    fn spawnable(_: impl Future + Send + 'static) {}
    shareable(None::<(Client, Guard, Hold, Lock, Owner, Listing, Error, RunError)>);

    let client = Client::new(MemoryStore::new()).unwrap();
    spawnable(
        client
            .lock("a")
            .run(|hold| async move { hold.lost().await }),
    );
    spawnable(async move {
        let guard = client.lock("a").acquire().await?;
        guard.renew().await?;
        guard.release().await?;
        client.list("").next_page().await?;
        client.force_release("a", None).await?;
        client.shutdown().await
    });
}

#[tokio::test(start_paused = true)]
async fn the_watchdog_follows_a_paused_clock() -> Result<()> {
    let client = Client::new(MemoryStore::new())?;
    let guard = client.lock("a").acquire().await?;
    sleep(3600 * SECOND).await;
    assert!(guard.valid_for() > 19 * SECOND);
    assert!(client.lock("a").try_acquire().await?.is_none());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn thousands_of_stuck_renewals_cost_no_other_lock() -> Result<()> {
    let (client, _) = client_on(Plain::default());
    let mut stuck = Vec::new();
    for number in 0..3000 {
        let lock = client.lock(format!("{ON_DEAD_SHARD}{number}"));
        stuck.push(lock.acquire().await?);
    }
    let last_in_line = client.lock("long").acquire().await?;
    sleep(10 * SECOND).await;
    let newcomer = client.lock("short").ttl(SECOND / 2).acquire().await?;
    sleep(25 * SECOND).await;
    assert!(stuck.iter().all(|guard| !guard.is_held()));
    assert!(last_in_line.is_held() && newcomer.is_held());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_fixed_lease_longer_than_the_store_grants_is_kept_up_and_then_released() -> Result<()> {
    let (client, store) = client_on(Plain {
        longest_validity: Some(4 * SECOND),
        ..Plain::default()
    });
    let began = Instant::now();
    let guard = client.lock("a").lease(60 * SECOND).acquire().await?;
    assert!(guard.valid_for() < 4 * SECOND);
    guard.lost().await;
    assert!((59 * SECOND..60 * SECOND).contains(&began.elapsed()));
    sleep(SECOND).await;
    assert!(store.store.list("", None).await?.locks.is_empty());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_long_fixed_lease_keeps_others_out_to_its_very_end() -> Result<()> {
    let client = Client::new(MemoryStore::new())?;
    let began = Instant::now();
    let _first = client.lock("a").lease(3600 * SECOND).acquire().await?;
    let _second = client.lock("a").acquire().await?;
    assert_eq!(began.elapsed(), 3600 * SECOND);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_wait_without_limit_reports_a_long_outage() {
    let (client, _) = client_on(Plain {
        silent: true.into(),
        ..Plain::default()
    });
    let began = Instant::now();
    let error = client.lock("a").acquire().await.unwrap_err();
    assert_eq!(
        (error.kind(), error.name(), began.elapsed()),
        (ErrorKind::Unavailable, Some("a"), 30 * SECOND)
    );
}

#[tokio::test(start_paused = true)]
async fn requests_that_time_out_together_reconnect_once() {
    let (client, store) = client_on(Plain {
        silent: true.into(),
        ..Plain::default()
    });
    let tries = (0..100).map(|number| client.lock(number.to_string()).wait(SECOND).acquire());
    assert!(
        futures_util::future::join_all(tries)
            .await
            .iter()
            .all(Result::is_err)
    );
    assert_eq!(store.reconnects.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn the_warning_comes_before_the_loss() -> Result<()> {
    let (client, store) = client_on(Plain::default());
    let guard = client.lock("a").acquire().await?;
    store.silent.store(true, SeqCst);
    guard.expiring(5 * SECOND).await;
    assert_eq!(guard.valid_for(), 5 * SECOND);
    let loss = guard.lost().await;
    let last_renewal = std::error::Error::source(&loss).unwrap().to_string();
    assert_eq!(
        (loss.kind(), &*last_renewal),
        (ErrorKind::Lost, "store unavailable: no answer came in time")
    );
    assert!(!store.store.list("", None).await?.locks.is_empty());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn finished_work_keeps_its_value_when_the_release_fails() {
    let (client, store) = client_on(Plain::default());
    let work = |_| async {
        store.silent.store(true, SeqCst);
        7
    };
    assert_eq!(client.lock("a").run(work).await.unwrap(), 7);
    assert_eq!(
        client.shutdown().await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
}

#[tokio::test(start_paused = true)]
async fn what_a_store_lacks_is_refused() {
    let (client, _) = client_on(Plain::default());
    for lock in [
        client.lock("a").shared(),
        client.lock("a").permits(2),
        client.lock("a").at_least(SECOND),
    ] {
        assert_eq!(
            lock.acquire().await.unwrap_err().kind(),
            ErrorKind::Unsupported
        );
    }
    assert_eq!(
        client.status("a").await.unwrap_err().kind(),
        ErrorKind::Unsupported
    );
}

#[tokio::test(start_paused = true)]
async fn joined_acquisitions_of_one_owner_both_get_in() -> Result<()> {
    let client = Client::new(MemoryStore::new())?;
    let _other = client.lock("a").lease(SECOND).acquire().await?;
    let me = client.owner();
    let (first, second) = tokio::try_join!(me.lock("a").acquire(), me.lock("a").acquire())?;
    assert_eq!((second.token(), second.hold_count()), (first.token(), 2));
    Ok(())
}

#[test]
fn a_thread_that_drops_a_guard_ends_only_after_the_release() {
    let store = MemoryStore::new();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let guard = runtime
        .block_on(Client::new(store.clone()).unwrap().lock("a").acquire())
        .unwrap();
    std::thread::spawn(|| drop(guard)).join().unwrap();
    assert!(
        runtime
            .block_on(store.list("", None))
            .unwrap()
            .locks
            .is_empty()
    );
}

#[test]
fn dropping_the_last_client_in_async_code_waits_only_when_the_thread_ends() {
    let (client, store) = client_on(Plain::default());
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .unwrap()
    };
    let silent = &store.silent;
    let main = async move {
        // With this lease, a release that meets the silence is tried again after 400 ms.
        let guard = client
            .lock("a")
            .ttl(SECOND * 3 / 2)
            .acquire()
            .await
            .unwrap();
        silent.store(true, SeqCst);
        let began = Instant::now();
        drop((guard, client));
        silent.store(false, SeqCst);
        began.elapsed()
    };
    let blocked = std::thread::scope(|threads| threads.spawn(|| runtime().block_on(main)).join());
    assert!(
        blocked.unwrap() < 2 * SECOND,
        "the drop waited for the store"
    );
    assert_eq!(
        runtime()
            .block_on(store.store.list("", None))
            .unwrap()
            .locks,
        []
    );
}

#[tokio::test(start_paused = true)]
async fn a_try_that_the_store_queues_is_withdrawn_at_once() -> Result<()> {
    let (client, store) = client_on(Plain {
        always_queues: true,
        ..Plain::default()
    });
    let _holder = client.lock("a").acquire().await?;
    let began = Instant::now();
    assert!(client.lock("a").try_acquire().await?.is_none());
    assert_eq!(began.elapsed(), Duration::ZERO);
    assert_eq!(store.store.list("", None).await?.locks[0].waiters, []);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_resent_release_reports_a_loss_unless_the_first_try_may_explain_it() -> Result<()> {
    let broken = || Error::unavailable("the connection broke");
    for (evicted, first_try, expected) in [
        (
            true,
            (broken().with_unsent(true), false),
            Err(ErrorKind::Lost),
        ),
        (false, (broken().with_unsent(true), false), Ok(())),
        (false, (broken(), true), Ok(())),
    ] {
        let (client, store) = client_on(Plain::default());
        let guard = client.lock("a").acquire().await?;
        if evicted {
            Client::new(store.store.clone())?
                .force_release("a", None)
                .await?;
        }
        *store.release_failure.lock() = Some(first_try);
        assert_eq!(
            guard.release().await.map_err(|error| error.kind()),
            expected
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_loss_of_one_name_outranks_a_failure_to_release_another() -> Result<()> {
    let (client, store) = client_on(Plain::default());
    let both = client.lock_all(["a", "b"]).acquire().await?;
    Client::new(store.store.clone())?
        .force_release("b", None)
        .await?;
    *store.release_failure.lock() = Some((Error::denied("not this key"), false));
    assert_eq!(both.release().await.unwrap_err().kind(), ErrorKind::Lost);
    Ok(())
}

/// A subscriber that uses the client, and so would deadlock under one of its mutexes.
struct ChecksOnEachEvent(Hold, Arc<AtomicUsize>);

impl tracing::Subscriber for ChecksOnEachEvent {
    fn event(&self, _: &tracing::Event<'_>) {
        self.1.fetch_add(usize::from(!self.0.is_held()), SeqCst);
    }

    fn enabled(&self, metadata: &tracing::Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_may_look_at_the_lock_whose_loss_it_logs() -> Result<()> {
    let guard = Client::new(MemoryStore::new())?
        .lock("a")
        .lease(SECOND)
        .acquire()
        .await?;
    let seen_lost = Arc::new(AtomicUsize::new(0));
    // With one subscriber, `tracing` lets whichever test's thread comes first turn an event off.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let _logging =
        tracing::subscriber::set_default(ChecksOnEachEvent(guard.hold(), seen_lost.clone()));
    guard.lost().await;
    assert_eq!(seen_lost.load(SeqCst), 1);
    Ok(())
}

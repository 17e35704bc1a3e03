//! Campaigns and watches, timed exactly under a paused clock.

use std::future::{pending, ready};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::backend::{Acquired, Claim, Release, Released, Renewal, Renewed, async_trait};
use crate::{
    Client, DistLock, Error, ErrorKind, Limits, LockStatus, MemoryStore, Name, Result, Watch,
};

const SECOND: Duration = Duration::from_secs(1);

/// A sharded memory store, which never answers a read of `dead`, and can be made to fail.
#[derive(Default)]
struct Faulty {
    store: MemoryStore,
    failure: Mutex<Option<ErrorKind>>,
    reads: AtomicUsize,
}

impl Faulty {
    fn with_client() -> Result<(Arc<Self>, Client)> {
        let store = Arc::new(Self::default());
        Ok((store.clone(), Client::builder(store).build()?))
    }

    fn fail(&self, kind: impl Into<Option<ErrorKind>>) {
        *self.failure.lock() = kind.into();
    }

    fn reach(&self) -> Result<&MemoryStore> {
        (self.failure.lock()).map_or(Ok(&self.store), |kind| Err(Error::new(kind, "on purpose")))
    }
}

#[async_trait]
impl DistLock for Faulty {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        self.reach()?.acquire(claim).await
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        self.reach()?.renew(renewal).await
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        self.reach()?.release(release).await
    }

    fn limits(&self) -> Limits {
        let mut limits = self.store.limits();
        limits.sharded = true;
        limits
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        self.reads.fetch_add(1, SeqCst);
        if name.as_str() == "dead" {
            pending::<()>().await;
        }
        self.reach()?.inspect(name).await
    }
}

/// The number of holders in the next state, which must come within 2 s.
async fn next(watch: &mut Watch) -> Option<Result<usize, ErrorKind>> {
    let state = timeout(2 * SECOND, watch.next()).await.expect("a state")?;
    Some(state.map(|it| it.holders.len()).map_err(|it| it.kind()))
}

#[tokio::test(start_paused = true)]
async fn a_new_holder_is_seen_within_a_second_beside_a_dead_shard() -> Result<()> {
    let (_, client) = Faulty::with_client()?;
    let (mut dead, mut watch) = (client.watch("dead"), client.watch("x"));
    assert_eq!(next(&mut watch).await, Some(Ok(0)));
    assert_eq!(next(&mut dead).await, Some(Err(ErrorKind::Unavailable)));
    let (_guard, began) = (client.lock("x").acquire().await?, Instant::now());
    assert_eq!(next(&mut watch).await, Some(Ok(1)));
    assert!(began.elapsed() < SECOND);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_second_watch_starts_at_the_present_and_a_slow_one_skips_to_it() -> Result<()> {
    let client = Client::new(MemoryStore::new())?;
    let mut slow = client.watch("x");
    assert_eq!(next(&mut slow).await, Some(Ok(0)));
    let mut guards = Vec::new();
    for holders in 1..=3 {
        guards.push(client.lock("x").shared().acquire().await?);
        assert_eq!(next(&mut client.watch("x")).await, Some(Ok(holders)));
        sleep(SECOND).await;
    }
    assert_eq!(next(&mut slow).await, Some(Ok(3)));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_watch_reports_an_outage_once_and_ends_on_other_errors() -> Result<()> {
    let (store, client) = Faulty::with_client()?;
    let mut watch = client.watch("x");
    assert_eq!(next(&mut watch).await, Some(Ok(0)));
    store.fail(ErrorKind::Unavailable);
    assert_eq!(next(&mut watch).await, Some(Err(ErrorKind::Unavailable)));
    assert!(timeout(100 * SECOND, watch.next()).await.is_err());
    store.fail(None);
    assert_eq!(next(&mut watch).await, Some(Ok(0)));
    store.fail(ErrorKind::Denied);
    assert_eq!(next(&mut watch).await, Some(Err(ErrorKind::Denied)));
    assert_eq!(next(&mut watch).await, None);

    let mut unnamed = client.watch("");
    assert_eq!(next(&mut unnamed).await, Some(Err(ErrorKind::Invalid)));
    assert_eq!(next(&mut unnamed).await, None);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_dropped_watch_is_read_no_more_and_a_shutdown_ends_the_rest() -> Result<()> {
    let (store, client) = Faulty::with_client()?;
    assert_eq!(next(&mut client.watch("x")).await, Some(Ok(0)));
    sleep(10 * SECOND).await;
    assert_eq!(store.reads.load(SeqCst), 1);

    let mut watch = client.watch("x");
    assert_eq!(next(&mut watch).await, Some(Ok(0)));
    let (state, shut_down) = tokio::join!(next(&mut watch), client.shutdown());
    assert_eq!(state, None);
    shut_down
}

#[test]
fn a_watch_outlives_the_runtime_that_began_it() -> Result<()> {
    let runtime = || tokio::runtime::Runtime::new().expect("a runtime");
    let client = Client::new(MemoryStore::new())?;
    let mut watch = client.watch("x");
    assert_eq!(runtime().block_on(next(&mut watch)), Some(Ok(0)));
    let _guard = runtime().block_on(client.lock("x").acquire())?;
    assert_eq!(runtime().block_on(next(&mut watch)), Some(Ok(1)));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_leader_is_warned_then_dropped_and_leads_again_after_a_long_outage() -> Result<()> {
    let (store, client) = Faulty::with_client()?;
    let warnings = &Mutex::new(Vec::new());
    let lock = client.lock("x").ttl(3 * SECOND).wait(Duration::ZERO);
    let campaign = lock.campaign(|term| async move {
        term.ending().await;
        warnings.lock().push((term.is_ending(), term.valid_for()));
        sleep(SECOND).await;
        panic!("the work outlasted its term");
    });
    let faults = async {
        sleep(10 * SECOND).await;
        store.fail(ErrorKind::Unavailable);
        sleep(200 * SECOND).await;
        store.fail(None);
        sleep(2 * SECOND).await;
        assert!(!client.status("x").await?.is_free());
        client.shutdown().await
    };
    tokio::try_join!(campaign, faults)?;
    assert!(matches!(warnings.lock()[..], [(true, left)] if left > SECOND * 9 / 10));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn wrong_credentials_and_bad_input_end_a_campaign() -> Result<()> {
    let (store, client) = Faulty::with_client()?;
    for lock in [client.lock(""), client.lock("x").ttl(Duration::ZERO)] {
        let error = lock.campaign(|_| pending()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
    }
    let campaign = client.lock("x").campaign(|_| {
        store.fail(ErrorKind::Denied);
        pending()
    });
    assert_eq!(campaign.await.unwrap_err().kind(), ErrorKind::Denied);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_stop_lets_the_leader_wind_down_for_a_third_of_the_lease() -> Result<()> {
    let client = Client::new(MemoryStore::new())?;
    for (needs, gets) in [(2, 2), (60, 10)] {
        let began = Instant::now();
        let work = |term: crate::Term| async move {
            term.ending().await;
            sleep(needs * SECOND).await;
            assert!(term.is_held());
        };
        client.lock("x").campaign_until(sleep(SECOND), work).await?;
        assert_eq!((began.elapsed() - SECOND).as_secs(), gets);
        assert!(client.status("x").await?.is_free());
    }

    let _leader = client.lock("x").acquire().await?;
    let standby = client
        .lock("x")
        .campaign_until(sleep(SECOND), |_| pending());
    standby.await?;
    sleep(SECOND).await;
    assert_eq!(client.status("x").await?.waiters, []);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn work_that_returns_at_once_is_paced() -> Result<()> {
    let (client, mut terms) = (Client::new(MemoryStore::new())?, 0);
    let count = |_| {
        terms += 1;
        ready(())
    };
    let lock = client.lock("x");
    lock.campaign_until(sleep(10 * SECOND), count).await?;
    assert!((20..=41).contains(&terms), "{terms} terms");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_successor_gets_as_long_to_wind_down_as_the_first_leader() -> Result<()> {
    let client = Client::new(MemoryStore::new())?;
    let first = client.lock("x").acquire().await?;
    // By then the successor's place in the queue has used up a quarter of its lease.
    let hand_over = async {
        sleep(8 * SECOND).await;
        first.release().await
    };
    let (lock, began) = (client.lock("x"), Instant::now());
    let campaign = lock.campaign_until(sleep(20 * SECOND), |_| pending());
    tokio::try_join!(campaign, hand_over)?;
    assert_eq!(began.elapsed().as_secs(), 30);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_short_maximum_hold_does_not_begin_with_its_warning() -> Result<()> {
    let lock = Client::new(MemoryStore::new())?.lock("x");
    let mut warned = Vec::new();
    let work = |term: crate::Term| {
        warned.push(term.is_ending());
        pending()
    };
    let short = lock.at_most(SECOND / 5);
    short.campaign_until(sleep(SECOND / 10), work).await?;
    assert_eq!(warned, [false]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_term_that_is_ending_stays_so_when_renewals_recover() -> Result<()> {
    let (store, client) = Faulty::with_client()?;
    let (store, seen) = (&store, &Mutex::new(Vec::new()));
    let work = |term: crate::Term| async move {
        store.fail(ErrorKind::Unavailable);
        term.ending().await;
        store.fail(None);
        sleep(15 * SECOND).await;
        seen.lock().push((term.is_held(), term.is_ending()));
        pending().await
    };
    let (lock, stop) = (client.lock("x"), sleep(36 * SECOND));
    lock.campaign_until(stop, work).await?;
    assert_eq!(*seen.lock(), [(true, true)]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_resigned_term_is_ending_at_once() -> Result<()> {
    let (lock, mut seen) = (Client::new(MemoryStore::new())?.lock("x"), Vec::new());
    let work = |term: crate::Term| {
        term.resign();
        seen.push(term.is_ending());
        pending()
    };
    lock.campaign_until(sleep(SECOND / 10), work).await?;
    assert_eq!(seen, [true]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_watch_sees_a_release_that_leaves_a_minimum_hold() -> Result<()> {
    let client = Client::new(MemoryStore::new())?;
    let guard = client.lock("x").at_least(60 * SECOND).acquire().await?;
    let mut watch = client.watch("x");
    assert_eq!(next(&mut watch).await, Some(Ok(1)));
    guard.release().await?;
    let state = timeout(SECOND, watch.next()).await.expect("a change");
    assert_eq!(state.expect("a state")?.holders[0].hold_count, 0);
    Ok(())
}

//! A client that is asked for more than its store can do. The clock is paused, so every figure here
//! is a count.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::backend::{
    Acquired, Batcher, Carrier, Claim, Priority, Release, Released, Renewal, Renewed, async_trait,
};
use crate::{Client, DistLock, Error, ErrorKind, Guard, Limits, MemoryStore, Name, Result};

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);

/// Acquires of names that start with this cannot connect.
const ON_DEAD_SHARD: &str = "dead/";

/// The memory store behind one connection, where each batch and each request in it takes time.
struct Slow {
    store: MemoryStore,
    link: Batcher<Link>,
    sharded: bool,
    acquires: AtomicUsize,
    releases: AtomicUsize,
}

struct Link {
    micros_per_request: AtomicU64,
    cut: AtomicBool,
    silent: AtomicBool,
}

#[async_trait]
impl Carrier for Link {
    type Request = Priority;
    type Reply = ();

    async fn carry(&self, batch: Vec<Priority>) -> Result<Vec<()>> {
        if self.cut.load(SeqCst) {
            return Err(Error::unavailable("the link is cut"));
        }
        while self.silent.load(SeqCst) {
            sleep(SECOND / 10).await;
        }
        let micros = self.micros_per_request.load(SeqCst) * batch.len() as u64;
        sleep(MILLISECOND + Duration::from_micros(micros)).await;
        Ok(vec![(); batch.len()])
    }

    fn priority(&self, request: &Priority) -> Priority {
        *request
    }
}

#[async_trait]
impl DistLock for Slow {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        self.acquires.fetch_add(1, SeqCst);
        if claim.name().starts_with(ON_DEAD_SHARD) {
            return Err(Error::unavailable("connection refused").with_unsent(true));
        }
        self.link.submit(Priority::Other).await?;
        self.store.acquire(claim).await
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        self.link.submit(Priority::Renewal).await?;
        self.store.renew(renewal).await
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        self.releases.fetch_add(1, SeqCst);
        self.link.submit(Priority::Release).await?;
        self.store.release(release).await
    }

    fn limits(&self) -> Limits {
        Limits {
            sharded: self.sharded,
            ..self.store.limits()
        }
    }
}

/// The store answers about 2,000 requests a second.
fn slow_client() -> (Client, Arc<Slow>) {
    slow_client_on(false)
}

fn slow_client_on(sharded: bool) -> (Client, Arc<Slow>) {
    fastrand::seed(1);
    let link = Link {
        micros_per_request: 500.into(),
        cut: false.into(),
        silent: false.into(),
    };
    let store = Arc::new(Slow {
        store: MemoryStore::new(),
        link: Batcher::new(link, 1, 256),
        sharded,
        acquires: 0.into(),
        releases: 0.into(),
    });
    (Client::builder(store.clone()).build().unwrap(), store)
}

async fn try_many(client: &Client, count: usize, ttl: Duration) -> (Vec<Guard>, Vec<Error>) {
    let tries =
        (0..count).map(|number| client.lock(format!("held/{number}")).ttl(ttl).try_acquire());
    let outcomes: Vec<_> = stream::iter(tries).buffer_unordered(500).collect().await;
    let errors = outcomes
        .iter()
        .filter_map(|it| it.as_ref().err().cloned())
        .collect();
    (outcomes.into_iter().flatten().flatten().collect(), errors)
}

fn count_held(guards: &[Guard]) -> usize {
    guards.iter().filter(|guard| guard.is_held()).count()
}

fn is_overloaded(error: &Error) -> bool {
    error.kind() == ErrorKind::Unavailable && error.to_string().contains("overloaded")
}

async fn grants_on_a_hot_lock(tasks: usize) -> usize {
    let (client, store) = slow_client();
    let (bystanders, _) = try_many(&client, 100, 3 * SECOND).await;
    let grants = Arc::new(AtomicUsize::new(0));
    let mut crowd = JoinSet::<()>::new();
    for _ in 0..tasks {
        let (client, grants) = (client.clone(), grants.clone());
        crowd.spawn(async move {
            loop {
                let lock = client
                    .lock("hot")
                    .wait(MILLISECOND * fastrand::u32(200..2000));
                match lock.run_checked(|_| sleep(2 * MILLISECOND)).await {
                    Ok(()) => _ = grants.fetch_add(1, SeqCst),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}"),
                }
            }
        });
    }
    sleep(3 * SECOND).await;
    let before = grants.load(SeqCst);
    sleep(3 * SECOND).await;
    assert!(crowd.try_join_next().is_none());
    assert_eq!(count_held(&bystanders), 100);
    let status = store
        .store
        .inspect(&Name::new("hot").unwrap())
        .await
        .unwrap();
    assert!(
        status.waiters.len() <= 2 * 32,
        "32 wait, and as many can be on their way out"
    );
    grants.load(SeqCst) - before
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_thousands_gets_half_the_grants_of_fifty() {
    let (few, many) = (
        grants_on_a_hot_lock(50).await,
        grants_on_a_hot_lock(5000).await,
    );
    assert!(
        few > 300 && 2 * many >= few,
        "{few} grants, and then {many}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_crowd_is_served_in_arrival_order() {
    let (client, _) = slow_client();
    let order = Mutex::new(Vec::new());
    let order = &order;
    let turn = |number| {
        client
            .lock("a")
            .run(move |_| async move { order.lock().push(number) })
    };
    for outcome in join_all((0..300).map(turn)).await {
        outcome.unwrap();
    }
    assert_eq!(*order.lock(), Vec::from_iter(0..300));
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_readers_all_hold_together() {
    let (client, _) = slow_client();
    let writer = client.lock("a").lease(SECOND).acquire().await.unwrap();
    let readers = join_all((0..300).map(|_| client.lock("a").shared().acquire())).await;
    assert!(!writer.is_held());
    assert_eq!(
        count_held(&Result::<Vec<_>>::from_iter(readers).unwrap()),
        300
    );
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_hurried_readers_is_not_told_that_a_free_lock_is_busy() {
    let (client, _) = slow_client();
    let readers =
        join_all((0..500).map(|_| client.lock("a").shared().wait(20 * MILLISECOND).acquire()));
    assert_eq!(
        count_held(&Result::<Vec<_>>::from_iter(readers.await).unwrap()),
        500
    );
}

#[tokio::test(start_paused = true)]
async fn a_try_does_not_jump_the_queue_in_the_client() {
    let (client, store) = slow_client();
    let _holder = client.lock("a").acquire().await.unwrap();
    let _crowd = JoinSet::from_iter((0..40).map(|_| client.lock("a").acquire()));
    sleep(SECOND).await;
    // Leaves the lock free in the store, where 32 of the crowd were waiting.
    let name = Name::new("a").unwrap();
    let status = store.store.inspect(&name).await.unwrap();
    for claim in status.waiters.iter().chain(&status.holders) {
        store.store.evict(&name, &claim.id).await.unwrap();
    }
    assert!(client.lock("a").try_acquire().await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn callers_of_a_dead_shard_hold_up_no_others_and_need_no_release() {
    let (client, store) = slow_client_on(true);
    let mut callers = JoinSet::new();
    for number in 0..1000 {
        callers.spawn(
            client
                .lock(format!("{ON_DEAD_SHARD}{number}"))
                .try_acquire(),
        );
        sleep(10 * MILLISECOND).await;
    }
    let began = Instant::now();
    let _healthy = client.lock("a").try_acquire().await.unwrap().unwrap();
    assert!(began.elapsed() < 10 * MILLISECOND);
    assert!(callers.join_all().await.iter().all(Result::is_err));
    assert_eq!(store.releases.load(SeqCst), 0);
}

#[tokio::test(start_paused = true)]
async fn a_whole_crowd_hears_of_an_outage() {
    for wait in [2 * SECOND, Duration::MAX] {
        let (client, store) = slow_client();
        let _holder = client
            .lock("a")
            .lease(3600 * SECOND)
            .acquire()
            .await
            .unwrap();
        let began = Instant::now();
        let fall_silent = sleep(SECOND).map(|()| store.link.carrier().silent.store(true, SeqCst));
        let crowd = join_all((0..300).map(|_| client.lock("a").wait(wait).acquire()));
        for outcome in tokio::join!(crowd, fall_silent).0 {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Unavailable);
        }
        // Waiters without a limit notice when they next renew their places.
        assert!(began.elapsed() <= wait.min(39 * SECOND) + SECOND);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_leaves_no_tasks_and_few_releases() {
    // A cut shows at once. Silence shows at the first timeout, and one window has left by then.
    for (is_cut, most_sent) in [(true, 300), (false, 600)] {
        let (client, store) = slow_client();
        let (holds, _) = try_many(&client, 100, 40 * SECOND).await;
        let link = store.link.carrier();
        let fault = if is_cut { &link.cut } else { &link.silent };
        let tasks = || Handle::current().metrics().num_alive_tasks();
        let (tasks_before, acquires_before) = (tasks(), store.acquires.load(SeqCst));

        fault.store(true, SeqCst);
        let mut callers = JoinSet::new();
        for number in 0..20_000 {
            callers.spawn(client.lock(number.to_string()).wait(SECOND / 5).acquire());
            if number % 10 == 0 {
                sleep(10 * MILLISECOND).await;
            }
        }
        for outcome in callers.join_all().await {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Unavailable);
        }
        let (sent, tasks_left) = (
            store.acquires.load(SeqCst) - acquires_before,
            tasks().saturating_sub(tasks_before),
        );
        assert!(
            sent <= most_sent && tasks_left <= 100,
            "{sent} sent, {tasks_left} tasks"
        );

        fault.store(false, SeqCst);
        sleep(5 * SECOND).await;
        let releases = store.releases.load(SeqCst);
        sleep(60 * SECOND).await;
        assert_eq!(store.releases.load(SeqCst), releases);
        assert_eq!(count_held(&holds), 100);
        assert_eq!(store.store.list("", None).await.unwrap().locks.len(), 100);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pending_release_goes_when_its_claim_has_expired() {
    let (client, store) = slow_client();
    let guard = client.lock("a").ttl(3 * SECOND).acquire().await.unwrap();
    store.link.carrier().cut.store(true, SeqCst);
    drop(guard);
    sleep(5 * SECOND).await;
    let releases = store.releases.load(SeqCst);
    client.shutdown().await.unwrap();
    assert!(releases > 1 && store.releases.load(SeqCst) == releases);
}

#[tokio::test(start_paused = true)]
async fn a_client_keeps_what_it_can_renew_and_refuses_the_rest() {
    let (client, _) = slow_client();
    let (mut guards, refusals) = try_many(&client, 20_000, 3 * SECOND).await;
    assert!(!refusals.is_empty() && refusals.iter().all(is_overloaded));
    sleep(9 * SECOND).await;
    assert!(
        guards.len() >= 2000 && count_held(&guards) == guards.len(),
        "{} of {}",
        count_held(&guards),
        guards.len()
    );

    let began = Instant::now();
    assert!(is_overloaded(
        &client.lock("more").acquire().await.unwrap_err()
    ));
    assert_eq!(began.elapsed(), Duration::ZERO);

    guards.truncate(100);
    sleep(SECOND).await;
    client
        .lock("more")
        .wait(5 * SECOND)
        .acquire()
        .await
        .map(drop)
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_store_that_slows_down_costs_only_the_excess() {
    let (client, store) = slow_client();
    let micros_per_request = &store.link.carrier().micros_per_request;
    micros_per_request.store(50, SeqCst);
    let (guards, _) = try_many(&client, 10_000, 3 * SECOND).await;
    assert_eq!(guards.len(), 10_000);
    // All fall due together, and now it can renew 4,000 in the two seconds that they have left.
    micros_per_request.store(500, SeqCst);
    sleep(15 * SECOND).await;
    assert!(
        (3500..6000).contains(&count_held(&guards)),
        "{} are held",
        count_held(&guards)
    );
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_new_claims_is_served_at_the_full_rate() {
    let (client, store) = slow_client();
    let mut callers = JoinSet::new();
    for number in 0..20_000 {
        callers.spawn(client.lock(number.to_string()).try_acquire());
    }
    let outcomes = callers.join_all().await;
    let granted = outcomes.iter().flatten().count();
    assert!(
        outcomes
            .iter()
            .filter_map(|it| it.as_ref().err())
            .all(is_overloaded)
    );
    assert!(granted >= 8000, "{granted} were granted");
    assert_eq!(
        (store.acquires.load(SeqCst), store.releases.load(SeqCst)),
        (granted, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_store_too_slow_for_a_full_window_goes_on_granting() {
    let (client, store) = slow_client();
    // 250 requests a second, so a full window takes twice as long as a try may.
    store.link.carrier().micros_per_request.store(4000, SeqCst);
    let grants = Arc::new(AtomicUsize::new(0));
    let mut crowd = JoinSet::<()>::new();
    for number in 0..1000 {
        let (client, grants) = (client.clone(), grants.clone());
        crowd.spawn(async move {
            loop {
                let lock = client.lock(number.to_string()).lease(2 * SECOND);
                if lock.wait(SECOND).acquire().await.is_ok() {
                    grants.fetch_add(1, SeqCst);
                }
            }
        });
    }
    sleep(30 * SECOND).await;
    // With a request each way, the store has time for 3,750.
    let grants = grants.load(SeqCst);
    assert!(grants >= 1500, "{grants} were granted");
}

#[test]
fn an_exit_waits_for_as_long_as_releases_are_answered() {
    let (client, store) = slow_client();
    let micros_per_request = &store.link.carrier().micros_per_request;
    micros_per_request.store(0, SeqCst);
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .unwrap()
    };
    std::thread::scope(|threads| {
        let main = || {
            runtime().block_on(async {
                let client = client;
                let (guards, _) = try_many(&client, 3000, 3600 * SECOND).await;
                assert_eq!(guards.len(), 3000);
                // Three seconds in all, which is more than an exit waits for a silent store.
                micros_per_request.store(1000, SeqCst);
            })
        };
        threads.spawn(main).join().unwrap();
    });
    assert_eq!(
        runtime()
            .block_on(store.store.list("", None))
            .unwrap()
            .locks,
        []
    );
}

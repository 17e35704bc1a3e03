//! How often a waiter polls, and how much it reads, by where it stands in its queue.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::backend::{
    Acquired, Claim, Place, Poller, Queue, QueueReader, QueuedClaim, Waiters, Wake, async_trait,
};
use crate::{Mode, Name, Result, Token};

const HEAD: usize = 4;
const LEASE: Duration = Duration::from_secs(30);

#[derive(Default)]
struct State {
    claims: Vec<QueuedClaim>,
    requests: usize,
    claims_read: usize,
}

/// One lock's queue, whose claims never expire.
#[derive(Clone, Default)]
struct Store(Arc<Mutex<State>>);

#[async_trait]
impl QueueReader for Store {
    const BUSY_PAUSE: Duration = Duration::from_millis(1);
    const IDLE_PAUSE: Duration = Duration::from_millis(40);
    const FAR_PAUSE: Duration = Duration::from_millis(750);
    const NEAR_TURNS: f64 = (HEAD - 1) as f64;

    async fn look(&self, _: Vec<Name>) -> Result<Vec<Queue>> {
        let mut state = self.0.lock();
        let whole = Queue::new(state.claims.clone(), Duration::ZERO);
        let length = HEAD.max(whole.split().0.len() + 1);
        let head: Vec<_> = state.claims.iter().take(length).cloned().collect();
        state.requests += 1;
        state.claims_read += head.len();
        Ok(vec![Queue::new(head, Duration::ZERO)])
    }

    async fn turns_ahead(&self, _: &Name, token: Token) -> Result<f64> {
        let mut state = self.0.lock();
        state.requests += 1;
        let ahead = state.claims.iter().filter(|claim| claim.token < token);
        Ok(ahead.map(|claim| 1.0 / claim.mode.capacity() as f64).sum())
    }
}

/// A reader that gives only what the trait requires.
struct Minimal(Store);

#[async_trait]
impl QueueReader for Minimal {
    const BUSY_PAUSE: Duration = Store::BUSY_PAUSE;
    const IDLE_PAUSE: Duration = Store::IDLE_PAUSE;

    async fn look(&self, names: Vec<Name>) -> Result<Vec<Queue>> {
        self.0.look(names).await
    }
}

impl Store {
    fn with(modes: &[Mode]) -> Self {
        let store = Self::default();
        modes.iter().for_each(|&mode| _ = store.add(mode));
        store
    }

    fn add(&self, mode: Mode) -> (Claim, Token) {
        let claim = Claim::new(Name::new("x").unwrap(), mode, LEASE, "test".into());
        let claims = &mut self.0.lock().claims;
        let token = Token::new(claims.last().map_or(1, |last| last.token.get() + 1));
        claims.push(QueuedClaim::new(claim.id(), token, mode, LEASE));
        (claim, token)
    }

    /// Queues a waiter, whose task ends when it is granted.
    fn wait(&self, reader: impl QueueReader, mode: Mode) -> JoinHandle<()> {
        let (claim, token) = self.add(mode);
        let poller = Poller::new(reader, Waiters::default());
        tokio::spawn(async move {
            let queued = Acquired::Queued(Place::new(token, LEASE));
            let Acquired::Queued(place) = poller.watch(&claim, queued) else {
                panic!("the poller changed the answer");
            };
            assert_eq!(place.wake.unwrap().await, Wake::Granted(token));
        })
    }

    fn remove_first(&self, count: usize) {
        self.0.lock().claims.drain(..count);
    }
}

async fn time_until_granted(waiter: JoinHandle<()>) -> Duration {
    let start = Instant::now();
    let granted = tokio::time::timeout(LEASE, waiter).await;
    granted.expect("it was never woken").unwrap();
    start.elapsed()
}

#[tokio::test(start_paused = true)]
async fn a_waiter_far_back_reads_one_head_and_then_seldom_counts() {
    for mode in [Mode::Exclusive, Mode::Permits(3)] {
        let store = Store::with(&[mode; 200]);
        let _waiter = store.wait(store.clone(), mode);
        sleep(40 * Store::FAR_PAUSE).await;
        let state = store.0.lock();
        assert_eq!(state.claims_read, HEAD, "{mode}");
        assert!(state.requests <= 45, "{mode}: {}", state.requests);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_far_back_notices_when_all_ahead_leave_at_once() {
    for waited_ms in (0..3000).step_by(100) {
        let store = Store::with(&[Mode::Exclusive; 200]);
        let waiter = store.wait(store.clone(), Mode::Exclusive);
        sleep(Duration::from_millis(waited_ms)).await;
        store.remove_first(200);
        assert!(time_until_granted(waiter).await <= Store::FAR_PAUSE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_does_not_sleep_through_its_turn_in_a_steady_queue() {
    for turn in [1, 3, 10, 60, 200].map(Duration::from_millis) {
        let store = Store::with(&[Mode::Exclusive; 200]);
        let waiter = store.wait(store.clone(), Mode::Exclusive);
        for _ in 0..200 {
            sleep(turn).await;
            store.remove_first(1);
        }
        let late = time_until_granted(waiter).await;
        assert!(
            late <= 2 * Store::BUSY_PAUSE + turn / 8,
            "{turn:?}: {late:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_next_stays_quick_behind_any_number_of_claims() {
    let readers_behind_a_writer = [&[Mode::Exclusive][..], &[Mode::Shared; 200]].concat();
    for (ahead, mode, leaving) in [
        (&[Mode::Shared; 200][..], Mode::Exclusive, 200),
        (&[Mode::Permits(200); 200], Mode::Permits(200), 1),
        (&readers_behind_a_writer, Mode::Shared, 1),
    ] {
        let store = Store::with(ahead);
        let waiter = store.wait(store.clone(), mode);
        sleep(LEASE).await;
        store.remove_first(leaving);
        assert!(
            time_until_granted(waiter).await <= Store::IDLE_PAUSE,
            "{mode}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_cannot_count_keeps_to_its_idle_pause() {
    let store = Store::with(&[Mode::Exclusive; 200]);
    let waiter = store.wait(Minimal(store.clone()), Mode::Exclusive);
    sleep(LEASE).await;
    store.remove_first(200);
    assert!(time_until_granted(waiter).await <= Store::IDLE_PAUSE);
}

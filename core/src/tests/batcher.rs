use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::backend::{Backlog, Batcher, Carrier, Priority, async_trait};
use crate::{ErrorKind, Result};

const ROUND_TRIP: Duration = Duration::from_secs(1);
const UNANSWERED: u32 = 0;

#[derive(Default)]
struct Doubler(Mutex<Vec<Vec<u32>>>);

#[async_trait]
impl Carrier for Doubler {
    type Request = u32;
    type Reply = u32;

    async fn carry(&self, batch: Vec<u32>) -> Result<Vec<u32>> {
        self.0.lock().push(batch.clone());
        if batch.contains(&UNANSWERED) {
            std::future::pending::<()>().await;
        }
        sleep(ROUND_TRIP).await;
        Ok(batch.iter().map(|number| number * 2).collect())
    }
}

#[tokio::test(start_paused = true)]
async fn requests_that_wait_together_travel_together() {
    let batcher = Batcher::new(Doubler::default(), 1, 3);
    let replies = join_all((1..=5).map(|number| batcher.submit(number))).await;
    assert_eq!(
        replies.into_iter().collect::<Result<Vec<_>>>().unwrap(),
        [2, 4, 6, 8, 10]
    );
    assert_eq!(*batcher.carrier().0.lock(), [vec![1, 2, 3], vec![4, 5]]);
}

#[tokio::test(start_paused = true)]
async fn a_lone_caller_takes_one_lane_and_leaves_the_other_free() {
    let batcher = Batcher::new(Doubler::default(), 2, 10);
    let tasks = tokio::runtime::Handle::current().metrics();
    assert_eq!(batcher.submit(1).await.unwrap(), 2);
    assert!(
        timeout(ROUND_TRIP, batcher.submit(UNANSWERED))
            .await
            .is_err()
    );
    assert_eq!(tasks.num_alive_tasks(), 1);
    assert_eq!(batcher.submit(2).await.unwrap(), 4);
}

#[tokio::test(start_paused = true)]
async fn two_callers_that_start_apart_come_to_share_batches() {
    let batcher = Batcher::new(Doubler::default(), 1, 10);
    let twice = async |number, delay| {
        sleep(delay).await;
        batcher.submit(number).await.unwrap();
        batcher.submit(number).await.unwrap();
    };
    tokio::join!(twice(1, Duration::ZERO), twice(2, ROUND_TRIP / 2));
    assert_eq!(*batcher.carrier().0.lock(), [vec![1], vec![2, 1], vec![2]]);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_carries_its_request_needs_no_task_and_holds_up_nobody() {
    let batcher = Batcher::new(Doubler::default(), 1, 10);
    let tasks = tokio::runtime::Handle::current().metrics();
    let mut neglected = pin!(batcher.carry_or_submit(1));
    assert!(neglected.as_mut().now_or_never().is_none());
    assert_eq!(tasks.num_alive_tasks(), 0);

    let others = try_join_all([2, 3].map(|number| batcher.carry_or_submit(number)));
    assert_eq!(others.await.unwrap(), [4, 6]);
    assert_eq!(neglected.await.unwrap(), 2);
    assert_eq!(*batcher.carrier().0.lock(), [vec![1], vec![2, 3]]);
}

#[tokio::test(start_paused = true)]
async fn a_task_finishes_what_a_cancelled_caller_was_carrying() {
    let batcher = Batcher::new(Doubler::default(), 1, 10);
    let tasks = tokio::runtime::Handle::current().metrics();
    assert!(batcher.carry_or_submit(1).now_or_never().is_none());
    sleep(ROUND_TRIP / 2).await;
    assert_eq!(tasks.num_alive_tasks(), 1);
    sleep(ROUND_TRIP).await;
    assert_eq!(tasks.num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_request_cancelled_before_it_leaves_is_not_sent() {
    let batcher = Batcher::new(Doubler::default(), 1, 10);
    assert!(timeout(ROUND_TRIP / 4, batcher.submit(1)).await.is_err());
    assert!(timeout(ROUND_TRIP / 4, batcher.submit(2)).await.is_err());
    assert_eq!(batcher.submit(3).await.unwrap(), 6);
    assert_eq!(*batcher.carrier().0.lock(), [[1], [3]]);
}

#[tokio::test(start_paused = true)]
async fn abort_frees_a_stuck_lane() {
    let batcher = Batcher::new(Doubler::default(), 1, 1);
    let abort = async {
        sleep(ROUND_TRIP).await;
        batcher.abort();
        batcher.submit(2).await
    };
    let (stuck, behind, after) = tokio::join!(batcher.submit(UNANSWERED), batcher.submit(1), abort);
    assert_eq!(
        [stuck, behind].map(|reply| reply.unwrap_err().kind()),
        [ErrorKind::Unavailable; 2]
    );
    assert_eq!(after.unwrap(), 4);
}

#[test]
fn a_lane_ends_with_its_runtime() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
    };
    let batcher = Batcher::new(Doubler::default(), 1, 1);
    assert!(
        runtime()
            .block_on(async { timeout(ROUND_TRIP, batcher.submit(UNANSWERED)).await })
            .is_err()
    );
    assert_eq!(runtime().block_on(batcher.submit(1)).unwrap(), 2);
}

#[test]
fn renewals_leave_first_then_releases_then_the_rest() {
    use Priority::{Other, Release, Renewal};
    let mut backlog = Backlog::<u32, ()>::default();
    let priorities = [Other, Release, Renewal, Other, Renewal, Release];
    let _replies: Vec<_> = (0..)
        .zip(priorities)
        .map(|(number, it)| backlog.push(it, number))
        .collect();
    assert_eq!(backlog.take_batch(3).0, [2, 4, 1]);
    assert_eq!(backlog.take_batch(3).0, [5, 0, 3]);
}

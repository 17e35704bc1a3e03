use std::time::Duration;

use futures_util::future::join_all;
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
async fn a_lone_caller_keeps_its_lane_and_leaves_the_other_free() {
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

//! Reads the locks that a client watches, all in one task.
//!
//! A subscription is either idle or part of one read, so its states arrive in the store's order.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::admission::Class;
use super::shared::Shared;
use super::timing::MIN_TRY_TIMEOUT;
use crate::backend::{Claim, NAMES_PER_READ};
use crate::{ClaimStatus, Error, ErrorKind, LockStatus, Name, Result, Token};

/// The interval grows with the number of watches. A new holder must be seen within a second, and
/// the longest interval leaves half of that for the read.
const INTERVAL_PER_WATCH: Duration = Duration::from_micros(500);
const MIN_INTERVAL: Duration = Duration::from_millis(250);
const MAX_INTERVAL: Duration = Duration::from_millis(500);

/// A read that goes unanswered this long is reported as an outage, though it is still awaited.
const OUTAGE_AFTER: Duration = Duration::from_millis(1500);

/// `None` until the first read has ended.
pub(super) type Latest = Option<Result<LockStatus>>;

type Subscriber = watch::Sender<Latest>;

/// Whether a reader who has seen `old` would learn nothing from `new`.
pub(super) fn is_same(old: &Latest, new: &Result<LockStatus>) -> bool {
    match (old, new) {
        (Some(Ok(old)), Ok(new)) => {
            (old.holders.iter().map(what_counts)).eq(new.holders.iter().map(what_counts))
        }
        (Some(Err(old)), Err(new)) => old.kind() == new.kind(),
        _ => false,
    }
}

/// A holder that has released and stays for its minimum hold no longer leads, so that is a change.
fn what_counts(holder: &ClaimStatus) -> (&str, Option<Token>, bool) {
    (&holder.id, holder.token, holder.hold_count == 0)
}

/// The handle of the task, which runs only while there are subscriptions.
#[derive(Default)]
pub(super) struct WatchPoller(Mutex<Option<mpsc::UnboundedSender<(Name, Subscriber)>>>);

impl WatchPoller {
    /// Gives only states that were read after this call. The channel closes if the task ends, as
    /// it does with the runtime that started it.
    pub(super) fn subscribe(&self, shared: &Arc<Shared>, name: Name) -> watch::Receiver<Latest> {
        let (subscriber, states) = watch::channel(None);
        let mut task = self.0.lock();
        task.take_if(|task| task.is_closed());
        let task = task.get_or_insert_with(|| {
            let (task, subscriptions) = mpsc::unbounded_channel();
            tokio::spawn(poll(shared.clone(), subscriptions));
            task
        });
        _ = task.send((name, subscriber));
        states
    }
}

async fn poll(shared: Arc<Shared>, mut new: mpsc::UnboundedReceiver<(Name, Subscriber)>) {
    let (mut idle, mut due) = (Vec::<(Name, Subscriber)>::new(), Vec::new());
    let mut reads = FuturesUnordered::new();
    let mut next_poll = Instant::now() + MIN_INTERVAL;
    while !shared.claims.is_closed() {
        tokio::select! {
            1.. = new.recv_many(&mut due, usize::MAX) => {}
            Some(done) = reads.next() => idle.extend(done),
            () = sleep_until(next_poll) => {
                due.extend(idle.drain(..).filter(|(_, subscriber)| !subscriber.is_closed()));
                if due.is_empty() && reads.is_empty() {
                    break;
                }
                let interval = INTERVAL_PER_WATCH.mul_f64(due.len() as f64);
                next_poll = Instant::now() + interval.clamp(MIN_INTERVAL, MAX_INTERVAL);
            }
        }
        let batches = in_batches(&shared, std::mem::take(&mut due));
        reads.extend(batches.map(|batch| batch.read(&shared)));
    }
    // Merely dropping the channel can strand a subscription that is being sent, and its watch would hang.
    new.close();
    while new.recv().await.is_some() {}
}

fn in_batches(shared: &Shared, due: Vec<(Name, Subscriber)>) -> impl Iterator<Item = Batch> {
    // A shard that is down must not hold up the names of the others.
    let is_sharded = shared.requests.store.limits().sharded;
    let size = if is_sharded { 1 } else { NAMES_PER_READ };
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for (name, subscriber) in due {
        by_name.entry(name).or_default().push(subscriber);
    }
    let mut rest = by_name.into_iter().peekable();
    std::iter::from_fn(move || {
        rest.peek()?;
        let (names, subscribers) = rest.by_ref().take(size).unzip();
        Some(Batch { names, subscribers })
    })
}

/// Names that are read together, and the subscribers of each.
struct Batch {
    names: Vec<Name>,
    subscribers: Vec<Vec<Subscriber>>,
}

impl Batch {
    /// Tells the subscribers the outcome, and gives them back.
    async fn read(self, shared: &Shared) -> Vec<(Name, Subscriber)> {
        match self.inspect(shared).await {
            Ok(states) => self.publish(states),
            Err(error) => self.publish(std::iter::repeat(Err(error))),
        }
        let each = self.names.into_iter().zip(self.subscribers);
        each.flat_map(|(name, all)| all.into_iter().map(move |one| (name.clone(), one)))
            .collect()
    }

    async fn inspect(&self, shared: &Shared) -> Result<Vec<Result<LockStatus>>> {
        let (requests, last_error) = (&shared.requests, Mutex::new(None));
        let request = |_| async {
            let states = requests.store.inspect_many(&self.names).await;
            (states.and_then(all_answered))
                .inspect_err(|error| *last_error.lock() = Some(error.clone()))
        };
        let until = Instant::now() + shared.timeout;
        let mut sending = pin!(async {
            // Where each name is a read, the window of requests would cut one poll into many
            // round trips. So it applies only to the names that are in trouble.
            if requests.store.limits().sharded
                && !self.failed_last_time()
                && let Ok(Ok(states)) = timeout(MIN_TRY_TIMEOUT, request(Instant::now())).await
            {
                return Ok(states);
            }
            let answer = requests.send(Class::Watch, Claim::MAX_WAITING_LEASE, until, request);
            Ok(answer.await?.value)
        });
        if let Ok(answer) = timeout(OUTAGE_AFTER, &mut sending).await {
            return answer;
        }
        let cause = last_error.lock().take().unwrap_or_else(Error::no_answer);
        self.publish(std::iter::repeat(Err(cause)));
        sending.await
    }

    fn failed_last_time(&self) -> bool {
        (self.subscribers.iter().flatten()).any(|it| matches!(*it.borrow(), Some(Err(_))))
    }

    fn publish(&self, states: impl IntoIterator<Item = Result<LockStatus>>) {
        for (subscribers, state) in self.subscribers.iter().zip(states) {
            for subscriber in subscribers {
                // Stored even if it wakes nobody, so that a slow reader gets recent times and waiters.
                subscriber
                    .send_if_modified(|latest| !is_same(&latest.replace(state.clone()), &state));
            }
        }
    }
}

/// Fails if any name went unanswered, so that the read is sent again.
fn all_answered(states: Vec<Result<LockStatus>>) -> Result<Vec<Result<LockStatus>>> {
    let check = |state: Result<_>| match state {
        Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
        answered => Ok(answered),
    };
    states.into_iter().map(check).collect()
}

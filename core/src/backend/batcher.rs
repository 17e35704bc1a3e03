//! Lets requests that wait at the same moment travel together.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::{Backlog, Priority};
use crate::{Error, Result};

/// Takes a batch of requests to the store in one exchange.
#[async_trait]
pub trait Carrier: Send + Sync + 'static {
    /// One request.
    type Request: Send + 'static;
    /// Its reply. Make it a `Result` if one request of a batch can fail alone.
    type Reply: Send + 'static;

    /// Returns a reply for each request, in the same order, or one error for them all.
    async fn carry(&self, batch: Vec<Self::Request>) -> Result<Vec<Self::Reply>>;

    /// Which requests leave first when more wait than fit in a batch. By default, the oldest.
    fn priority(&self, _request: &Self::Request) -> Priority {
        Priority::Other
    }

    /// The least time from one batch of a lane to its next. It bounds the round trips of requests
    /// that can wait, however they trickle in. By default there is none.
    fn interval(&self) -> Option<Duration> {
        None
    }
}

/// Sends a lone request at once, and gathers those that arrive while the lanes are busy.
///
/// A lane is a task that carries batches, on the runtime of a caller. A caller that is cancelled
/// never interrupts an exchange; only [`abort`](Self::abort) and dropping the batcher do.
pub struct Batcher<C: Carrier> {
    shared: Arc<Shared<C>>,
    lanes: usize,
    tasks: Mutex<JoinSet<()>>,
    /// Has one permit, for the exchange of [`carry_or_submit`](Self::carry_or_submit).
    carried_by_caller: Arc<Semaphore>,
}

struct Shared<C: Carrier> {
    carrier: C,
    max_batch: usize,
    state: Mutex<State<C>>,
}

struct State<C: Carrier> {
    waiting: Backlog<C::Request, Result<C::Reply>>,
    busy_lanes: usize,
    aborts: u64,
}

impl<C: Carrier> State<C> {
    fn after(aborts: u64) -> Self {
        Self {
            waiting: Backlog::default(),
            busy_lanes: 0,
            aborts,
        }
    }
}

type ReplyTo<C> = oneshot::Sender<Result<<C as Carrier>::Reply>>;

type Batch<C> = (Vec<<C as Carrier>::Request>, Vec<ReplyTo<C>>);

impl<C: Carrier> Batcher<C> {
    /// A batcher with at most `lanes` batches under way, each of at most `max_batch` requests.
    pub fn new(carrier: C, lanes: usize, max_batch: usize) -> Self {
        let shared = Arc::new(Shared {
            carrier,
            max_batch: max_batch.max(1),
            state: Mutex::new(State::after(0)),
        });
        Self {
            shared,
            lanes: lanes.max(1),
            tasks: Mutex::default(),
            carried_by_caller: Arc::new(Semaphore::new(1)),
        }
    }

    /// The carrier that it was made with.
    pub fn carrier(&self) -> &C {
        &self.shared.carrier
    }

    /// Sends a request and waits for its reply. If cancelled before its batch leaves, it is not sent.
    pub async fn submit(&self, request: C::Request) -> Result<C::Reply> {
        let (reply, new_lane) = self.enqueue(request);
        if let Some(lane) = new_lane {
            self.spawn(lane.run(), &Handle::current());
        }
        reply.await.unwrap_or_else(|_| Err(given_up()))
    }

    /// Like [`submit`](Self::submit), but if the batcher is idle, this call carries the request
    /// itself. That saves two task switches where the driver has a task of its own.
    ///
    /// That exchange is one more than the lanes allow, and moves on only while this call is polled.
    /// So it must hold nothing that other batches need. If this call is cancelled, a task finishes
    /// the exchange. Until then, [`abort`](Self::abort) does not reach it.
    pub async fn carry_or_submit(&self, request: C::Request) -> Result<C::Reply> {
        let Some(permit) = self.permit_if_idle() else {
            return self.submit(request).await;
        };
        let shared = self.shared.clone();
        let exchange = async move {
            let replies = shared.carrier.carry(vec![request]).await;
            drop(permit);
            replies?.pop().ok_or_else(given_up)
        };
        let mut unfinished = FinishOnDrop {
            batcher: self,
            exchange: None,
        };
        let reply = unfinished.exchange.insert(Box::pin(exchange)).await;
        unfinished.exchange = None;
        reply
    }

    /// Drops the batches under way. Their callers, and those still waiting, get `Unavailable`.
    pub fn abort(&self) {
        self.tasks.lock().abort_all();
        // An aborted task ends only when its runtime next runs, so do not wait for its lane.
        let mut state = self.shared.state.lock();
        *state = State::after(state.aborts + 1);
    }

    fn permit_if_idle(&self) -> Option<OwnedSemaphorePermit> {
        if self.shared.state.lock().busy_lanes > 0 {
            return None;
        }
        self.carried_by_caller.clone().try_acquire_owned().ok()
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static, runtime: &Handle) {
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn_on(task, runtime);
    }

    fn enqueue(
        &self,
        request: C::Request,
    ) -> (oneshot::Receiver<Result<C::Reply>>, Option<Lane<C>>) {
        let priority = self.shared.carrier.priority(&request);
        let mut state = self.shared.state.lock();
        let reply = state.waiting.push(priority, request);
        let needs_lane = (state.waiting.len() - 1).is_multiple_of(self.shared.max_batch);
        let new_lane = (needs_lane && state.busy_lanes < self.lanes).then(|| {
            state.busy_lanes += 1;
            Lane {
                shared: self.shared.clone(),
                opened_after: Some(state.aborts),
            }
        });
        (reply, new_lane)
    }
}

impl<C: Carrier> fmt::Debug for Batcher<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batcher")
            .field("lanes", &self.lanes)
            .finish_non_exhaustive()
    }
}

fn given_up() -> Error {
    Error::unavailable("the connection was given up")
}

/// Gives a caller's exchange to a task, if the caller leaves before its end.
struct FinishOnDrop<'a, C: Carrier> {
    batcher: &'a Batcher<C>,
    exchange: Option<BoxFuture<'static, Result<C::Reply>>>,
}

impl<C: Carrier> Drop for FinishOnDrop<'_, C> {
    fn drop(&mut self) {
        if let Some(exchange) = self.exchange.take()
            && let Ok(runtime) = Handle::try_current()
        {
            self.batcher.spawn(exchange.map(drop), &runtime);
        }
    }
}

struct Lane<C: Carrier> {
    shared: Arc<Shared<C>>,
    /// How many aborts came before it. The lane counts as busy until the next, or until it closes.
    opened_after: Option<u64>,
}

impl<C: Carrier> Lane<C> {
    async fn run(mut self) {
        while let Some((batch, callers)) = self.next_batch() {
            let next_at = (self.shared.carrier.interval()).map(|it| Instant::now() + it);
            let outcome = self.shared.carrier.carry(batch).await;
            let was_lone = callers.len() == 1;
            match outcome {
                Ok(replies) => callers
                    .into_iter()
                    .zip(replies)
                    .for_each(|(caller, reply)| _ = caller.send(Ok(reply))),
                Err(error) => callers
                    .into_iter()
                    .for_each(|caller| _ = caller.send(Err(error.clone()))),
            }
            match next_at {
                Some(time) => sleep_until(time).await,
                // A yield would wake another of tokio's threads. It costs a lone caller less if
                // this lane closes, and its next request opens another.
                None if was_lone && self.shared.state.lock().waiting.len() == 0 => {}
                // Callers that come straight back can then share the next batch.
                None => tokio::task::yield_now().await,
            }
        }
    }

    /// Closes the lane under the same lock that finds the queue empty, so no request is stranded.
    fn next_batch(&mut self) -> Option<Batch<C>> {
        let mut state = self.shared.state.lock();
        if self.opened_after != Some(state.aborts) {
            return None;
        }
        let (batch, callers) = state.waiting.take_batch(self.shared.max_batch);
        if batch.is_empty() {
            state.busy_lanes -= 1;
            self.opened_after = None;
            return None;
        }
        Some((batch, callers))
    }
}

impl<C: Carrier> Drop for Lane<C> {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        if self.opened_after == Some(state.aborts) {
            // Its runtime is gone: those who counted on this lane must ask again.
            state.busy_lanes -= 1;
            state.waiting = Backlog::default();
        }
    }
}

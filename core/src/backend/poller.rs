//! One poll for all of a client's waiters, for stores that announce nothing.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::{Acquired, Claim, ClaimId, Queue, Waiters};
use crate::{Name, Result, Token};

/// Large polls are spaced out by this much for each claim that they read, up to [`LONGEST_PAUSE`].
const PAUSE_PER_CLAIM: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);
/// A count costs about as much as reading this many claims.
const CLAIMS_PER_COUNT: usize = 4;

/// Reads queues for a [`Poller`].
///
/// So that long queues stay cheap, have [`look`](Self::look) read only the head of each, and give
/// [`turns_ahead`](Self::turns_ahead), [`NEAR_TURNS`](Self::NEAR_TURNS) and
/// [`FAR_PAUSE`](Self::FAR_PAUSE) for the waiters beyond it.
#[async_trait]
pub trait QueueReader: Send + Sync + 'static {
    /// The pause between polls while a waiter is next in a queue that has just moved.
    const BUSY_PAUSE: Duration;
    /// The pause between polls while nothing moves.
    const IDLE_PAUSE: Duration;
    /// The longest pause while all waiters are far from the front. It must be well within the
    /// store's slack, since all the claims ahead can leave at once.
    const FAR_PAUSE: Duration = Self::IDLE_PAUSE;
    /// A waiter's queue is not read while more turns than this are ahead of it. At least one.
    const NEAR_TURNS: f64 = 1.0;

    /// Reads the queues of these locks, in any order and in bounded time.
    ///
    /// A queue may be cut short after its first waiter, and an empty one may be left out.
    async fn look(&self, names: Vec<Name>) -> Result<Vec<Queue>>;

    /// Counts the turns ahead of a waiter that [`look`](Self::look) did not show, in bounded time.
    ///
    /// Each live claim with a lower token adds one over its mode's
    /// [capacity](crate::Mode::capacity). Too low an answer costs only more polls.
    async fn turns_ahead(&self, _name: &Name, _token: Token) -> Result<f64> {
        Ok(0.0)
    }
}

/// Polls while any claim waits, and wakes those whose turn has come.
///
/// The poll runs in a task of its own, on the runtime of a waiter, and ends with the poller.
pub struct Poller<S> {
    shared: Arc<Shared<S>>,
    task: Mutex<JoinSet<()>>,
}

struct Shared<S> {
    reader: S,
    waiters: Waiters,
    state: Mutex<State>,
    new_waiter: Notify,
}

#[derive(Default)]
struct State {
    polling: bool,
    /// The token of each waiter. Each poll drops those that no longer wait.
    tokens: HashMap<ClaimId, Token>,
}

/// The client's first waiter on each name. Its others cannot hold before that one does.
type FirstWaiters = BTreeMap<Name, (Token, ClaimId)>;

impl<S: QueueReader> Poller<S> {
    /// A poller that reads through `reader` and wakes `waiters`.
    pub fn new(reader: S, waiters: Waiters) -> Self {
        let shared = Arc::new(Shared {
            reader,
            waiters,
            state: Mutex::default(),
            new_waiter: Notify::new(),
        });
        Self {
            shared,
            task: Mutex::default(),
        }
    }

    /// Passes on the answer to an `acquire`. If the claim has to wait, it is woken at its turn.
    pub fn watch(&self, claim: &Claim, answer: Acquired) -> Acquired {
        let Acquired::Queued(mut place) = answer else {
            return answer;
        };
        // The poll sees expiry too, so waiters need not each come back for it.
        place.recheck_in = None;
        let (wakeup, was_polling) = {
            let mut state = self.shared.state.lock();
            state.tokens.insert(claim.id(), place.token);
            let wakeup = self.shared.waiters.register(claim);
            (wakeup, std::mem::replace(&mut state.polling, true))
        };
        if was_polling {
            self.shared.new_waiter.notify_one();
        } else {
            let mut task = self.task.lock();
            while task.try_join_next().is_some() {}
            task.spawn(PollTask(Some(self.shared.clone())).run());
        }
        Acquired::Queued(place.woken_by(wakeup))
    }
}

impl<S> fmt::Debug for Poller<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poller").finish_non_exhaustive()
    }
}

/// Holds the shared state for as long as it is the task that polls.
struct PollTask<S>(Option<Arc<Shared<S>>>);

impl<S: QueueReader> PollTask<S> {
    async fn run(mut self) {
        let Some(shared) = self.0.clone() else { return };
        let mut last_poll = Findings::default();
        let mut history = History::starting_with(None);
        loop {
            let now = Instant::now();
            let earliest = now + last_poll.least_pause::<S>();
            tokio::select! {
                () = sleep_until(earliest.max(now + history.pause::<S>())) => {}
                () = shared.new_waiter.notified() => sleep_until(earliest).await,
            }
            let Some(waiters) = self.waiters_or_end(&shared) else {
                return;
            };
            last_poll = (shared.poll(waiters, &last_poll.unseen).await)
                .inspect_err(|error| tracing::debug!(%error, "a poll for waiters failed"))
                .unwrap_or_default();
            history.record(last_poll.foremost);
        }
    }

    /// Ends under the same lock that finds no waiter, so that a new waiter starts another poll.
    fn waiters_or_end(&mut self, shared: &Shared<S>) -> Option<FirstWaiters> {
        let mut state = shared.state.lock();
        let known = std::mem::take(&mut state.tokens);
        let mut waiters = FirstWaiters::new();
        for claim in shared.waiters.claims() {
            // A wakeup that the store installed by itself has no token, and counts as first.
            let token = known.get(&claim.id()).copied().unwrap_or(Token::new(0));
            state.tokens.insert(claim.id(), token);
            let waiter = (token, claim.id());
            let first = waiters.entry(claim.name().clone()).or_insert(waiter);
            *first = waiter.min(*first);
        }
        if waiters.is_empty() {
            state.polling = false;
            self.0 = None;
            return None;
        }
        Some(waiters)
    }
}

impl<S> Drop for PollTask<S> {
    fn drop(&mut self) {
        // Its runtime is gone. Waiters on other runtimes come back, and start another poll.
        if let Some(shared) = self.0.take() {
            shared.state.lock().polling = false;
            shared.waiters.wake_all();
        }
    }
}

impl<S: QueueReader> Shared<S> {
    /// Counts for the waiters that were `unseen`, and reads the queues of all that are not far back.
    async fn poll(&self, waiters: FirstWaiters, unseen: &HashSet<ClaimId>) -> Result<Findings> {
        let mut turns: HashMap<_, _> = waiters.values().map(|&(_, id)| (id, 0.0)).collect();
        let counts = (waiters.iter().filter(|(_, (_, id))| unseen.contains(id))).map(
            |(name, &(token, id))| async move {
                (self.reader.turns_ahead(name, token).await).map(|turns| (id, turns))
            },
        );
        let counts = try_join_all(Vec::from_iter(counts)).await?;
        let mut claims_read = CLAIMS_PER_COUNT * counts.len();
        turns.extend(counts);

        let near = waiters
            .into_iter()
            .filter(|(_, (_, id))| turns[id] <= S::NEAR_TURNS);
        let names: Vec<_> = near.map(|(name, _)| name).collect();
        let queues = if names.is_empty() {
            Vec::new()
        } else {
            self.reader.look(names).await?
        };
        let mut unseen: HashSet<_> = turns.keys().copied().collect();
        for queue in queues {
            self.waiters.wake_holders(&queue);
            let mut ahead = 0.0;
            for claim in queue.into_claims() {
                if unseen.remove(&claim.id) {
                    turns.insert(claim.id, ahead);
                }
                ahead += 1.0 / claim.mode.capacity() as f64;
                claims_read += 1;
            }
        }
        let foremost = (turns.into_iter())
            .min_by(|(a, a_turns), (b, b_turns)| a_turns.total_cmp(b_turns).then(a.cmp(b)))
            .map(|(id, turns)| Position { id, turns });
        Ok(Findings {
            foremost,
            unseen,
            claims_read: claims_read.try_into().unwrap_or(u32::MAX),
        })
    }
}

/// What one poll found.
#[derive(Default)]
struct Findings {
    foremost: Option<Position>,
    /// The first waiters that were in no queue that it read.
    unseen: HashSet<ClaimId>,
    claims_read: u32,
}

impl Findings {
    fn least_pause<S: QueueReader>(&self) -> Duration {
        (PAUSE_PER_CLAIM * self.claims_read)
            .min(LONGEST_PAUSE)
            .max(S::BUSY_PAUSE)
    }
}

/// A waiter, and the turns ahead of it. The holder's turn counts, so the next waiter has one.
#[derive(Clone, Copy, PartialEq)]
struct Position {
    id: ClaimId,
    turns: f64,
}

/// How the client's foremost waiter has moved up, which decides when to poll next.
struct History {
    position: Option<Position>,
    /// When it was first seen, and the turns that were ahead then.
    start: (Instant, f64),
    /// The same for its previous position and for its present one.
    previous: (Instant, f64),
    present: (Instant, f64),
}

impl History {
    fn starting_with(position: Option<Position>) -> Self {
        let start = (Instant::now(), position.map_or(0.0, |it| it.turns));
        Self {
            position,
            start,
            previous: start,
            present: start,
        }
    }

    fn record(&mut self, position: Option<Position>) {
        match (self.position, position) {
            (old, new) if old == new => {}
            (Some(old), Some(new)) if old.id == new.id && new.turns < old.turns => {
                self.position = position;
                self.previous = self.present;
                self.present = (Instant::now(), new.turns);
            }
            _ => *self = Self::starting_with(position),
        }
    }

    fn pause<S: QueueReader>(&self) -> Duration {
        let (moved_at, turns) = self.present;
        // Sooner the nearer the front, and later the longer the queue has stood still.
        let near = S::BUSY_PAUSE.mul_f64(turns.max(1.0)) + moved_at.elapsed() / 8;

        // Half the time until it is second in line. Sleeping through its turn would stall the
        // queue, so this goes by the quicker of the queue's overall and latest speeds, and takes
        // no turn for longer than an idle pause.
        let per_turn = |(at, ahead): (Instant, f64)| at.elapsed().div_f64(ahead - turns + 1.0);
        let half_turn = per_turn(self.start).min(per_turn(self.previous)) / 2;
        let far = (half_turn.min(S::IDLE_PAUSE)).mul_f64((turns - 2.0).max(0.0));
        // A short wait says little about the speed.
        let far = far.min(4 * self.start.0.elapsed());

        near.min(S::IDLE_PAUSE).max(far.min(S::FAR_PAUSE))
    }
}

//! A worker's tasks. Each takes a lock, adds one to its counter, releases it, and starts again.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use distlock::{Client, Error, ErrorKind, Guard};
use fastrand::Rng;
use tokio::task::{JoinSet, yield_now};
use tokio::time::{Instant, sleep, timeout};

use super::journal::{flush, record, record_with};
use super::plan::{COLD_TASKS, Patience, Plan, SLOW_NAMES, Twist};
use super::{Orders, witness};
use crate::Pace;
use crate::history::{AttemptId, Mode, Moment, Name, Step};
use crate::register::{Register, Request};

/// How often a holder reads its guard's validity.
const SAMPLING: Duration = Duration::from_millis(50);

/// Several times what a client has in flight at once.
const BURST: usize = 1000;

/// What the tasks of one process share.
struct Worker {
    client: Client,
    orders: Orders,
    register: Register,
    next_attempt: AtomicU64,
}

pub(super) async fn contend(client: Client, orders: Orders) -> Result<Infallible> {
    let mut rng =
        Rng::with_seed(orders.seed ^ (orders.life << 40) ^ ((orders.worker as u64) << 32));
    let worker = Arc::new(Worker {
        client,
        register: Register::connect(&orders.register).await?,
        next_attempt: (orders.life * 1_000_000_000).into(),
        orders,
    });
    let mut task = || Task {
        worker: worker.clone(),
        rng: rng.fork(),
    };
    let (orders, mut tasks) = (&worker.orders, JoinSet::new());
    let hot = (0..orders.hot_names).map(Name::Hot);
    let (mut slow, mut quick) = (Vec::from_iter(hot), Vec::new());
    if orders.pace == Pace::Full {
        quick = slow.repeat(2);
        quick.extend((0..COLD_TASKS).map(|n| Name::Cold(orders.worker * COLD_TASKS + n)));
        slow = Vec::from_iter((0..SLOW_NAMES).map(Name::Slow));
        tasks.spawn(task().send_bursts());
    }
    for (names, pace) in [(slow, Pace::Slow), (quick, Pace::Full)] {
        for name in names {
            tasks.spawn(task().look_after(name, pace));
        }
    }
    tasks.join_next().await.expect("there are tasks")?
}

struct Task {
    worker: Arc<Worker>,
    rng: Rng,
}

impl Task {
    async fn look_after(mut self, name: Name, pace: Pace) -> Result<Infallible> {
        loop {
            let Worker { client, orders, .. } = &*self.worker;
            let plan = Plan::draw(&mut self.rng, orders, name, pace, client.limits());
            self.attempt(&plan).await?;
            match (pace, name, cold_rest()) {
                (Pace::Slow, ..) => sleep(Duration::from_millis(self.rng.u64(50..400))).await,
                (Pace::Full, Name::Cold(_), Some(rest)) => sleep(rest).await,
                // An attempt can fail without ever waiting.
                _ => yield_now().await,
            }
        }
    }

    /// Now and then, a crowd asks at once: for one hot name, or for cold names of its own.
    async fn send_bursts(mut self) -> Result<Infallible> {
        let orders = &self.worker.orders;
        loop {
            sleep(orders.lease.mul_f64(0.5 + 10.0 * self.rng.f64())).await;
            let hot = self.rng.usize(..3 * orders.hot_names);
            let mut crowd = JoinSet::new();
            for _ in 0..BURST {
                let name = match hot < orders.hot_names {
                    true => Name::Hot(hot),
                    false => Name::Cold(orders.workers * COLD_TASKS + self.rng.usize(..BURST)),
                };
                let plan = Plan::in_burst(&mut self.rng, orders, name);
                let (worker, rng) = (self.worker.clone(), self.rng.fork());
                crowd.spawn(async move { Self { worker, rng }.attempt(&plan).await });
            }
            Result::<()>::from_iter(crowd.join_all().await)?;
        }
    }

    async fn attempt(&mut self, plan: &Plan) -> Result<()> {
        let Some(mut held) = self.acquire(plan).await else {
            return Ok(());
        };
        let mut writes = Vec::new();
        let written = plan.names.iter().zip(held.guard.tokens());
        for (&name, (_, token)) in written.filter(|_| plan.writes && plan.mode == Mode::Exclusive) {
            let mut request = Request {
                attempt: held.attempt,
                name,
                token: token.get(),
                value: None,
            };
            request.value = self
                .worker
                .register
                .send(&request)
                .await?
                .map(|value| value + 1);
            writes.extend(request.value.is_some().then_some(request));
        }
        match plan.twist {
            Some(Twist::Reenter) => held.reenter(plan, self.rng.bool()).await,
            Some(Twist::Renew) => drop(held.expect(held.guard.renew().await)),
            Some(Twist::Evict) => held.evict(&self.worker.client, plan.lease).await,
            Some(Twist::TryTwin) => self.try_twins(held.attempt, plan.lease).await,
            None => {}
        }
        // Even the shortest hold spans the other tasks' turns, so that an overlap can show.
        yield_now().await;
        let end = Instant::now() + plan.length;
        while Instant::now() < end {
            held.sample();
            sleep(SAMPLING.min(end - Instant::now())).await;
        }
        // Even if the lock is lost, as a paused process would: it is for the token to stop this.
        for write in &writes {
            self.worker.register.send(write).await?;
        }
        held.release(plan.drops_guard).await;
        Ok(())
    }

    async fn acquire(&self, plan: &Plan) -> Option<Held> {
        let attempt = AttemptId {
            worker: self.worker.orders.worker,
            number: self.worker.next_attempt.fetch_add(1, Relaxed),
        };
        let (names, mode, min_hold) = (plan.names.clone(), plan.mode, plan.min_hold);
        record(
            attempt,
            Step::Asked {
                names,
                mode,
                min_hold,
            },
        );
        let lock = plan
            .apply(
                self.worker
                    .client
                    .lock_all(plan.names.iter().map(Name::to_string)),
            )
            .label(witness::label(attempt));
        let outcome = match plan.patience {
            Patience::Try => lock.try_acquire().await.transpose().ok_or(Step::Busy),
            Patience::Wait(limit) => Ok(lock.wait(limit).acquire().await),
            Patience::Forever => Ok(lock.acquire().await),
            Patience::CancelAfter(limit) => timeout(limit, lock.acquire()).await.map_err(|_| {
                let reason = "cancelled".to_owned();
                Step::GaveUp { reason }
            }),
        };
        match outcome {
            Ok(Ok(guard)) => return Some(Held::new(attempt, guard)),
            Ok(Err(error)) => record(attempt, failure(&error)),
            Err(step) => record(attempt, step),
        }
        None
    }

    async fn try_twins(&self, attempt: AttemptId, lease: Duration) {
        let mut twins = Vec::new();
        for upper_case in [false, true] {
            let plan = Plan::try_once(Name::Unused(attempt, upper_case), lease);
            twins.extend(self.acquire(&plan).await);
        }
        for twin in twins {
            twin.release(false).await;
        }
    }
}

/// The cold tasks of all workers rest together for one second in five. The hot locks then change
/// hands as fast as they can, where otherwise each hand-off waits behind a batch of cold requests.
fn cold_rest() -> Option<Duration> {
    let micros = 1_000_000u64.checked_sub(Moment::now().0 % 5_000_000)?;
    Some(Duration::from_micros(micros))
}

/// A guard, and what has been recorded of it.
struct Held {
    attempt: AttemptId,
    guard: Guard,
    until: Moment,
    lost: bool,
}

impl Held {
    fn new(attempt: AttemptId, guard: Guard) -> Self {
        let tokens = guard.tokens().map(|(_, token)| token.get()).collect();
        let mut until = Moment(0);
        record_with(attempt, |now| {
            until = now + guard.valid_for();
            Some(Step::Granted { tokens, until })
        });
        Self {
            attempt,
            guard,
            until,
            lost: false,
        }
    }

    fn sample(&mut self) {
        record_with(self.attempt, |now| {
            let until = now + self.guard.valid_for();
            // Reading an unchanged deadline twice gives slightly different results.
            (until > now && until > self.until + SAMPLING).then(|| {
                self.until = until;
                Step::Extended { until }
            })
        });
        if let Err(error) = self.guard.check()
            && !std::mem::replace(&mut self.lost, true)
        {
            record(
                self.attempt,
                Step::Lost {
                    reason: describe(&error),
                },
            );
        }
    }

    /// Whichever guard stays must keep the lock.
    async fn reenter(&mut self, plan: &Plan, keep_inner: bool) {
        let lock = plan.apply(self.guard.owner().lock(self.guard.name()));
        let Some(mut other) = self.expect(lock.acquire().await) else {
            return;
        };
        record(
            self.attempt,
            Step::Reentered {
                token: other.token().get(),
            },
        );
        if keep_inner {
            std::mem::swap(&mut self.guard, &mut other);
        }
        self.expect(other.release().await);
    }

    async fn evict(&self, client: &Client, lease: Duration) {
        record(self.attempt, Step::Evicting);
        flush();
        let removed = client
            .force_release(self.guard.name(), Some(self.guard.token()))
            .await;
        if self
            .expect(removed)
            .is_some_and(|removed| !removed.is_empty())
        {
            let at_most_until = Moment::now() + lease;
            record(self.attempt, Step::Evicted { at_most_until });
        }
    }

    async fn release(mut self, by_dropping: bool) {
        self.sample();
        record(self.attempt, Step::Releasing);
        if !by_dropping {
            expect(self.attempt, self.guard.release().await);
        }
    }

    fn expect<T>(&self, outcome: distlock::Result<T>) -> Option<T> {
        expect(self.attempt, outcome)
    }
}

/// Records an error only if no fault explains it.
fn expect<T>(attempt: AttemptId, outcome: distlock::Result<T>) -> Option<T> {
    if let Err(failed @ Step::Failed { .. }) = outcome.as_ref().map_err(failure) {
        record(attempt, failed);
    }
    outcome.ok()
}

fn failure(error: &Error) -> Step {
    let reason = describe(error);
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::Unavailable | ErrorKind::Lost => Step::GaveUp { reason },
        _ => Step::Failed { reason },
    }
}

fn describe(error: &Error) -> String {
    format!("{:#}", anyhow::Error::new(error.clone()))
}

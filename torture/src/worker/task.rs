//! One task of a worker: takes a lock, adds one to its counter, releases it, and starts again.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use distlock::{Client, Error, ErrorKind, Guard, Hold};
use fastrand::Rng;
use tokio::time::{Instant, sleep, timeout};

use super::plan::{Patience, Plan, Twist};
use super::{Orders, record, record_at, witness};
use crate::history::{AttemptId, Mode, Moment, Step};
use crate::register::{Register, Request};

/// How often a holder reads its guard's validity.
const SAMPLING: Duration = Duration::from_millis(50);

pub(super) async fn contend(client: &Client, orders: &Orders, index: usize) -> Result<Infallible> {
    let first_number = (orders.life * 10 + index as u64) * 10_000_000;
    let mut task = Task {
        client,
        register: Register::connect(&orders.register).await?,
        rng: Rng::with_seed(orders.seed ^ (first_number + orders.worker as u64)),
        last: AttemptId {
            worker: orders.worker,
            number: first_number,
        },
    };
    loop {
        let plan = Plan::draw(&mut task.rng, orders, index, client.limits());
        task.attempt(&plan).await?;
        sleep(Duration::from_millis(task.rng.u64(50..400))).await;
    }
}

struct Task<'a> {
    client: &'a Client,
    register: Register,
    rng: Rng,
    last: AttemptId,
}

impl Task<'_> {
    async fn attempt(&mut self, plan: &Plan) -> Result<()> {
        let Some(mut held) = self.acquire(plan).await else {
            return Ok(());
        };
        let mut writes = Vec::new();
        for (name, token) in held.guard.tokens().filter(|_| plan.mode == Mode::Exclusive) {
            let mut request = Request {
                attempt: held.attempt,
                name: name.to_owned(),
                token: token.get(),
                value: None,
            };
            request.value = self.register.send(&request).await?.map(|value| value + 1);
            writes.extend(request.value.is_some().then_some(request));
        }
        match plan.twist {
            Some(Twist::Reenter) => held.reenter(plan, self.rng.bool()).await,
            Some(Twist::Renew) => drop(held.expect(held.guard.renew().await)),
            Some(Twist::Evict) => held.evict(self.client, plan.lease).await,
            Some(Twist::TryTwin) => self.try_twins(plan.lease).await,
            None => {}
        }
        let end = Instant::now() + plan.length;
        while Instant::now() < end {
            held.sample();
            sleep(SAMPLING.min(end - Instant::now())).await;
        }
        // Even if the lock is lost, as a paused process would: it is for the token to stop this.
        for write in &writes {
            self.register.send(write).await?;
        }
        held.release(plan.drops_guard).await;
        Ok(())
    }

    async fn acquire(&mut self, plan: &Plan) -> Option<Held> {
        self.last.number += 1;
        let attempt = self.last;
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
            .apply(self.client.lock_all(&plan.names))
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

    async fn try_twins(&mut self, lease: Duration) {
        let AttemptId { worker, number } = self.last;
        let mut twins = Vec::new();
        for stem in ["twin", "Twin"] {
            let plan = Plan::try_once(format!("{stem}-{worker}-{number}"), lease);
            twins.extend(self.acquire(&plan).await);
        }
        for twin in twins {
            twin.release(false).await;
        }
    }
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
        let (at, until) = validity(&guard);
        let tokens = guard.tokens().map(|(_, token)| token.get()).collect();
        record_at(at, attempt, Step::Granted { tokens, until });
        Self {
            attempt,
            guard,
            until,
            lost: false,
        }
    }

    fn sample(&mut self) {
        let (at, until) = validity(&self.guard);
        // Reading an unchanged deadline twice gives slightly different results.
        if until > at && until > self.until + SAMPLING {
            self.until = until;
            record_at(at, self.attempt, Step::Extended { until });
        }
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

/// Now, and until when the guard says that it is valid.
fn validity(hold: &Hold) -> (Moment, Moment) {
    let now = Moment::now();
    (now, now + hold.valid_for())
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

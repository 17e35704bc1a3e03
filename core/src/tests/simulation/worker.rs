//! A caller that does whatever the API allows.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::LONGEST;
use super::referee::Referee;
use crate::{Client, ErrorKind, Guard, Lock, Mode, Result};

/// Without faults: six round trips of at most 8 ms, as when a client of two stores meets the marker.
const LONGEST_CALM_ACQUIRE: Duration = Duration::from_millis(48);

pub(super) async fn work(client: Client, referee: Arc<Referee>, calm: bool) {
    for _ in 0..2 {
        let plan = Plan::random();
        let Some(outcome) = maybe_cancel(plan.acquire(&client)).await else {
            continue;
        };
        match outcome {
            Ok(Some(guard)) => plan.use_lock(guard, &referee, calm).await,
            Err(error) if calm && error.kind() != ErrorKind::TimedOut => {
                referee.object(format!("{error}"))
            }
            Ok(None) | Err(_) => {}
        }
    }
}

/// Takes the name that the crowd wants, or one of its own, and holds it for a moment.
pub(super) async fn join_crowd(index: usize, client: Client, referee: Arc<Referee>, calm: bool) {
    let name = if one_in(2) {
        "a".to_owned()
    } else {
        format!("own/{index}")
    };
    let lock = client
        .lock(name)
        .ttl(millis(2500))
        .wait(millis(fastrand::u64(..2000)));
    match maybe_cancel(lock.acquire()).await {
        Some(Ok(guard)) => {
            referee.note_grant(guard.hold(), Mode::Exclusive);
            if let Ok(error) = timeout(millis(2), guard.lost()).await
                && calm
            {
                referee.object(format!("with no fault: {error}"));
            }
        }
        Some(Err(error)) if calm && error.kind() != ErrorKind::TimedOut => {
            referee.object(format!("{error}"))
        }
        _ => {}
    }
}

struct Plan {
    names: &'static [&'static str],
    mode: Mode,
    lease: Duration,
    fixed: bool,
    min_hold: Option<Duration>,
    max_hold: Option<Duration>,
}

impl Plan {
    fn random() -> Self {
        let names: [&[&str]; 5] = [&["a"], &["a"], &["b"], &["a", "b"], &["b", "a"]];
        let modes = [
            Mode::Exclusive,
            Mode::Exclusive,
            Mode::Shared,
            Mode::Permits(2),
            Mode::Permits(3),
        ];
        let names = pick(names);
        Self {
            names,
            mode: pick(modes),
            lease: if one_in(50) {
                LONGEST
            } else {
                pick([millis(500), millis(1500), millis(2500)])
            },
            fixed: one_in(4),
            min_hold: (names.len() == 1 && one_in(6)).then(|| millis(fastrand::u64(100..1500))),
            max_hold: one_in(6).then(|| millis(fastrand::u64(1500..3000))),
        }
    }

    fn in_mode(&self, lock: Lock) -> Lock {
        match self.mode {
            Mode::Exclusive => lock,
            Mode::Shared => lock.shared(),
            Mode::Permits(permits) => lock.permits(permits),
        }
    }

    async fn acquire(&self, client: &Client) -> Result<Option<Guard>> {
        let mut lock = self
            .in_mode(client.lock_all(self.names))
            .at_least(self.min_hold.unwrap_or_default());
        lock = if self.fixed {
            lock.lease(self.lease)
        } else {
            lock.ttl(self.lease)
        };
        if let Some(max_hold) = self.max_hold {
            lock = lock.at_most(max_hold);
        }
        match fastrand::u8(..4) {
            0 => lock.try_acquire().await,
            1 => lock
                .wait(millis(fastrand::u64(..3000)))
                .acquire()
                .await
                .map(Some),
            _ => lock.acquire().await.map(Some),
        }
    }

    async fn use_lock(&self, guard: Guard, referee: &Referee, calm: bool) {
        referee.note_grant(guard.hold(), self.mode);
        if let Some(min_hold) = self.min_hold {
            // The store granted it less than a lease ago, and under calm only a moment ago.
            referee.note_min_hold(
                &guard,
                min_hold.saturating_sub(if calm {
                    LONGEST_CALM_ACQUIRE
                } else {
                    self.lease
                }),
            );
        }
        let granted = Instant::now();
        let mut guards = vec![guard];
        while !guards.is_empty() {
            let guard = &guards[0];
            if let Ok(error) = timeout(millis(fastrand::u64(..700)), guard.lost()).await {
                referee.note_loss();
                let may_end = [self.fixed.then(|| self.lease.mul_f64(0.9)), self.max_hold]
                    .into_iter()
                    .flatten()
                    .min();
                if calm && may_end.is_none_or(|may_end| granted.elapsed() < may_end) {
                    referee.object(format!("with no fault: {error}"));
                }
            }
            let was_held = guard.is_held();
            let first = guard.hold();
            match fastrand::u8(..6) {
                0 => _ = maybe_cancel(guard.renew()).await,
                1 => {
                    let again = self.in_mode(guard.owner().lock_all(self.names));
                    if let Some(Ok(inner)) = maybe_cancel(again.acquire()).await {
                        assert!(inner.tokens().eq(guard.tokens()));
                        referee.watch(inner.hold());
                        guards.push(inner);
                    }
                }
                2 | 3 => drop(guards.swap_remove(fastrand::usize(..guards.len()))),
                _ => {
                    _ = maybe_cancel(
                        guards
                            .swap_remove(fastrand::usize(..guards.len()))
                            .release(),
                    )
                    .await
                }
            }
            if first.is_held() && !was_held {
                referee.object(format!("{first:?} came back after it was lost"));
            }
        }
    }
}

/// Sometimes drops the call: at a random moment, or when it wakes for the n-th time.
async fn maybe_cancel<T>(call: impl Future<Output = T>) -> Option<T> {
    match fastrand::u8(..8) {
        0 => timeout(millis(fastrand::u64(..1500)), call).await.ok(),
        1 => {
            let (mut call, mut polls) = (pin!(call), 0..fastrand::u8(..6));
            poll_fn(|cx| {
                polls
                    .next()
                    .map_or(Poll::Ready(None), |_| call.as_mut().poll(cx).map(Some))
            })
            .await
        }
        _ => Some(call.await),
    }
}

fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn one_in(chances: u8) -> bool {
    fastrand::u8(..chances) == 0
}

fn pick<T, const N: usize>(choices: [T; N]) -> T {
    fastrand::choice(choices).unwrap()
}

//! The faults of a run, drawn from its seed.
//!
//! A run is a series of episodes. In each, several faults overlap; then all are undone, and the
//! next episode waits until the locks work again.

use std::time::Duration;

use distlock_testbed::Setup;
use fastrand::Rng;

use crate::{ServerAction, ServerTarget, Store, WorkerAction};

pub(crate) struct Episode {
    pub(crate) server: Option<ServerFault>,
    /// Each on a different worker.
    pub(crate) workers: Vec<WorkerFault>,
}

pub(crate) struct ServerFault {
    /// Which of the run's set-ups.
    pub(crate) setup: usize,
    pub(crate) action: ServerAction,
    pub(crate) target: ServerTarget,
    /// Picks the lock whose leader is meant, and the other node.
    pub(crate) pick: usize,
    pub(crate) span: Span,
}

pub(crate) struct WorkerFault {
    pub(crate) action: WorkerAction,
    pub(crate) worker: usize,
    pub(crate) span: Span,
}

#[derive(Clone, Copy)]
pub(crate) struct Span {
    /// From the start of the episode.
    pub(crate) after: Duration,
    pub(crate) length: Duration,
}

pub(crate) struct Schedule {
    rng: Rng,
    lease: Duration,
    workers: usize,
    episodes: usize,
    server_faults: Deck<(usize, (ServerAction, ServerTarget))>,
    worker_faults: Deck<WorkerAction>,
}

impl Schedule {
    pub(crate) fn new(seed: u64, store: Store, workers: usize, lease: Duration) -> Self {
        use WorkerAction as W;

        let mut worker_faults = vec![W::Kill, W::Kill, W::Pause, W::Pause];
        if store != Store::Sqlite {
            worker_faults.extend([W::Cut, W::Silence, W::Strand]);
            worker_faults.extend([W::HoldRequests, W::DropReplies, W::DelayReplies]);
        }
        let mut server_faults = Vec::new();
        for (index, setup) in store.setups().into_iter().enumerate() {
            server_faults.extend(faults_of(setup).into_iter().map(|fault| (index, fault)));
        }
        Self {
            rng: Rng::with_seed(seed),
            lease,
            workers,
            episodes: 0,
            server_faults: Deck::new(server_faults),
            worker_faults: Deck::new(worker_faults),
        }
    }

    pub(crate) fn next_episode(&mut self) -> Episode {
        self.episodes += 1;
        // Every third episode spares the servers, so that workers also fail on a store that works.
        let spared = self.episodes.is_multiple_of(3);
        let drawn = (!spared).then(|| self.server_faults.draw(&mut self.rng));
        let server = drawn
            .flatten()
            .map(|(setup, (action, target))| ServerFault {
                setup,
                action,
                target,
                pick: self.rng.u16(..).into(),
                span: Span {
                    after: self.leases(0.25, 1.0),
                    length: match action {
                        ServerAction::Restart => Duration::ZERO,
                        // From too short for the peers to react, to well past a failover.
                        _ => Duration::from_millis(self.rng.u64(1500..8000)),
                    },
                },
            });

        let mut victims: Vec<usize> = (0..self.workers).collect();
        self.rng.shuffle(&mut victims);
        victims.truncate(self.rng.usize(2..self.workers));
        let workers = victims.into_iter().map(|worker| WorkerFault {
            action: self
                .worker_faults
                .draw(&mut self.rng)
                .expect("workers can always fail"),
            worker,
            span: Span {
                after: self.leases(0.25, 1.5),
                length: self.leases(0.1, 2.0),
            },
        });
        Episode {
            server,
            workers: workers.collect(),
        }
    }

    fn leases(&mut self, least: f64, most: f64) -> Duration {
        self.lease.mul_f64(least + (most - least) * self.rng.f64())
    }
}

fn faults_of(setup: Setup) -> Vec<(ServerAction, ServerTarget)> {
    use ServerAction::{Isolate, Kill, Pause, Restart};
    use ServerTarget::{All, Leader, Other};

    let mut faults = vec![(Restart, All)];
    if setup.isolable_nodes().is_empty() {
        faults.extend([(Kill, All), (Pause, All)]);
    } else {
        let on_leader = [Kill, Kill, Restart, Pause, Isolate, Isolate];
        faults.extend(on_leader.map(|action| (action, Leader)));
        faults.extend([Kill, Pause, Isolate].map(|action| (action, Other)));
    }
    if setup == Setup::PostgresStandby {
        faults.extend([Kill, Kill, Restart, Pause].map(|action| (action, Leader)));
        faults.extend([Kill, Pause].map(|action| (action, Other)));
    }
    faults
}

/// Deals every card once before any comes again, so that a run of some length has them all.
struct Deck<T> {
    cards: Vec<T>,
    left: Vec<T>,
}

impl<T: Clone> Deck<T> {
    fn new(cards: Vec<T>) -> Self {
        Self {
            cards,
            left: Vec::new(),
        }
    }

    fn draw(&mut self, rng: &mut Rng) -> Option<T> {
        if self.left.is_empty() {
            self.left = self.cards.clone();
            rng.shuffle(&mut self.left);
        }
        self.left.pop()
    }
}

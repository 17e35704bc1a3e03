//! Starts the store and the workers, and puts them through the schedule.

mod log;
mod moving;
mod process;
mod servers;

use std::time::Duration;

use anyhow::Result;
use distlock_conformance::Fixture;
use futures_util::future::try_join_all;
use tokio::net::UnixListener;
use tokio::time::sleep;

pub(crate) use self::log::Log;
use self::moving::{Move, MoveStep};
use self::process::Worker;
use self::servers::Servers;
use crate::history::{Event, Moment, Record, Terms};
use crate::schedule::{Episode, Schedule};
use crate::worker::{LONG_LEASE_FACTOR, Orders};
use crate::{Config, Verdict, register};

const WORKERS: usize = 5;
const HOT_NAMES: usize = 3;
const NAMESPACE: &str = "torture";

/// The shortest that every store honours.
const LEASE: Duration = Duration::from_secs(2);
const LONGEST_LEASE: Duration = LEASE.saturating_mul(LONG_LEASE_FACTOR);

/// Beyond the longest lease: time for the store's slack, for clients to find the servers again and
/// for a busy machine.
const RECOVERY_ALLOWANCE: Duration = Duration::from_secs(12);

const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// What a run gives.
pub struct Outcome {
    /// What the checker found.
    pub verdict: Verdict,
    /// The last records up to the first violation, or to the end.
    pub records: Vec<Record>,
}

/// Runs episodes until it is enough, or the locks fail to recover from one.
///
/// `is_enough` is asked after each episode, with the time and the grants so far. A move is always
/// played to its end.
pub fn run(config: &Config, is_enough: impl Fn(Duration, u64) -> bool) -> Result<Outcome> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let directory = tempfile::tempdir()?;
        let listener = UnixListener::bind(directory.path().join("register"))?;
        let mut run = Run::start(config, directory.path()).await?;
        let log = run.log.clone();
        let checking = async {
            loop {
                sleep(CHECK_INTERVAL).await;
                log.check();
            }
        };
        tokio::select! {
            outcome = register::serve(listener, log.clone()) => outcome?,
            outcome = run.play_all(config, is_enough) => outcome?,
            () = checking => {}
        }
        let (verdict, records) = log.finish();
        Ok(Outcome { verdict, records })
    })
}

struct Run {
    log: Log,
    workers: Vec<Worker>,
    /// For each worker, the URL of its link to each set-up.
    links: Vec<Vec<String>>,
    servers: Vec<Servers>,
    moving: Move,
}

impl Run {
    async fn start(config: &Config, directory: &std::path::Path) -> Result<Self> {
        let setups = config.store.setups().into_iter();
        let servers = try_join_all(setups.map(|it| Servers::start(it, config.safeguards))).await?;
        let moving = match &servers[..] {
            [old, new] => Move::start(old, new, config.skips_both).await?,
            _ => Move::default(),
        };
        let log = Log::new(Terms {
            start: Moment::now(),
            workers: WORKERS,
            hot_names: HOT_NAMES,
            recovery_limit: LONGEST_LEASE + RECOVERY_ALLOWANCE,
        });
        let (mut workers, mut links) = (Vec::new(), Vec::new());
        for worker in 0..WORKERS {
            let own = try_join_all(servers.iter().map(|it| it.testbed.link(NAMESPACE))).await?;
            let (urls, proxies): (Vec<_>, _) = own.into_iter().map(|it| (it.url, it.proxy)).unzip();
            let file = || format!("sqlite://{}/locks.db", directory.display());
            let orders = Orders {
                worker,
                life: 0,
                seed: config.seed,
                url: urls.first().cloned().unwrap_or_else(file),
                flaw: config.flaw.map(|flaw| flaw.to_string()),
                pace: config.pace,
                workers: WORKERS,
                hot_names: HOT_NAMES,
                lease: LEASE,
                register: directory.join("register"),
            };
            workers.push(Worker::start(
                config.program.clone(),
                orders,
                proxies,
                log.clone(),
            )?);
            links.push(urls);
        }
        Ok(Self {
            log,
            workers,
            links,
            servers,
            moving,
        })
    }

    async fn play_all(
        &mut self,
        config: &Config,
        is_enough: impl Fn(Duration, u64) -> bool,
    ) -> Result<()> {
        let mut schedule = Schedule::new(config.seed, config.store, WORKERS, LEASE);
        let mut goes_on = self.recovers().await;
        let began = Moment::now();
        while goes_on {
            sleep(config.calm).await;
            self.play(schedule.next_episode()).await?;
            goes_on = self.recovers().await && {
                let grants = self.log.read(|checker| checker.verdict().counts.grants);
                !is_enough(Moment::now().since(began), grants) || !self.moving.steps.is_empty()
            };
        }
        // The register outlives the workers: one that lost it would drop its guards unrecorded,
        // which reads as an overlap. The pause makes every run depend on that, not just slow ones.
        for worker in &mut self.workers {
            worker.kill().await?;
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    /// Plays the faults of one episode, and the next step of the move among them.
    async fn play(&mut self, episode: Episode) -> Result<()> {
        let Self {
            log,
            workers,
            links,
            servers,
            moving,
        } = self;
        let (step, mut rolls) = (moving.steps.pop_front(), vec![None; WORKERS]);
        if let Some(MoveStep::Roll(numbers, uses)) = &step {
            for number in numbers.clone() {
                rolls[number] = Some((*uses, moving.url(&links[number], *uses)?));
            }
        }
        let operator = async {
            match step {
                Some(MoveStep::Finish) => moving.finish(log).await,
                _ => Ok(()),
            }
        };
        let on_servers = async {
            match &episode.server {
                Some(fault) => servers[fault.setup].suffer(fault, log).await,
                None => Ok(()),
            }
        };
        let faults = &episode.workers;
        let on_workers = workers.iter_mut().zip(rolls).enumerate();
        let on_workers = on_workers.map(|(number, (worker, roll))| async move {
            if let Some((uses, url)) = roll {
                sleep(LEASE / 8 * number as u32).await;
                worker.roll(uses, url).await?;
            }
            match faults.iter().find(|fault| fault.worker == number) {
                Some(fault) => worker.suffer(fault).await,
                None => Ok(()),
            }
        });
        tokio::try_join!(operator, on_servers, try_join_all(on_workers))?;
        Ok(())
    }

    /// Declares the faults over, and waits until everything works or the limit has passed.
    async fn recovers(&self) -> bool {
        let healed = self.log.add(Event::Healed);
        // A worker that hangs reports nothing, and the checker's time then stands still.
        while Moment::now() < healed + 2 * (LONGEST_LEASE + RECOVERY_ALLOWANCE) {
            sleep(5 * CHECK_INTERVAL).await;
            if let Some(recovered) = self.log.read(|checker| checker.has_recovered(healed)) {
                return recovered;
            }
        }
        false
    }
}

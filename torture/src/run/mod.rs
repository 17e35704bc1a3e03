//! Starts the store and the workers, and puts them through the schedule.

mod process;
mod servers;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::Fixture;
use distlock_conformance::broken::Flaw;
use distlock_testbed::Setup;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::net::UnixListener;
use tokio::time::sleep;

use self::process::Worker;
use self::servers::Servers;
use crate::check::Progress;
use crate::history::{Event, History, Moment, Record, Terms};
use crate::register;
use crate::schedule::{Episode, Schedule};
use crate::worker::{LONG_LEASE_FACTOR, Orders};

const WORKERS: usize = 5;
const NAMES: [&str; 3] = ["amber", "birch", "cedar"];
const NAMESPACE: &str = "torture";

/// The shortest that every store honours.
const LEASE: Duration = Duration::from_secs(2);
const LONGEST_LEASE: Duration = LEASE.saturating_mul(LONG_LEASE_FACTOR);

/// Beyond the longest lease: time for the store's slack, for clients to find the servers again and
/// for a busy machine.
const RECOVERY_ALLOWANCE: Duration = Duration::from_secs(12);

/// What to run.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where the locks are.
    pub store: Store,
    /// Decides the faults and the workers' choices. Their timing still differs from run to run.
    pub seed: u64,
    /// For how long to start new episodes. There is always one, and the last is finished.
    pub length: Duration,
    /// Whether Redis gets the options that keep it from granting twice after it has lost writes.
    pub safeguards: bool,
    /// Breaks the store on purpose.
    pub flaw: Option<Flaw>,
    /// The `distlock-torture` program, which the workers run.
    pub program: PathBuf,
}

/// Where the locks are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// In a file, so that only workers can fail.
    Sqlite,
    /// On servers of the run's own.
    Servers(Setup),
}

impl FromStr for Store {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "sqlite" => Ok(Self::Sqlite),
            _ => name.parse().map(Self::Servers),
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite => f.pad("sqlite"),
            Self::Servers(setup) => setup.fmt(f),
        }
    }
}

/// The records so far, in the order that they came in.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<Record>>>);

impl Log {
    pub(crate) fn add(&self, event: Event) -> Moment {
        let at = Moment::now();
        self.0.lock().push(Record { at, event });
        at
    }
}

/// Runs the episodes, until the time is up or the locks fail to recover from one.
pub async fn run(config: &Config) -> Result<History> {
    let directory = tempfile::tempdir()?;
    let log = Log::default();
    let socket = directory.path().join("register");
    let register = register::serve(UnixListener::bind(&socket)?, log.clone());
    let servers = match config.store {
        Store::Sqlite => None,
        Store::Servers(setup) => Some(Servers::new(setup, config.safeguards, log.clone())),
    };

    let mut workers = Vec::new();
    let names = NAMES.map(String::from).to_vec();
    for worker in 0..WORKERS {
        let (url, proxy) = match &servers {
            Some(servers) => {
                let link = servers.testbed.link(NAMESPACE).await?;
                (link.url, Some(link.proxy))
            }
            None => (
                format!("sqlite://{}/locks.db", directory.path().display()),
                None,
            ),
        };
        let orders = Orders {
            worker,
            life: 0,
            seed: config.seed,
            url,
            flaw: config.flaw.map(|flaw| flaw.to_string()),
            names: names.clone(),
            lease: LEASE,
            register: socket.clone(),
        };
        workers.push(Worker::start(
            config.program.clone(),
            orders,
            proxy,
            log.clone(),
        )?);
    }

    let terms = Terms {
        start: Moment::now(),
        workers: WORKERS,
        names,
        recovery_limit: LONGEST_LEASE + RECOVERY_ALLOWANCE,
    };
    let episodes = async {
        let mut schedule = Schedule::new(config.seed, config.store, WORKERS, LEASE);
        let mut working = recovers(&log, &terms).await;
        let end = Moment::now() + config.length;
        while working {
            play(schedule.next_episode(), servers.as_ref(), &mut workers).await?;
            working = recovers(&log, &terms).await && Moment::now() < end;
        }
        // The register outlives the workers: one that lost it would drop its guards unrecorded,
        // which reads as an overlap. The pause makes every run depend on that, not just slow ones.
        for worker in &mut workers {
            worker.kill().await?;
            sleep(Duration::from_millis(100)).await;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        outcome = register => outcome?,
        outcome = episodes => outcome?,
    }
    let mut records = std::mem::take(&mut *log.0.lock());
    records.sort_by_key(|record| record.at);
    Ok(History { terms, records })
}

async fn play(episode: Episode, servers: Option<&Servers>, workers: &mut [Worker]) -> Result<()> {
    let on_servers = async {
        match servers.zip(episode.server.as_ref()) {
            Some((servers, fault)) => servers.suffer(fault).await,
            None => Ok(()),
        }
    };
    let on_workers = workers
        .iter_mut()
        .enumerate()
        .filter_map(|(number, worker)| {
            let fault = episode
                .workers
                .iter()
                .find(|fault| fault.worker == number)?;
            Some(worker.suffer(fault))
        });
    tokio::try_join!(on_servers, try_join_all(on_workers))?;
    Ok(())
}

/// Declares the faults over, and waits until every lock and task works or the limit has passed.
async fn recovers(log: &Log, terms: &Terms) -> bool {
    let healed = log.add(Event::Healed);
    let mut progress = Progress::default();
    let mut seen = 0;
    loop {
        let overdue = Moment::now() > healed + terms.recovery_limit;
        sleep(Duration::from_millis(200)).await;
        let records = log.0.lock();
        records[seen..]
            .iter()
            .for_each(|record| progress.note(record));
        seen = records.len();
        let recovered = progress.idle_since(healed, terms).is_empty();
        if recovered || overdue {
            return recovered;
        }
    }
}

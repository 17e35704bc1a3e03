//! The checker on made-up histories, then on broken stores, then short runs on real set-ups.

mod checker;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use distlock_conformance::broken::Flaw;
use distlock_testbed::Setup;
use distlock_torture::history::History;
use distlock_torture::{Breach, Config, Store, check, run, summary};
use libtest_mimic::{Arguments, Trial};

const STORES: [Store; 8] = [
    Store::Servers(Setup::RedisCluster),
    Store::Servers(Setup::RedisSentinel),
    Store::Servers(Setup::Mysql),
    Store::Servers(Setup::PostgresPooler),
    Store::Servers(Setup::PostgresStandby),
    Store::Servers(Setup::EtcdCluster),
    Store::Servers(Setup::ZookeeperEnsemble),
    Store::Sqlite,
];

const SEED: u64 = 1;

/// Runs mostly wait, so some can overlap. With all at once, servers on two busy cores take longer
/// to answer than a lease lasts.
const RUNS_AT_ONCE: usize = 4;

fn main() -> ExitCode {
    let mut trials = checker::trials();
    for store in STORES {
        trials.push(trial(format!("short_run::{store}"), move || {
            keeps_its_promises(store)
        }));
    }
    for &flaw in Flaw::ALL {
        trials.push(trial(format!("catches::{flaw}"), move || is_caught(flaw)));
    }
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(RUNS_AT_ONCE);
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn trial(name: String, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || test().map_err(|error| format!("{error:#}").into()))
}

fn record(store: Store, seed: u64, length: Duration, flaw: Option<Flaw>) -> Result<History> {
    let config = Config {
        store,
        seed,
        length,
        safeguards: true,
        flaw,
        program: env!("CARGO_BIN_EXE_distlock-torture").into(),
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(run(&config))
}

fn keeps_its_promises(store: Store) -> Result<()> {
    let history = record(store, SEED, Duration::from_secs(15), None)?;
    let verdict = check(&history);
    ensure!(
        verdict.violations.is_empty() && verdict.grants > 0,
        summary(&history, &verdict)
    );
    Ok(())
}

/// A flaw shows only when the right fault meets the right hold, so this searches, an episode at a
/// time. It takes a few.
fn is_caught(flaw: Flaw) -> Result<()> {
    const EPISODES: u64 = 40;
    let sign = match flaw {
        Flaw::NoExpiry => Breach::NoRecovery,
        Flaw::ReleasesOthers => Breach::Overlap,
        Flaw::Revives => Breach::Revived,
        Flaw::RepeatsTokens => Breach::TokenOrder,
        Flaw::FoldsNames => Breach::FalseConflict,
        Flaw::JumpsQueue => Breach::Overtaken,
        _ => bail!("say what {flaw} should show up as"),
    };
    for seed in 0..EPISODES {
        let verdict = check(&record(Store::Sqlite, seed, Duration::ZERO, Some(flaw))?);
        if verdict
            .violations
            .iter()
            .any(|finding| finding.breach == sign)
        {
            return Ok(());
        }
    }
    bail!("no {sign:?} in {EPISODES} episodes")
}

//! The checker on made-up histories, then short runs on real set-ups and on broken stores.

mod checker;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use distlock_conformance::broken::Flaw;
use distlock_testbed::Setup;
use distlock_torture::{Breach, Config, Pace, Store, Verdict, run, summary};
use libtest_mimic::{Arguments, Trial};
use parking_lot::RwLock;

const MOVE: Store = Store::Move(Setup::Redis, Setup::Etcd);

/// The longest come first.
const STORES: [Store; 9] = [
    MOVE,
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

/// A run at full speed takes all the CPU, so it runs alone.
static MACHINE: RwLock<()> = RwLock::new(());

fn main() -> ExitCode {
    let mut trials = checker::trials();
    for store in STORES {
        trials.push(trial(format!("short_run::{store}"), move || {
            let _shared = MACHINE.read();
            keeps_its_promises(&config(store, Pace::Slow), Duration::from_secs(15))
        }));
    }
    trials.push(trial("catches::a_move_without_both".into(), || {
        let _shared = MACHINE.read();
        is_caught(
            Config {
                skips_both: true,
                ..config(MOVE, Pace::Slow)
            },
            Some(Breach::Overlap),
        )
    }));
    for &flaw in Flaw::ALL {
        trials.push(trial(format!("catches::{flaw}"), move || {
            let _shared = MACHINE.read();
            is_caught(
                Config {
                    flaw: Some(flaw),
                    ..config(Store::Sqlite, Pace::Slow)
                },
                sign_of(flaw),
            )
        }));
    }
    trials.push(trial("full_speed::sqlite".into(), || {
        let _alone = MACHINE.write();
        keeps_its_promises(&config(Store::Sqlite, Pace::Full), Duration::ZERO)
    }));
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(RUNS_AT_ONCE);
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn trial(name: String, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || test().map_err(|error| format!("{error:#}").into()))
}

fn config(store: Store, pace: Pace) -> Config {
    Config {
        store,
        pace,
        calm: Duration::ZERO,
        seed: SEED,
        safeguards: true,
        flaw: None,
        skips_both: false,
        program: std::env::var_os("CARGO_BIN_EXE_distlock-torture")
            .expect("cargo runs this test")
            .into(),
    }
}

fn judge(config: &Config, length: Duration) -> Result<Verdict> {
    Ok(run(config, |time, _| time >= length)?.verdict)
}

fn keeps_its_promises(config: &Config, length: Duration) -> Result<()> {
    let verdict = judge(config, length)?;
    ensure!(
        verdict.violations.total() == 0 && verdict.counts.grants > 0,
        summary(&verdict)
    );
    Ok(())
}

/// What a flaw must show up as. For one that is not listed, any violation will do.
fn sign_of(flaw: Flaw) -> Option<Breach> {
    Some(match flaw {
        Flaw::NoExpiry => Breach::NoRecovery,
        Flaw::ReleasesOthers | Flaw::GrantsEveryone => Breach::Overlap,
        Flaw::Revives => Breach::Revived,
        Flaw::RepeatsTokens => Breach::TokenOrder,
        Flaw::FoldsNames => Breach::FalseConflict,
        Flaw::JumpsQueue => Breach::Overtaken,
        _ => return None,
    })
}

/// A flaw shows only when the right fault meets the right hold, so this searches, an episode at a
/// time. It takes a few.
fn is_caught(mut config: Config, sign: Option<Breach>) -> Result<()> {
    const EPISODES: u64 = 40;
    for seed in 0..EPISODES {
        config.seed = seed;
        let found = judge(&config, Duration::ZERO)?.violations.counts;
        if sign.map_or(!found.is_empty(), |sign| found.contains_key(&sign)) {
            return Ok(());
        }
    }
    bail!("not caught in {EPISODES} episodes")
}

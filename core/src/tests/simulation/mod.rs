//! Seeded schedules under tokio's paused clock: clients contend through a network that delays,
//! repeats, reorders and drops messages, and callers cancel anywhere. Some schedules add
//! overload: a crowd of callers on a store that serves one request at a time.
//!
//! `DISTLOCK_SEED=N` runs one schedule, and `DISTLOCK_SCHEDULES=N` sets how many run.

mod network;
mod referee;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::time::{sleep, timeout};

use self::network::{Network, Weather};
use self::referee::{Record, Referee};
use crate::Client;

/// The longest lease, minimum hold or delay in any schedule.
const LONGEST: Duration = Duration::from_secs(45);

fn simulate(seed: u64, weather: impl FnOnce() -> Weather) -> Record {
    // The client's jitter draws on the same generator, so the seed fixes everything.
    fastrand::seed(seed);
    let weather = weather();
    let runtime = Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(async {
        let referee = Arc::new(Referee::default());
        let connect = || Client::new(Network::new(referee.clone(), weather)).unwrap();
        let clients = [connect(), connect()];
        let work = |index: usize| {
            worker::work(
                clients[index % 2].clone(),
                referee.clone(),
                weather.is_calm(),
            )
        };
        let mut workers: Vec<_> = (0..4).map(|index| tokio::spawn(work(index))).collect();
        let join_crowd = |index| {
            worker::join_crowd(
                index,
                clients[0].clone(),
                referee.clone(),
                weather.is_calm(),
            )
        };
        workers.extend((0..weather.crowd).map(|index| tokio::spawn(join_crowd(index))));
        for worker in workers {
            match timeout(LONGEST * 100, worker).await {
                Ok(Ok(())) => {}
                stopped => referee.object(format!("a worker hung or panicked: {stopped:?}")),
            }
        }
        if fastrand::bool() {
            _ = clients[0].shutdown().await;
        }

        sleep(LONGEST * 4).await;
        referee.expect_all_free();
        drop(clients);
        sleep(LONGEST).await;
        let tasks = Handle::current().metrics().num_alive_tasks();
        if tasks > 0 {
            referee.object(format!("{tasks} tasks outlived their clients"));
        }
        referee.record()
    })
}

fn setting(variable: &str) -> Option<u64> {
    std::env::var(variable)
        .ok()
        .map(|value| value.parse().unwrap())
}

#[test]
fn every_schedule_keeps_the_promises() {
    let schedules = setting("DISTLOCK_SCHEDULES").unwrap_or(2000);
    let seeds = setting("DISTLOCK_SEED").map_or(0..schedules, |seed| seed..seed + 1);
    let (mut grants, mut losses) = (0, 0);
    for seed in seeds.clone() {
        let record = simulate(seed, Weather::random);
        assert!(
            record.objections.is_empty(),
            "DISTLOCK_SEED={seed}: {:#?}",
            record.objections
        );
        grants += record.grants.len();
        losses += record.losses;
    }
    if seeds.count() >= 100 {
        assert!(
            grants > losses && losses > 0,
            "{grants} grants and {losses} losses test too little"
        );
    }
}

#[test]
fn a_seed_fixes_its_schedule() {
    for seed in 0..20 {
        assert_eq!(
            simulate(seed, Weather::random),
            simulate(seed, Weather::random)
        );
    }
}

#[test]
fn a_store_that_expires_claims_early_is_caught() {
    let dishonest = || Weather {
        skips_renewals: true,
        ..Weather::random()
    };
    assert!((0..20).any(|seed| !simulate(seed, dishonest).objections.is_empty()));
}

//! Seeded schedules under tokio's paused clock: clients contend through a network that delays,
//! repeats, reorders and drops messages, and callers cancel anywhere. Some schedules add
//! overload: a crowd of callers on a store that serves one request at a time. Others roll their
//! clients through a move to a second store.
//!
//! `DISTLOCK_SEED=N` runs one schedule. `DISTLOCK_SCHEDULES=N` sets how many run, from the seed
//! `DISTLOCK_FIRST_SEED`.

mod moving;
mod network;
mod referee;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use tokio::runtime::{Builder, Handle};
use tokio::time::{sleep, timeout};

use self::network::{Network, Weather};
use self::referee::{Record, Referee};
use crate::Client;

/// The longest lease, minimum hold or delay in any schedule.
const LONGEST: Duration = Duration::from_secs(45);

/// What the clients of a schedule do. They are all gone when it returns.
type Script = fn(Weather) -> LocalBoxFuture<'static, Arc<Referee>>;

fn simulate(seed: u64, weather: impl FnOnce() -> Weather, script: Script) -> Record {
    // The client's jitter draws on the same generator, so the seed fixes everything.
    fastrand::seed(seed);
    let weather = weather();
    let runtime = Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(async {
        let referee = script(weather).await;
        sleep(LONGEST).await;
        let tasks = Handle::current().metrics().num_alive_tasks();
        if tasks > 0 {
            referee.object(format!("{tasks} tasks outlived their clients"));
        }
        referee.record()
    })
}

const ON_ONE_STORE: Script = |weather| Box::pin(contend_on_one_store(weather));
const MOVING: Script = |weather| Box::pin(moving::roll_through_a_move(weather, false));

async fn contend_on_one_store(weather: Weather) -> Arc<Referee> {
    let referee = Arc::new(Referee::default());
    let connect = || {
        let network = Network {
            store: referee.store.clone(),
            token_base: 0,
            referee: referee.clone(),
            weather,
        };
        Client::new(network).unwrap()
    };
    let clients = [connect(), connect()];
    contend(&clients, &referee, weather).await;
    if fastrand::bool() {
        _ = clients[0].shutdown().await;
    }
    sleep(LONGEST * 4).await;
    referee.expect_all_free();
    referee
}

/// Runs two workers on each client to their end, and the crowd on the first.
async fn contend(clients: &[Client; 2], referee: &Arc<Referee>, weather: Weather) {
    let calm = weather.is_calm();
    let work = |index: usize| worker::work(clients[index % 2].clone(), referee.clone(), calm);
    let join_crowd = |index| worker::join_crowd(index, clients[0].clone(), referee.clone(), calm);
    let mut workers: Vec<_> = (0..4).map(|index| tokio::spawn(work(index))).collect();
    workers.extend((0..weather.crowd).map(|index| tokio::spawn(join_crowd(index))));
    for worker in workers {
        match timeout(LONGEST * 100, worker).await {
            Ok(Ok(())) => {}
            stopped => referee.object(format!("a worker hung or panicked: {stopped:?}")),
        }
    }
}

fn setting(variable: &str) -> Option<u64> {
    std::env::var(variable)
        .ok()
        .map(|value| value.parse().unwrap())
}

/// One schedule in ten plays a move, which takes about as long as five others.
fn play(seed: u64) -> Record {
    let script = if seed % 10 == 9 { MOVING } else { ON_ONE_STORE };
    simulate(seed, Weather::random, script)
}

#[test]
fn every_schedule_keeps_the_promises() {
    let first = setting("DISTLOCK_FIRST_SEED").unwrap_or(0);
    let all = first..first + setting("DISTLOCK_SCHEDULES").unwrap_or(2000);
    let seeds = setting("DISTLOCK_SEED").map_or(all, |seed| seed..seed + 1);
    let (mut grants, mut losses) = (0, 0);
    for seed in seeds.clone() {
        let record = play(seed);
        assert!(
            record.objections.is_empty(),
            "DISTLOCK_SEED={seed}: {:#?}",
            record.objections
        );
        grants += record.grants.len();
        losses += record.losses;
    }
    println!("seeds {seeds:?}: {grants} grants, {losses} losses");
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
        assert_eq!(play(seed), play(seed));
    }
}

#[test]
fn a_store_that_expires_claims_early_is_caught() {
    let dishonest = || Weather {
        skips_renewals: true,
        ..Weather::random()
    };
    assert!((0..20).any(|seed| {
        !simulate(seed, dishonest, ON_ONE_STORE)
            .objections
            .is_empty()
    }));
}

#[test]
fn a_move_that_skips_the_url_for_both_is_caught() {
    let skipping: Script = |weather| Box::pin(moving::roll_through_a_move(weather, true));
    let mut objections =
        (0..20).flat_map(|seed| simulate(seed, Weather::random, skipping).objections);
    assert!(objections.any(|objection| objection.contains("overlap")));
}

/// A crowd makes the store so slow that a short fixed lease is well under way at its grant.
#[test]
fn a_fixed_lease_may_be_shortened_by_a_slow_store() {
    assert_eq!(play(10601).objections, [""; 0]);
}

//! Counts the round trips of waiters that have nothing to do.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use distlock_conformance::Fixture;
use distlock_testbed::Testbed;
use tokio::task::JoinSet;

use super::holder;
use crate::report::{Figure, Target};
use crate::store::Deployment;

const WAITERS: u32 = 1000;
/// The rest of one client's waiters on a name wait inside it.
const MAX_WAITING_IN_STORE: u32 = 32;

pub(super) async fn measure(deployment: &Deployment, lease: Duration) -> Result<Vec<Figure>> {
    let Some(testbed) = deployment.testbed() else {
        return Ok(Vec::new());
    };
    let (one_name, a_name_each) = tokio::try_join!(
        round_trips_per_second(testbed, 1, lease),
        round_trips_per_second(testbed, WAITERS, lease),
    )?;
    let figure = |(names, rate)| {
        let what = format!("round trips /s of 1,000 idle waiters, {names}");
        Figure::new(what, rate, Some(Target::AtMost(50.0)))
    };
    Ok([("one name", one_name), ("a name each", a_name_each)]
        .map(figure)
        .into())
}

async fn round_trips_per_second(testbed: &Testbed, names: u32, lease: Duration) -> Result<f64> {
    let namespace = format!("idle{names}");
    let holders = distlock::connect(&testbed.url(&namespace).await?).await?;
    let _guards = holder::take(&holders, "", names, lease).await?;

    let link = testbed.link(&namespace).await?;
    let client = distlock::connect(&link.url).await?;
    let mut waiters = JoinSet::new();
    for waiter in 0..WAITERS {
        waiters.spawn(
            client
                .lock((waiter % names).to_string())
                .ttl(lease)
                .acquire(),
        );
    }
    // By now all have queued, and fallen into their rhythm.
    tokio::time::sleep(lease).await;
    let (start, before) = (Instant::now(), link.proxy.traffic().round_trips);
    tokio::time::sleep(lease).await;
    let round_trips = link.proxy.traffic().round_trips - before;
    let rate = round_trips as f64 / start.elapsed().as_secs_f64();

    let ended = waiters.try_join_next();
    ensure!(ended.is_none(), "a waiter stopped waiting: {ended:?}");
    let mut queued = 0;
    for name in 0..names {
        queued += holders.status(name.to_string()).await?.waiters.len();
    }
    ensure!(
        queued == WAITERS.min(names * MAX_WAITING_IN_STORE) as usize,
        "{queued} of {WAITERS} waiters are in the store"
    );
    waiters.shutdown().await;
    client.shutdown().await?;
    holders.shutdown().await?;
    Ok(rate)
}

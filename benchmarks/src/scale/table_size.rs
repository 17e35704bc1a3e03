//! Whether autovacuum, with its defaults, keeps PostgreSQL's tables from growing without end.

use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result};
use distlock::Client;
use distlock_testbed::Testbed;
use futures_util::stream::{self, StreamExt, TryStreamExt};

use crate::report::Figure;
use crate::stats::grouped;
use crate::store::{Deployment, Store};

const AT_ONCE: usize = 256;
const SAMPLES: u64 = 5;

pub(super) async fn measure(
    store: Store,
    deployment: &Deployment,
    cycles: u32,
) -> Result<Vec<Figure>> {
    let (Store::Postgres, Some(testbed)) = (store, deployment.testbed()) else {
        return Ok(Vec::new());
    };
    let client = distlock::connect(&testbed.url("table-size").await?).await?;
    let vacuums = async || {
        let query = "SELECT autovacuum_count FROM pg_stat_user_tables \
                     WHERE relname = 'distlock_claims'";
        number(testbed, query).await
    };
    let (start, vacuums_before) = (Instant::now(), vacuums().await?);
    let mut figures = Vec::new();
    let cycles_by = |sample| u64::from(cycles) * sample / SAMPLES;
    for sample in 1..=SAMPLES {
        let done = cycles_by(sample);
        cycle_each(&client, cycles_by(sample - 1)..done).await?;
        let query = "SELECT sum(pg_total_relation_size(relid)) / 1e6 FROM pg_stat_user_tables \
                     WHERE starts_with(relname, 'distlock_')";
        let what = format!("MB with indexes after {} cycles", grouped(done));
        figures.push(Figure::new(what, number(testbed, query).await?, None));
    }
    figures.extend([
        Figure::new("seconds", start.elapsed().as_secs_f64(), None),
        Figure::new("autovacuum runs", vacuums().await? - vacuums_before, None),
    ]);
    client.shutdown().await?;
    Ok(figures.into_iter().map(|it| it.under("tables")).collect())
}

/// A name that never comes again is the worst case: no later cycle tidies its index entries.
async fn cycle_each(client: &Client, names: Range<u64>) -> Result<()> {
    let cycle = async |name: u64| {
        client
            .lock(name.to_string())
            .acquire()
            .await?
            .release()
            .await
    };
    let cycles = stream::iter(names).map(cycle).buffer_unordered(AT_ONCE);
    Ok(cycles.try_collect().await?)
}

async fn number(testbed: &Testbed, query: &str) -> Result<f64> {
    let answer = testbed.cli(&["-c", query]).await?;
    (answer.trim().parse()).with_context(|| format!("{query} gave {answer:?}"))
}

//! Whether autovacuum, with its defaults, keeps PostgreSQL's tables from growing without end.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use distlock::Client;
use distlock_testbed::Testbed;
use futures_util::stream::{self, StreamExt, TryStreamExt};

use crate::report::Figure;
use crate::stats::grouped;
use crate::store::{Deployment, Store};

const AT_ONCE: usize = 256;
/// The size is read after each step of this many cycles.
const STEP: u64 = 20_000;
/// Enough to show whether the size levels off. By default they come a minute apart.
const VACUUMS: f64 = 6.0;
const TIME_LIMIT: Duration = Duration::from_secs(900);

/// Cycles at full speed until `cycles` are done and autovacuum has come several times.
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
    let (mut figures, mut done, mut vacuums_seen) = (Vec::new(), 0, 0.0);
    while done < cycles.into() || vacuums_seen < VACUUMS {
        ensure!(start.elapsed() < TIME_LIMIT, "autovacuum came too seldom");
        cycle_each(&client, done..done + STEP).await?;
        done += STEP;
        let vacuums = vacuums().await? - vacuums_before;
        if std::mem::replace(&mut vacuums_seen, vacuums) < vacuums {
            let query = "SELECT sum(pg_total_relation_size(relid)) / 1e6 \
                         FROM pg_stat_user_tables WHERE starts_with(relname, 'distlock_')";
            let what = format!("MB after {} cycles, at vacuum {vacuums}", grouped(done));
            figures.push(Figure::new(what, number(testbed, query).await?, None));
        }
    }
    figures.push(Figure::new("seconds", start.elapsed().as_secs_f64(), None));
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

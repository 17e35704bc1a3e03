//! Many tasks want one name, give up soon, and try again at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use distlock::{Client, ErrorKind};
use tokio::time::sleep;

use super::{NONE, SHORT_LEASE, exit_with, lost};
use crate::report::Figure;
use crate::scale::holder;
use crate::stats::grouped;

const BYSTANDERS: u32 = 100;
/// Longer than any wait, so that tasks are giving up by the time grants are counted.
const LEAD_IN: Duration = Duration::from_secs(3);
const LENGTH: Duration = Duration::from_secs(6);

#[derive(Default)]
struct Counts {
    grants: AtomicU32,
    errors: AtomicU32,
}

pub(super) async fn run(url: &str, tasks: u32) -> Result<()> {
    let client = distlock::connect(url).await?;
    let bystanders = holder::take(&client, "bystander-", BYSTANDERS, SHORT_LEASE).await?;
    let counts = Arc::<Counts>::default();
    for _ in 0..tasks {
        tokio::spawn(compete(client.clone(), counts.clone()));
    }
    sleep(LEAD_IN).await;
    let (start, before) = (Instant::now(), counts.grants.load(Relaxed));
    sleep(LENGTH).await;
    let rate = f64::from(counts.grants.load(Relaxed) - before) / start.elapsed().as_secs_f64();

    let figures = [
        Figure::new("grants /s", rate, None),
        Figure::new(
            format!("lost of {BYSTANDERS} other holds"),
            lost(&bystanders),
            NONE,
        ),
        Figure::new(
            "errors other than a timeout",
            counts.errors.load(Relaxed),
            None,
        ),
    ];
    let heading = format!("hot lock, {} tasks", grouped(tasks.into()));
    exit_with(&figures.map(|figure| figure.under(&heading)))
}

async fn compete(client: Client, counts: Arc<Counts>) {
    loop {
        let cycle = async {
            let wait = Duration::from_millis(fastrand::u64(200..=2000));
            let guard = client.lock("hot").wait(wait).acquire().await?;
            counts.grants.fetch_add(1, Relaxed);
            sleep(Duration::from_millis(2)).await;
            guard.release().await
        };
        if let Err(error) = cycle.await
            && error.kind() != ErrorKind::TimedOut
        {
            if counts.errors.fetch_add(1, Relaxed) == 0 {
                eprintln!("The first error: {error}");
            }
            // An error that needs no request would otherwise keep the thread for good.
            tokio::task::yield_now().await;
        }
    }
}

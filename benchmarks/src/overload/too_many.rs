//! One client asks for more holds than it can renew.

use anyhow::Result;
use distlock::ErrorKind;
use futures_util::StreamExt;

use super::{NONE, SHORT_LEASE, exit_with, lost};
use crate::report::Figure;
use crate::scale::holder;
use crate::stats::grouped;

pub(super) async fn run(url: &str, locks: u32) -> Result<()> {
    let client = distlock::connect(url).await?;
    let lease = SHORT_LEASE.max(client.limits().least_lease);
    let (mut guards, mut refused, mut failed) = (Vec::new(), 0, 0);
    let mut outcomes = holder::acquire_each(&client, "", locks, lease);
    while let Some(outcome) = outcomes.next().await {
        match outcome {
            Ok(guard) => guards.push(guard),
            Err(error)
                if error.kind() == ErrorKind::Unavailable
                    && error.to_string().contains("overloaded") =>
            {
                refused += 1;
            }
            Err(error) => {
                if failed == 0 {
                    eprintln!("The first error: {error}");
                }
                failed += 1;
            }
        }
    }
    tokio::time::sleep(3 * lease).await;

    let figures = [
        Figure::new("granted", guards.len() as f64, None),
        Figure::new("refused as overloaded", refused, None),
        Figure::new("failed otherwise", failed, None),
        Figure::new("lost within three leases", lost(&guards), NONE),
    ];
    let heading = format!("{} holds of {lease:?}", grouped(locks.into()));
    exit_with(&figures.map(|figure| figure.under(&heading)))
}

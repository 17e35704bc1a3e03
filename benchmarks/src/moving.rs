//! What a cycle costs on two stores at once, as during a move, beside a cycle on each.

use anyhow::Result;
use distlock::moving::{finish, start};
use distlock_testbed::Testbed;

use crate::locks::ours::Distlock;
use crate::network::{Link, Network};
use crate::report::MoveCost;
use crate::stats::Summary;
use crate::store::Store;
use crate::timed::{Schedule, checked_run};
use crate::workload::{Workload, millis};

/// The old store and the new one.
pub(crate) const MOVES: [[Store; 2]; 3] = [
    [Store::Redis, Store::Etcd],
    [Store::Etcd, Store::Mysql],
    [Store::Zookeeper, Store::Postgres],
];

pub(crate) async fn measure(
    [old, new]: [(Store, &Testbed); 2],
    network: Network,
    schedule: Schedule,
) -> Result<MoveCost> {
    eprintln!(
        "{} to {}, {}",
        old.0.title(),
        new.0.title(),
        network.title()
    );
    let old_link = Link::open(old.1, network).await?;
    let new_link = Link::open(new.1, network).await?;
    // A marker stays, so each move has a namespace of its own.
    let start_move = async || {
        let namespace = format!("move-{:08x}", fastrand::u32(..));
        let (old, new) = (old_link.url(&namespace), new_link.url(&namespace));
        anyhow::Ok(start(old.await?, new.await?).await?.url)
    };
    let (unmarked, marked) = (start_move().await?, start_move().await?);
    finish(&marked).await?;
    let alone = (old_link.url("alone").await?, new_link.url("alone").await?);

    let mut clients = [alone.0, alone.1, unmarked, marked].map(|it| (Distlock::new(it), vec![]));
    let plan = Workload::Solo.plan().expect("every lock runs this");
    for _ in 0..schedule.repeats {
        for (client, samples) in &mut clients {
            let run = checked_run(old.0, client, &plan, schedule.timing(), None).await?;
            samples.push(millis(schedule.length) / run.cycles[0] as f64);
        }
    }
    let [old_ms, new_ms, before_marker_ms, after_marker_ms] =
        clients.map(|(_, samples)| Summary::of(samples));
    Ok(MoveCost {
        old: old.0,
        new: new.0,
        network,
        old_ms,
        new_ms,
        before_marker_ms,
        after_marker_ms,
    })
}

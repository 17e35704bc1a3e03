//! Leader election. Start `leader one`, `leader two` and `leader three`, even before their store.
//! Each says who leads. Kill the leader, or restart the store, and they carry on.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result};
use distlock::{Term, Watch};

const ELECTION: &str = "scheduler/leader";

#[tokio::main]
async fn main() -> Result<()> {
    let me = env::args().nth(1).context("usage: leader NAME")?;
    let locks = distlock::connect_lazy(env::var("DISTLOCK_URL").context("set DISTLOCK_URL")?)?;
    tokio::spawn(follow(locks.watch(ELECTION)));

    // The ttl is how long a crashed leader goes unreplaced.
    let candidate = locks.lock(ELECTION).label(me).ttl(Duration::from_secs(3));
    let stop = tokio::signal::ctrl_c();
    Ok(candidate.campaign_until(stop, lead).await?)
}

async fn lead(term: Term) {
    println!("leading in term {}", term.token());
    // The leader's work goes here.
    term.ending().await;
    println!("stepping down");
}

async fn follow(mut watch: Watch) {
    while let Some(state) = watch.next().await {
        match state.map(|lock| lock.holders.into_iter().find_map(|holder| holder.label)) {
            Ok(Some(leader)) => println!("leader: {}", leader.escape_debug()),
            Ok(None) => println!("no leader"),
            Err(error) => println!("leader unknown: {error}"),
        }
    }
}

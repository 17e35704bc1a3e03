//! Leader election. Start `leader one` and `leader two`, kill the leader, and the standby takes
//! over. `leader --who` shows who leads.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result};
use distlock::{Client, ErrorKind, Hold};

const ELECTION: &str = "scheduler/leader";

#[tokio::main]
async fn main() -> Result<()> {
    let argument = env::args()
        .nth(1)
        .context("usage: leader NAME | leader --who")?;
    let locks = distlock::connect(env::var("DISTLOCK_URL").context("set DISTLOCK_URL")?).await?;
    match argument.as_str() {
        "--who" => show_leader(&locks).await,
        me => campaign(&locks, me).await,
    }
}

async fn campaign(locks: &Client, me: &str) -> Result<()> {
    loop {
        println!("standing by");
        // The ttl is how long a crashed leader goes unreplaced.
        let election = locks.lock(ELECTION).label(me).ttl(Duration::from_secs(3));
        let Err(error) = election.run(lead).await;
        match error.kind() {
            ErrorKind::Lost | ErrorKind::Unavailable => eprintln!("{error}"),
            _ => return Err(error.into()),
        }
    }
}

/// Runs until the leadership is lost, when `run` drops it.
async fn lead(hold: Hold) -> std::convert::Infallible {
    loop {
        println!("leading in term {}", hold.token());
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn show_leader(locks: &Client) -> Result<()> {
    let status = locks.status(ELECTION).await?;
    for (role, claims) in [("leader", status.holders), ("standby", status.waiters)] {
        for claim in claims {
            println!("{role}: {}", claim.label.unwrap_or(claim.id).escape_debug());
        }
    }
    Ok(())
}

//! Callers go on acquiring while the store is away.

use std::time::{Duration, Instant};

use anyhow::Result;
use distlock::Client;
use distlock::backend::Wrapped;
use distlock_conformance::{Fault, Fixture};
use nix::sys::resource::UsageWho;
use sqlx::{Connection, Executor, SqliteConnection};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{interval, sleep, sleep_until};

use super::counted::Counted;
use super::{NONE, Scenario, exit_with, lost};
use crate::report::{Figure, Target};
use crate::scale::holder;
use crate::store::Deployment;
use crate::usage::{cpu_seconds, memory_bytes};

const OUTAGE: Duration = Duration::from_secs(20);
const HOLDS: u32 = 100;
/// Renewals fall due in the outage, and the holds outlast it.
const LEASE: Duration = Duration::from_secs(30);
/// The backlog is gone after this much quiet, which is longer than a request's timeout.
const QUIET: Duration = Duration::from_secs(6);
const TIME_LIMIT: Duration = Duration::from_secs(60);

pub(crate) async fn measure(deployment: &Deployment) -> Result<Vec<Figure>> {
    let Some(testbed) = deployment.testbed() else {
        let url = deployment.url("outage").await?;
        let lock_the_file = async || {
            let mut file = SqliteConnection::connect(&url).await?;
            file.execute("BEGIN IMMEDIATE").await?;
            Ok(file)
        };
        return through("file locked", &url, lock_the_file, drop).await;
    };
    let mut figures = Vec::new();
    for (name, fault) in [("cut", Fault::Cut), ("silent", Fault::Silence)] {
        let link = testbed.link(&format!("outage-{name}")).await?;
        let begin = async || {
            link.proxy.apply(fault);
            Ok(&link.proxy)
        };
        figures.extend(through(name, &link.url, begin, |proxy| proxy.restore()).await?);
    }
    Ok(figures)
}

async fn through<T>(
    name: &str,
    url: &str,
    begin: impl AsyncFnOnce() -> Result<T>,
    end: impl FnOnce(T),
) -> Result<Vec<Figure>> {
    let mut child = Scenario::Outage.spawn(url)?;
    child.answer::<()>().await?;
    let outage = begin().await?;
    child.ask::<()>("begun").await?;
    end(outage);
    let figures: Vec<Figure> = child.ask("ended").await?;
    let heading = format!("outage, {name}");
    Ok(figures.into_iter().map(|it| it.under(&heading)).collect())
}

pub(super) async fn run(url: &str) -> Result<()> {
    let store = Wrapped::new(distlock::open(url).await?, Counted::default());
    let client = Client::new(store.clone())?;
    let counted = store.wrapper();
    let holds = holder::take(&client, "held-", HOLDS, LEASE).await?;
    let first_lease_ends = Instant::now() + LEASE;
    let mut parent = BufReader::new(tokio::io::stdin()).lines();
    let mut wait_for_parent = async || {
        println!("null");
        parent.next_line().await
    };

    wait_for_parent().await?;
    let memory_before = memory_bytes("VmRSS")?;
    let cpu_before = cpu_seconds(UsageWho::RUSAGE_SELF)?;
    acquire_every_millisecond(&client).await;
    counted.reset();
    let returned = Instant::now();
    wait_for_parent().await?;

    let last_busy = || counted.counts().last_busy.unwrap_or(returned);
    while last_busy().elapsed() < QUIET && returned.elapsed() < TIME_LIMIT {
        sleep(QUIET / 10).await;
    }
    // Only by now is a hold lost if it was never renewed.
    sleep_until(first_lease_ends.into()).await;

    let megabytes = (memory_bytes("VmHWM")? - memory_before) / 1e6;
    let cpu = cpu_seconds(UsageWho::RUSAGE_SELF)? - cpu_before;
    let (sent, backlog) = (counted.counts(), last_busy() - returned);
    let requests = sent.acquires + sent.renewals + sent.releases;
    exit_with(&[
        Figure::new("peak growth, MB", megabytes, Some(Target::AtMost(50.0))),
        Figure::new("CPU seconds", cpu, None),
        Figure::new(format!("lost of {HOLDS} holds"), lost(&holds), NONE),
        Figure::new("requests after the return", requests, None),
        Figure::new("releases among those", sent.releases, None),
        Figure::new(
            "seconds until the backlog is gone",
            backlog.as_secs_f64(),
            Some(Target::AtMost(5.0)),
        ),
    ])
}

/// Half of the callers wait briefly, and half not at all.
async fn acquire_every_millisecond(client: &Client) {
    let mut ticks = interval(Duration::from_millis(1));
    for number in 0..OUTAGE.as_millis() {
        ticks.tick().await;
        let lock = client.lock(number.to_string());
        if number % 2 == 0 {
            tokio::spawn(lock.wait(Duration::from_millis(200)).acquire());
        } else {
            tokio::spawn(lock.try_acquire());
        }
    }
}

//! Tickets that pass between real processes, which share nothing but the store.

use crate::harness::child::{Job, Process};
use crate::kit::*;

cases! {
    a_renewed_ticket_outlives_its_first_lease: [Outside, Has(Tickets)],
    a_minimum_is_kept_by_the_process_that_releases: [Outside, Has(Tickets), Has(MinHold)],
    a_wall_clock_that_is_ahead_ends_no_hold: [Outside, Has(Tickets), Has(MinHold), With(Link)],
    a_wall_clock_that_is_behind_prolongs_no_hold: [Outside, Has(Tickets), Has(MinHold), With(Link)],
}

fn tickets_of(lease: Duration) -> Job {
    Job {
        tickets: true,
        ..Job::hold(lease)
    }
}

async fn a_renewed_ticket_outlives_its_first_lease(cx: Context) -> Result<()> {
    let (a, lease) = (cx.actor().await?, cx.ttl() + 2 * cx.slack());
    let start = || Process::start(&cx, tickets_of(lease));
    // What one process knows can suit another by chance, so there are several pairs.
    let pairs = ["x", "y", "z"].map(async |name| {
        let (mut renewer, issuer) = tokio::try_join!(start(), start())?;
        let ticket = issuer.issue(name).await?;
        let first_lease_is_over = cx.soon() + lease;
        sleep(cx.slack() + cx.ttl() / 2).await;
        let renewed = Instant::now();
        renewer.use_ticket("renew", &ticket).await?;
        let second_lease_is_over = cx.soon() + lease;

        let next = take_by(second_lease_is_over, a.lock(name)).await?;
        ensure!(
            Instant::now() > first_lease_is_over,
            "the renewal was in vain"
        );
        not_before(renewed, lease)?;
        rises(ticket.token(), next.token())
    });
    try_join_all(pairs).await.map(drop)
}

async fn a_minimum_is_kept_by_the_process_that_releases(cx: Context) -> Result<()> {
    let job = Job {
        at_least: cx.ttl(),
        ..tickets_of(LONG)
    };
    let start = || Process::start(&cx, job);
    let (a, issuer, mut releaser) = tokio::try_join!(cx.actor(), start(), start())?;
    let started = Instant::now();
    let ticket = issuer.issue("x").await?;
    releaser.use_ticket("release", &ticket).await?;
    take_by(cx.after_expiry(), a.lock("x")).await.map(drop)?;
    not_before(started, cx.ttl())
}

async fn a_wall_clock_that_is_ahead_ends_no_hold(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let mut skewed = Process::start_skewed(&cx, tickets_of(LONG), "+3h", "AAA+11").await?;
    let ticket = take_ticket(a.lock("x").lease(LONG).at_least(LONG).at_most(2 * LONG)).await?;
    skewed.use_ticket("renew", &ticket).await?;
    skewed.use_ticket("release", &ticket).await?;
    busy(a.lock("x")).await
}

async fn a_wall_clock_that_is_behind_prolongs_no_hold(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let mut skewed = Process::start_skewed(&cx, tickets_of(LONG), "-3h", "BBB-13").await?;
    let ticket = take_ticket(a.lock("x").lease(LONG).at_least(cx.ttl())).await?;
    sleep_until(cx.after_expiry()).await;
    skewed.use_ticket("release", &ticket).await?;
    take(a.lock("x")).await.map(drop)
}

//! Logins and rights.

use crate::kit::*;

cases! {
    holds_and_waits_outlast_their_logins: [With(ExpiringCredentials)],
    the_documented_rights_are_enough: [With(LeastRights)],
    wrong_credentials_are_denied_at_once: [With(WrongCredentials)],
}

async fn holds_and_waits_outlast_their_logins(cx: Context) -> Result<()> {
    let [a, b, idle] = cx.actors().await?;
    let guard = take(a.lock("x").ttl(cx.ttl())).await?;
    let waiter = b.enqueue(b.lock("x")).await?;
    sleep(Duration::from_secs(4) + cx.ttl()).await;
    busy(idle.lock("x")).await?;
    guard.release().await?;
    waiter.granted_by(cx.soon()).await.map(drop)
}

/// Between them, these make every kind of request.
const TOUR: &[&str] = &[
    "exclusion::contenders_hold_one_at_a_time",
    "fairness::a_waiter_moves_up_behind_an_expiring_holder",
    "hold_bounds::a_minimum_outlasts_the_release",
    "leases::a_fixed_lease_is_extended_by_hand",
    "marker::the_first_stays_until_it_is_removed",
    "model::random_mixes_of_modes_follow_the_grant_rule",
    "modes::readers_get_in_when_a_waiting_writer_gives_up",
    "operate::force_lets_the_next_in_and_tells_the_holder",
    "operate::health_needs_no_lock",
    "operate::list_shows_the_locks_that_are_held",
    "reentrancy::the_store_shows_the_hold_count",
    "requests::an_expired_claim_cannot_touch_the_next",
];

async fn the_documented_rights_are_enough(cx: Context) -> Result<()> {
    let mut visits = Vec::new();
    for (n, &name) in TOUR.iter().enumerate() {
        let case = super::all().find(|case| case.name() == name);
        let case = case.context("no such case")?;
        let objection = cx.subject.objection(case.needs, cx.namespace()).await?;
        if objection.is_none() {
            let namespace = format!("{}-{n}", cx.namespace());
            let url = cx.fixture().url_with_least_rights(&namespace).await?;
            let there = cx.elsewhere(namespace, url);
            visits.push(async move { (case.run)(there).await.context(name) });
        }
    }
    try_join_all(visits).await.map(drop)
}

async fn wrong_credentials_are_denied_at_once(cx: Context) -> Result<()> {
    let url = cx
        .fixture()
        .url_with_wrong_credentials(cx.namespace())
        .await?;
    // Some servers accept any login, and refuse what it then asks for.
    let connect = || async {
        let store = (cx.subject.connect)(url.clone()).await?;
        distlock_core::Client::builder(store).build()
    };
    let locking = async { connect().await?.lock("x").acquire().await.map(drop) };
    let checking = async { connect().await?.health().await };
    let both = async { tokio::join!(locking, checking) };
    let (locked, health) = by(cx.soon() + cx.ttl(), "the refusal", both).await?;
    keeps_the_password(&url, refused(Denied, "a wrong password", locked)?)?;
    keeps_the_password(&url, refused(Denied, "health with it", health)?)
}

//! Who holds a lock, and how to get it back.

use std::collections::BTreeSet;

use distlock_core::{ClaimStatus, Client};

use super::names::AWKWARD;
use crate::kit::*;
use crate::subject::with_option;

cases! {
    status_shows_holders_and_waiters_in_order: [Has(Inspect), Has(Fair), Has(Modes)],
    status_shows_label_token_age_and_time_left: [Has(Inspect)],
    status_shows_a_minimum_hold_after_release: [Has(Inspect), Has(MinHold)],
    expired_claims_are_not_shown: [Has(Inspect), Has(List)],
    list_shows_the_locks_that_are_held: [Has(List)],
    list_takes_its_prefix_as_plain_text: [Has(List), Scratch],
    list_shows_only_its_own_namespace: [Has(List), Scratch],
    list_pages_through_many_locks: [Has(List), Scratch],
    force_lets_the_next_in_and_tells_the_holder: [Has(Inspect), Has(Evict)],
    force_with_a_token_removes_only_that_grant: [Has(Inspect), Has(Evict), Has(Modes)],
    force_ends_a_minimum_hold: [Has(Inspect), Has(Evict), Has(MinHold)],
    a_resent_eviction_spares_the_next_holder: [Has(Inspect), Has(Evict)],
    health_needs_no_lock,
}

async fn listed(client: &Client, prefix: &str) -> Result<BTreeSet<String>> {
    let (mut pages, mut names) = (client.list(prefix), BTreeSet::new());
    while let Some(page) = pages.next_page().await? {
        for lock in page {
            ensure!(
                !lock.is_free(),
                "{:?} is listed without a holder",
                lock.name
            );
            names.insert(lock.name.to_string());
        }
    }
    Ok(names)
}

async fn only_holder(client: &Client, name: &str) -> Result<ClaimStatus> {
    let mut status = client.status(name).await?;
    ensure!(
        status.holders.len() == 1,
        "in place of one holder, the store shows {status:?}"
    );
    Ok(status.holders.remove(0))
}

async fn status_shows_holders_and_waiters_in_order(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    ensure!(
        b.status("x").await?.is_free(),
        "an unused lock has a holder"
    );
    let _first = take(a.lock("x").shared().label("1")).await?;
    let _second = take(b.lock("x").shared().label("2")).await?;
    let _third = a.enqueue(a.lock("x").label("3")).await?;
    let _fourth = b.enqueue(b.lock("x").permits(7).label("4")).await?;
    let status = b.status("x").await?;
    let shows = |claims: &[ClaimStatus], expected: [(&str, Mode); 2]| {
        let shown = claims
            .iter()
            .map(|claim| (claim.label.as_deref(), claim.mode));
        shown.eq(expected.map(|(label, mode)| (Some(label), mode)))
    };
    let right = shows(&status.holders, [("1", Mode::Shared), ("2", Mode::Shared)])
        && shows(
            &status.waiters,
            [("3", Mode::Exclusive), ("4", Mode::Permits(7))],
        );
    ensure!(right, "the store shows {status:?}");
    Ok(())
}

async fn status_shows_label_token_age_and_time_left(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let label = format!("{:é<120}", "it's \"a\" {b}:c|d,e=f\\ %s 🔒 ");
    let started = Instant::now();
    let guard = take(a.lock("x").label(&label)).await?;
    sleep(2 * cx.slack()).await;
    still_holds(&guard).await?;
    let shown = only_holder(&b, "x").await?;
    let right = shown.label.as_ref() == Some(&label) && shown.token == Some(guard.token());
    ensure!(right, "the store shows {shown:?}");
    let ages = cx.slack()..=started.elapsed() + cx.slack();
    ensure!(
        shown.age.is_some_and(|age| ages.contains(&age)),
        "the age is {:?}",
        shown.age
    );
    let times = guard.valid_for().saturating_sub(cx.slack())..=LONG + cx.slack();
    let left = shown.time_left;
    ensure!(
        left.is_none_or(|left| times.contains(&left)),
        "the time left is {left:?}"
    );
    Ok(())
}

async fn status_shows_a_minimum_hold_after_release(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let token = cycle(a.lock("x").at_least(LONG)).await?;
    let shown = only_holder(&a, "x").await?;
    ensure!(
        shown.hold_count == 0 && shown.token == Some(token),
        "the store shows {shown:?}"
    );
    Ok(())
}

async fn expired_claims_are_not_shown(cx: Context) -> Result<()> {
    let (a, b) = (cx.bare().await?, cx.actor().await?);
    for name in ["x", "y"] {
        a.granted(&Bare::claim(name, cx.ttl())?).await?;
    }
    sleep_until(cx.after_expiry()).await;
    ensure!(
        b.status("x").await?.is_free(),
        "status shows an expired claim"
    );
    ensure!(
        listed(&b, "").await?.is_empty(),
        "list shows an expired claim"
    );
    Ok(())
}

async fn list_shows_the_locks_that_are_held(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let _guard = take(a.lock_all(["x/1", "x/2", "y"])).await?;
    cycle(a.lock("x/3")).await?;
    let found = listed(&b, "x/").await?;
    ensure!(found.iter().eq(["x/1", "x/2"]), "the list is {found:?}");
    Ok(())
}

async fn list_takes_its_prefix_as_plain_text(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let _guards = try_join_all(AWKWARD.iter().map(|name| take(a.lock(name)))).await?;
    cycle(a.lock("a released one")).await?;
    let prefixes = [
        "", "a", "A", "a ", "a/", "/", "a%", "a%2", "%", "a_", "_", "a*", "*", "a?", "[", "[a]",
        "a\\", "{", ".", "a'", "🔒", "\u{ffff}", "none",
    ];
    for prefix in prefixes {
        let expected = AWKWARD.iter().filter(|name| name.starts_with(prefix));
        let expected: BTreeSet<_> = expected.map(|name| name.to_string()).collect();
        let found = listed(&b, prefix).await?;
        let wrong: Vec<_> = found.symmetric_difference(&expected).collect();
        ensure!(
            wrong.is_empty(),
            "the list for {prefix:?} is wrong about {wrong:?}"
        );
    }
    Ok(())
}

async fn list_shows_only_its_own_namespace(cx: Context) -> Result<()> {
    let own = cx.namespace();
    let mut held = Vec::new();
    for (n, suffix) in ["", "a", "/a", ":a", "*", "%", "_"].into_iter().enumerate() {
        let url = with_option(cx.url(), "namespace", Some(&format!("{own}{suffix}")));
        let client = cx.actor_at(&url).await?;
        held.push((take(client.lock(format!("x{n}"))).await?, client));
    }
    for (guard, client) in &held {
        let found = listed(client, "").await?;
        ensure!(
            found.iter().eq([guard.name()]),
            "beside {:?} it shows {found:?}",
            guard.name()
        );
    }
    let outside = cx
        .actor_at(&with_option(cx.url(), "namespace", None))
        .await?;
    for prefix in [own, &format!("/{own}")] {
        let found = listed(&outside, prefix).await?;
        ensure!(found.is_empty(), "with no namespace it shows {found:?}");
    }
    Ok(())
}

async fn list_pages_through_many_locks(cx: Context) -> Result<()> {
    let _turn = heavy_turn().await;
    let [a, b] = cx.actors().await?;
    let names: Vec<_> = (0..1100).map(|n| format!("x{n}")).collect();
    let guards = take_many(names.iter().map(|name| a.lock(name))).await?;
    let found = listed(&b, "x").await?;
    ensure!(
        found == names.into_iter().collect(),
        "{} of 1100 locks are listed",
        found.len()
    );
    release_many(guards).await
}

async fn force_lets_the_next_in_and_tells_the_holder(cx: Context) -> Result<()> {
    let [a, b, operator] = cx.actors().await?;
    ensure!(
        operator.force_release("x", None).await?.is_empty(),
        "a free lock had a holder"
    );
    let stuck = take(a.lock("x").ttl(3 * cx.ttl())).await?;
    let waiter = b.enqueue(b.lock("x")).await?;
    let removed = operator.force_release("x", None).await?;
    let told_by = cx.after_expiry();
    ensure!(
        removed
            .iter()
            .map(|claim| claim.token)
            .eq([Some(stuck.token())]),
        "it removed {removed:?}"
    );
    let next = waiter.granted_by(cx.soon()).await?;
    by(told_by, "the holder to hear", stuck.lost()).await?;
    succeeds(&next, &stuck)?;
    refused(
        Lost,
        "releasing after a forced release",
        stuck.release().await,
    )?;
    still_holds(&next).await
}

async fn force_with_a_token_removes_only_that_grant(cx: Context) -> Result<()> {
    let [a, operator] = cx.actors().await?;
    let stale = cycle(a.lock("x")).await?;
    let (spared, stuck) = (
        take(a.lock("x").shared()).await?,
        take(a.lock("x").shared()).await?,
    );
    let removed = operator.force_release("x", Some(stale)).await?;
    ensure!(removed.is_empty(), "a stale token removed {removed:?}");
    operator.force_release("x", Some(stuck.token())).await?;
    refused(
        Lost,
        "releasing after a forced release",
        stuck.release().await,
    )?;
    still_holds(&spared).await
}

async fn force_ends_a_minimum_hold(cx: Context) -> Result<()> {
    let [a, operator] = cx.actors().await?;
    cycle(a.lock("x").at_least(LONG)).await?;
    busy(a.lock("x")).await?;
    operator.force_release("x", None).await?;
    take(a.lock("x")).await.map(drop)
}

async fn a_resent_eviction_spares_the_next_holder(cx: Context) -> Result<()> {
    use distlock_core::backend::Released::{Gone, Removed};
    let (a, operator, name) = (
        cx.actor().await?,
        cx.store().await?,
        distlock_core::Name::new("x")?,
    );
    let _evicted = take(a.lock("x")).await?;
    let id = only_holder(&a, "x").await?.id;
    ensure!(
        operator.evict(&name, &id).await? == Removed,
        "a live claim was gone"
    );
    let next = take(a.lock("x")).await?;
    for id in [&id, "", "*", "..", "../x", "' OR ''='"] {
        ensure!(
            operator.evict(&name, id).await? == Gone,
            "the id {id:?} removed something"
        );
    }
    still_holds(&next).await
}

async fn health_needs_no_lock(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    a.health().await?;
    ensure!(a.seen().acquires == 0, "health asked for a lock");
    Ok(())
}

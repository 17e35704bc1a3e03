//! Locks that pass from one client to another as text.

use distlock_core::backend::{Released, Renewed};
use distlock_core::{Client, Ticket, Token};

use crate::kit::*;
use crate::subject::with_option;

cases! {
    a_maximum_ends_a_ticket_that_is_being_renewed: [Has(Tickets)],
    a_minimum_counts_from_the_grant_and_not_the_release: [Scratch, Has(Tickets), Has(MinHold)],
    one_that_ran_out_cannot_touch_the_next: [Has(Tickets)],
    outlast_their_client_and_are_released_by_another: [Has(Tickets)],
    one_that_was_released_cannot_touch_the_next: [Has(Tickets)],
    a_renewal_leaves_a_longer_minimum: [Has(Tickets), Has(MinHold)],
    a_release_leaves_the_other_holders: [Has(Tickets), Has(Modes)],
    the_loss_of_one_name_loses_the_ticket: [Has(Tickets), Has(Evict)],
    a_renewal_compares_the_token: [Has(Tickets)],
    a_refusal_leaves_nothing_locked: [Has(Tickets), Has(MinHold)],
    are_refused_by_a_store_without_them: [Scratch, NoTickets],
    one_for_another_namespace_is_invalid: [Scratch, Has(Tickets), Has(Identity)],
    work_through_another_address: [Has(Tickets), With(Link)],
    keep_their_tokens_under_another_token_base: [Has(Tickets), Has(TokenBase)],
}

async fn is_stale(client: &Client, ticket: &Ticket) -> Result<()> {
    refused(
        Lost,
        "renewing a stale ticket",
        client.renew_ticket(ticket).await,
    )?;
    refused(
        Lost,
        "releasing a stale ticket",
        client.release_ticket(ticket).await,
    )
    .map(drop)
}

async fn outlast_their_client_and_are_released_by_another(cx: Context) -> Result<()> {
    let [a, b, c] = cx.actors().await?;
    let guard = take(a.lock_all(["y", "x/é %"]).lease(LONG).label("deploy")).await?;
    let hold = guard.hold();
    let ticket: Ticket = guard.into_ticket().await?.to_string().parse()?;
    ensure!(ticket.tokens().eq(hold.tokens()), "the tokens have changed");
    ensure!(!hold.is_held(), "a guard is valid beside its ticket");
    a.shutdown().await?;

    let mut waiter = c.enqueue(c.lock("y")).await?;
    let valid_for = b.renew_ticket(&ticket).await?;
    ensure!(
        (LONG / 2..LONG).contains(&valid_for),
        "renewed for {valid_for:?}"
    );
    let label = b.status("y").await?.holders.remove(0).label;
    ensure!(label.as_deref() == Some("deploy"), "the label is {label:?}");
    busy(c.lock("x/é %")).await?;
    waiter.still_waits()?;

    b.release_ticket(&ticket).await?;
    rises(ticket.token(), waiter.granted_by(cx.soon()).await?.token())?;
    take(c.lock("x/é %")).await.map(drop)
}

async fn one_that_ran_out_cannot_touch_the_next(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let started = Instant::now();
    let ticket = take_ticket(a.lock("x").lease(cx.ttl())).await?;
    let next = take_by(cx.after_expiry(), a.lock("x")).await?;
    not_before(started, cx.ttl())?;
    is_stale(&b, &ticket).await?;
    is_stale(&a, &ticket).await?;
    still_holds(&next).await
}

/// The issuer may store its next claim where the first one was.
async fn one_that_was_released_cannot_touch_the_next(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    for releaser in [&a, &b] {
        let ticket = take_ticket(a.lock("x").lease(LONG)).await?;
        releaser.release_ticket(&ticket).await?;
        is_stale(&a, &ticket).await?;
        let next = take(a.lock("x")).await?;
        is_stale(&b, &ticket).await?;
        is_stale(&a, &ticket).await?;
        next.release().await?;
    }
    Ok(())
}

async fn a_minimum_counts_from_the_grant_and_not_the_release(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let (started, min_hold) = (Instant::now(), cx.ttl() + 2 * cx.slack());
    let ticket = take_ticket(a.lock("x").lease(LONG).at_least(min_hold)).await?;
    let deadline = cx.soon() + min_hold;
    sleep(cx.slack() + cx.ttl() / 4).await;
    b.release_ticket(&ticket).await?;
    is_stale(&b, &ticket).await?;
    take_by(deadline, a.lock("x")).await.map(drop)?;
    not_before(started, min_hold)
}

async fn a_renewal_leaves_a_longer_minimum(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let ticket = take_ticket(a.lock("x").lease(cx.ttl()).at_least(LONG)).await?;
    b.renew_ticket(&ticket).await?;
    let left = b.status("x").await?.holders.remove(0).time_left;
    ensure!(
        left.is_none_or(|left| left > LONG / 2),
        "only {left:?} is left"
    );
    Ok(())
}

async fn a_maximum_ends_a_ticket_that_is_being_renewed(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let (started, max_hold) = (Instant::now(), 2 * cx.ttl());
    let ticket = take_ticket(a.lock("x").lease(LONG).at_most(max_hold)).await?;
    let (end, deadline) = (
        Instant::now() + max_hold,
        cx.soon() + max_hold + cx.ttl() / 10,
    );
    sleep(cx.ttl() / 2).await;
    let asked = Instant::now();
    let promised = asked + b.renew_ticket(&ticket).await?;
    ensure!(
        promised <= end + cx.ttl() / 20,
        "a renewal promised time past the maximum"
    );
    sleep_until(end + cx.ttl() / 20).await;
    refused(
        Lost,
        "renewing past the maximum",
        b.renew_ticket(&ticket).await,
    )?;
    take_by(deadline, a.lock("x")).await.map(drop)?;
    not_before(started, max_hold)
}

async fn a_release_leaves_the_other_holders(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    for (name, mode) in [("readers", Mode::Shared), ("permits", Mode::Permits(2))] {
        let lock = || in_mode(a.lock(name), mode).lease(LONG);
        let (first, second) = (take_ticket(lock()).await?, take_ticket(lock()).await?);
        b.renew_ticket(&second).await?;
        b.release_ticket(&first).await?;
        is_stale(&b, &first).await?;
        cycle(lock()).await?;
        busy(b.lock(name)).await?;
        b.release_ticket(&second).await?;
        cycle(b.lock(name)).await?;
    }
    Ok(())
}

async fn the_loss_of_one_name_loses_the_ticket(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let ticket = take_ticket(a.lock_all(["x", "y"]).lease(LONG)).await?;
    b.force_release("y", None).await?;
    let next = take(a.lock("y")).await?;
    let error = refused(Lost, "renewing", b.renew_ticket(&ticket).await)?;
    ensure!(
        error.name() == Some("y"),
        "the wrong lock is named: {error}"
    );
    busy(a.lock("x")).await?;
    refused(Lost, "releasing", b.release_ticket(&ticket).await)?;
    cycle(a.lock("x")).await?;
    still_holds(&next).await
}

async fn a_renewal_compares_the_token(cx: Context) -> Result<()> {
    let (first, other) = tokio::try_join!(cx.bare(), cx.bare())?;
    let stored = Bare::claim("x", LONG)?;
    let token = first.granted(&stored).await?.token;
    let claim = Bare::claim("x", LONG)?.for_ticket(stored.id());
    other
        .not_renewed(&claim, Token::new(token.get() + 1))
        .await?;
    let renewed = other.renew(&claim, token, 1).await?;
    ensure!(
        matches!(renewed, Renewed::ValidFor(time) if time >= LONG),
        "{renewed:?}"
    );
    for expected in [Released::Removed, Released::Gone] {
        let released = other.release(&claim, Duration::ZERO).await?;
        ensure!(released == expected, "{released:?}, not {expected:?}");
    }
    other.not_renewed(&claim, token).await
}

async fn a_refusal_leaves_nothing_locked(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let renewed = take(a.lock("x").at_least(LONG)).await?;
    refused(Invalid, "a ticket with a ttl", renewed.into_ticket().await)?;
    cycle(b.lock("x")).await?;

    let outer = take(a.lock("x").lease(LONG)).await?;
    let both = outer
        .owner()
        .lock_all(["x", "y"])
        .lease(LONG)
        .at_least(LONG);
    refused(
        Invalid,
        "a re-entered ticket",
        take(both).await?.into_ticket().await,
    )?;
    cycle(b.lock("y")).await?;
    outer.release().await?;
    take(b.lock("x")).await.map(drop)
}

async fn are_refused_by_a_store_without_them(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let guard = take(a.lock("x").lease(LONG)).await?;
    refused(Unsupported, "making a ticket", guard.into_ticket().await)?;
    take(b.lock("x")).await.map(drop)
}

async fn one_for_another_namespace_is_invalid(cx: Context) -> Result<()> {
    let namespace = format!("{}-other", cx.namespace());
    let url = with_option(cx.url(), "namespace", Some(&namespace));
    let (a, other) = tokio::try_join!(cx.actor(), cx.actor_at(&url))?;
    let ticket = take_ticket(a.lock("x").lease(LONG)).await?;
    let neighbour = take(other.lock("x")).await?;
    refused(Invalid, "renewing", other.renew_ticket(&ticket).await)?;
    let error = refused(Invalid, "releasing", other.release_ticket(&ticket).await)?;
    ensure!(error.to_string().contains(&namespace), "no cause: {error}");
    still_holds(&neighbour).await?;
    Ok(a.release_ticket(&ticket).await?)
}

async fn work_through_another_address(cx: Context) -> Result<()> {
    let (a, (b, _proxy)) = tokio::try_join!(cx.actor(), cx.linked())?;
    let ticket = take_ticket(a.lock("x").lease(LONG)).await?;
    b.renew_ticket(&ticket).await?;
    b.release_ticket(&ticket).await?;
    take(a.lock("x")).await.map(drop)
}

async fn keep_their_tokens_under_another_token_base(cx: Context) -> Result<()> {
    let url = with_option(cx.url(), "token_base", Some("1000"));
    let (a, b) = tokio::try_join!(cx.actor_at(&url), cx.actor())?;
    let guard = take(a.lock("x").lease(LONG)).await?;
    let token = guard.token();
    let ticket = guard.into_ticket().await?;
    ensure!(ticket.token() == token, "{token} became {}", ticket.token());
    a.renew_ticket(&ticket).await?;
    Ok(b.release_ticket(&ticket).await?)
}

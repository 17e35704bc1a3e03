//! The trait's own contract: every request is safe to send twice, and late.

use distlock_core::Token;
use distlock_core::backend::{Acquired, Claim, Renewed};

use crate::kit::*;

cases! {
    a_claim_lives_as_long_as_its_grant_says,
    a_claim_lives_as_long_as_its_renewal_says,
    an_expired_claim_stays_dead_though_nobody_came,
    an_expired_claim_cannot_touch_the_next,
    an_abandoned_claim_expires_beside_one_that_is_renewed,
    a_late_acquire_leaves_a_ghost_that_expires,
    a_resent_acquire_gets_the_same_grant,
    acquires_that_arrive_together_make_one_claim,
    requests_that_arrive_together_each_get_their_own_answer,
    a_released_claim_cannot_touch_the_next,
    a_claim_that_was_never_sent_cannot_touch_the_holder,
    a_renewal_with_another_token_is_refused,
    a_resent_acquire_keeps_its_place: [Has(Fair)],
    a_resent_request_does_not_count_twice: [Has(Inspect)],
    a_late_renewal_does_not_shorten_a_minimum_hold: [Has(MinHold)],
    a_resent_release_does_not_stretch_a_minimum_hold: [Has(MinHold)],
}

/// Waits for a new claim to take over from one that is left alone from now on.
async fn take_over(cx: &Context, store: &Bare) -> Result<(Claim, Token)> {
    let claim = Bare::claim("x", LONG)?.with_queueing(false);
    let grant = store.granted_by(cx.after_expiry(), &claim).await?;
    Ok((claim, grant.token))
}

fn outlived(sent: Instant, validity: Duration) -> Result<()> {
    let elapsed = sent.elapsed();
    ensure!(
        elapsed >= validity,
        "a claim promised {validity:?} was gone after {elapsed:?}"
    );
    Ok(())
}

async fn a_claim_lives_as_long_as_its_grant_says(cx: Context) -> Result<()> {
    let (a, b) = (cx.bare().await?, cx.bare().await?);
    // Anything that the store shares between claims is then no longer new.
    let earlier = Bare::claim("earlier", cx.ttl())?;
    a.granted(&earlier).await?;
    a.released(&earlier).await?;
    sleep(cx.ttl() / 4).await;
    let sent = Instant::now();
    let grant = a.granted(&Bare::claim("x", cx.ttl())?).await?;
    let (_, token) = take_over(&cx, &b).await?;
    outlived(sent, grant.validity)?;
    rises(grant.token, token)
}

async fn a_claim_lives_as_long_as_its_renewal_says(cx: Context) -> Result<()> {
    let (a, b, claim) = (
        cx.bare().await?,
        cx.bare().await?,
        Bare::claim("x", cx.ttl())?,
    );
    let grant = a.granted(&claim).await?;
    sleep(grant.validity / 3).await;
    let sent = Instant::now();
    let validity = a.renewed(&claim, grant.token).await?;
    take_over(&cx, &b).await?;
    outlived(sent, validity)
}

async fn an_expired_claim_stays_dead_though_nobody_came(cx: Context) -> Result<()> {
    let store = cx.bare().await?;
    let (renewed, released) = (Bare::claim("x", cx.ttl())?, Bare::claim("y", cx.ttl())?);
    let grant = store.granted(&renewed).await?;
    store.granted(&released).await?;
    sleep_until(cx.after_expiry()).await;
    store.not_renewed(&renewed, grant.token).await?;
    store.not_released(&released).await?;
    store.granted(&Bare::claim("x", LONG)?).await.map(drop)
}

async fn an_expired_claim_cannot_touch_the_next(cx: Context) -> Result<()> {
    let (a, b, old) = (
        cx.bare().await?,
        cx.bare().await?,
        Bare::claim("x", cx.ttl())?,
    );
    let grant = a.granted(&old).await?;
    let (next, token) = take_over(&cx, &b).await?;
    a.not_renewed(&old, grant.token).await?;
    a.not_released(&old).await?;
    a.busy("x").await?;
    b.renewed(&next, token).await?;
    b.released(&next).await?;
    a.not_renewed(&old, grant.token).await
}

async fn an_abandoned_claim_expires_beside_one_that_is_renewed(cx: Context) -> Result<()> {
    let (a, b, kept) = (
        cx.bare().await?,
        cx.bare().await?,
        Bare::claim("kept", cx.ttl())?,
    );
    let grant = a.granted(&kept).await?;
    a.granted(&Bare::claim("x", cx.ttl())?).await?;
    let keep = async {
        loop {
            sleep(a.renewed(&kept, grant.token).await? / 4).await;
        }
    };
    tokio::select! {
        failed = keep => failed,
        taken = take_over(&cx, &b) => taken.map(drop),
    }
}

async fn a_late_acquire_leaves_a_ghost_that_expires(cx: Context) -> Result<()> {
    let (a, b, ghost) = (
        cx.bare().await?,
        cx.bare().await?,
        Bare::claim("x", cx.ttl())?,
    );
    let grant = a.granted(&ghost).await?;
    a.released(&ghost).await?;
    let between = Bare::claim("x", LONG)?;
    let token = b.granted(&between).await?.token;
    b.released(&between).await?;
    if let Acquired::Granted(again) = a.acquire(&ghost).await? {
        rises(token, again.token)?;
        a.not_renewed(&ghost, grant.token).await?;
    }
    take_over(&cx, &b).await.map(drop)
}

async fn a_resent_acquire_gets_the_same_grant(cx: Context) -> Result<()> {
    let store = cx.bare().await?;
    for queues in [true, false] {
        let claim = Bare::claim("x", LONG)?.with_queueing(queues);
        let (first, second) = (store.granted(&claim).await?, store.granted(&claim).await?);
        ensure!(
            first.token == second.token,
            "a resent acquire changed the token"
        );
        store.released(&claim).await?;
        store.not_released(&claim).await?;
    }
    Ok(())
}

async fn acquires_that_arrive_together_make_one_claim(cx: Context) -> Result<()> {
    let (store, claim) = (cx.bare().await?, Bare::claim("x", LONG)?);
    let (first, second) = tokio::try_join!(store.granted(&claim), store.granted(&claim))?;
    ensure!(first.token == second.token, "one claim got two tokens");
    store.released(&claim).await?;
    store.granted(&Bare::claim("x", LONG)?).await.map(drop)
}

/// A store may answer many of them with one statement or transaction.
async fn requests_that_arrive_together_each_get_their_own_answer(cx: Context) -> Result<()> {
    let store = &cx.bare().await?;
    let (mut live, mut gone) = (Vec::new(), Vec::new());
    for number in 0..16 {
        let claim = Bare::claim(&format!("x{number}"), LONG)?;
        let token = store.granted(&claim).await?.token;
        if number % 3 == 0 {
            store.released(&claim).await?;
            gone.push((claim, token));
        } else {
            live.push((claim, token));
        }
    }
    let stale = (live.iter().take(2)).map(|(it, token)| (it.clone(), Token::new(token.get() + 1)));
    let refused = Vec::from_iter(stale.chain(gone.iter().cloned()));
    tokio::try_join!(
        try_join_all(live.iter().map(|(it, token)| store.renewed(it, *token))),
        try_join_all(
            refused
                .iter()
                .map(|(it, token)| store.not_renewed(it, *token))
        ),
    )?;

    let (kept, removed) = live.split_at(3);
    tokio::try_join!(
        try_join_all(removed.iter().map(|(it, _)| store.released(it))),
        try_join_all(gone.iter().map(|(it, _)| store.not_released(it))),
    )?;
    for (claim, _) in kept {
        store.busy(claim.name()).await?;
    }
    for (claim, _) in removed {
        store.granted(&Bare::claim(claim.name(), LONG)?).await?;
    }
    Ok(())
}

async fn a_released_claim_cannot_touch_the_next(cx: Context) -> Result<()> {
    let (store, old, next) = (
        cx.bare().await?,
        Bare::claim("x", LONG)?,
        Bare::claim("x", LONG)?,
    );
    let old_token = store.granted(&old).await?.token;
    store.released(&old).await?;
    store.not_renewed(&old, old_token).await?;
    let token = store.granted(&next).await?.token;
    store.not_released(&old).await?;
    store.not_renewed(&old, old_token).await?;
    store.not_renewed(&old, token).await?;
    store.busy("x").await?;
    store.renewed(&next, token).await.map(drop)
}

async fn a_claim_that_was_never_sent_cannot_touch_the_holder(cx: Context) -> Result<()> {
    let (store, holder, stranger) = (
        cx.bare().await?,
        Bare::claim("x", LONG)?,
        Bare::claim("x", LONG)?,
    );
    store.not_released(&stranger).await?;
    let token = store.granted(&holder).await?.token;
    store.not_released(&stranger).await?;
    store.not_renewed(&stranger, token).await?;
    store.renewed(&holder, token).await.map(drop)
}

async fn a_renewal_with_another_token_is_refused(cx: Context) -> Result<()> {
    let (store, claim) = (cx.bare().await?, Bare::claim("x", LONG)?);
    let token = store.granted(&claim).await?.token;
    store
        .not_renewed(&claim, Token::new(token.get() + 1))
        .await?;
    store.busy("x").await?;
    store.renewed(&claim, token).await.map(drop)
}

async fn a_resent_acquire_keeps_its_place(cx: Context) -> Result<()> {
    let store = cx.bare().await?;
    let claim = || Bare::claim("x", LONG);
    let (holder, second, third) = (claim()?, claim()?, claim()?);
    store.granted(&holder).await?;
    let place = store.queued(&second).await?;
    rises(place.token, store.queued(&third).await?.token)?;
    ensure!(
        store.queued(&second).await?.token == place.token,
        "a waiter's token changed"
    );
    store.released(&holder).await?;
    store.queued(&third).await?;
    let token = store.granted(&second).await?.token;
    ensure!(
        token == place.token || (cx.limits().two_stores && token > place.token),
        "the grant has another token"
    );
    store.released(&third).await?;
    store.not_released(&third).await?;
    store.renewed(&second, token).await.map(drop)
}

async fn a_resent_request_does_not_count_twice(cx: Context) -> Result<()> {
    let (store, claim) = (cx.bare().await?, Bare::claim("x", LONG)?);
    let token = store.granted(&claim).await?.token;
    for _ in 0..2 {
        ensure!(
            store.renew(&claim, token, 3).await? != Renewed::Gone,
            "the holder is gone"
        );
    }
    store.granted(&claim).await?;
    let holders = store.store().inspect(claim.name()).await?.holders;
    ensure!(
        matches!(&holders[..], [only] if only.hold_count == 3),
        "the store shows {holders:?}"
    );
    // A release removes the claim, whatever its count.
    store.released(&claim).await?;
    store.granted(&Bare::claim("x", LONG)?).await.map(drop)
}

async fn a_late_renewal_does_not_shorten_a_minimum_hold(cx: Context) -> Result<()> {
    let (a, b) = (cx.bare().await?, cx.bare().await?);
    let min_hold = 2 * cx.ttl();
    let (claim, sent) = (
        Bare::claim("x", cx.ttl())?.with_min_hold(min_hold),
        Instant::now(),
    );
    let grant = a.granted(&claim).await?;
    a.renewed(&claim, grant.token).await?;
    b.granted_by(cx.soon() + min_hold, &Bare::claim("x", LONG)?)
        .await?;
    outlived(sent, min_hold)
}

async fn a_resent_release_does_not_stretch_a_minimum_hold(cx: Context) -> Result<()> {
    let (a, b) = (cx.bare().await?, cx.bare().await?);
    let claim = Bare::claim("x", LONG)?.with_min_hold(cx.ttl());
    let (grant, sent) = (a.granted(&claim).await?, Instant::now());
    a.release(&claim, cx.ttl()).await?;
    let deadline = cx.after_expiry();
    a.not_renewed(&claim, grant.token).await?;
    let late = a.acquire(&claim).await?;
    let in_time = sent.elapsed() < cx.ttl();
    ensure!(
        matches!(late, Acquired::Busy) || !in_time,
        "a released claim got {late:?}"
    );
    a.release(&claim, LONG).await?;
    b.granted_by(deadline, &Bare::claim("x", LONG)?).await?;
    outlived(sent, cx.ttl())
}

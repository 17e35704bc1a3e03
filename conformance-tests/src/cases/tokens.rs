//! Fencing tokens rise.

use distlock_core::Token;

use crate::kit::*;
use crate::subject::with_option;

cases! {
    rise_across_expiry_idleness_and_new_clients,
    rise_across_releases,
    token_base_is_added_to_them: [Has(TokenBase)],
    a_token_base_that_overflows_leaves_nothing_locked: [Has(TokenBase)],
    a_new_name_starts_above_all_others: [Has(TokenBase)],
}

async fn rise_across_expiry_idleness_and_new_clients(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let expired = take(a.lock("x").lease(cx.ttl())).await?;
    let after_expiry = take_by(cx.after_expiry(), b.lock("x").ttl(cx.ttl())).await?;
    succeeds(&after_expiry, &expired)?;
    let last = after_expiry.token();
    after_expiry.release().await?;
    tokio::try_join!(a.shutdown(), b.shutdown())?;
    // Time for the store to forget the name.
    sleep_until(cx.after_expiry()).await;
    let c = cx.actor().await?;
    take(c.lock("other")).await?.release().await?;
    rises(last, take(c.lock("x")).await?.token())
}

async fn rise_across_releases(cx: Context) -> Result<()> {
    let actors: [_; 2] = cx.actors().await?;
    let mut last = Token::new(0);
    for actor in actors.iter().cycle().take(20) {
        let token = cycle(actor.lock("x")).await?;
        rises(last, token)?;
        last = token;
    }
    Ok(())
}

async fn token_base_is_added_to_them(cx: Context) -> Result<()> {
    const BASE: i64 = 1 << 62;
    let plain = cx.actor().await?;
    let raised = cx
        .actor_at(&with_option(
            cx.url(),
            "token_base",
            Some(&BASE.to_string()),
        ))
        .await?;
    let before = take(plain.lock("x")).await?;
    let (waiter, earlier) = (raised.enqueue(raised.lock("x")).await?, before.token());
    before.release().await?;
    let guard = waiter.granted_by(cx.soon()).await?;
    still_holds(&guard).await?;
    let without_base = Token::new(guard.token().get() - BASE);
    guard.release().await?;
    rises(earlier, without_base)?;
    rises(without_base, cycle(plain.lock("x")).await?)
}

async fn a_token_base_that_overflows_leaves_nothing_locked(cx: Context) -> Result<()> {
    let url = with_option(cx.url(), "token_base", Some(&i64::MAX.to_string()));
    let (a, b) = (cx.actor_at(&url).await?, cx.actor().await?);
    refused(
        Invalid,
        "a token past 64 bits",
        a.lock("x").try_acquire().await,
    )?;
    take_by(cx.soon(), b.lock("x")).await.map(drop)
}

/// This is how the base for a move to another store is found.
async fn a_new_name_starts_above_all_others(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let mut highest = Token::new(0);
    for name in ["x", "y", "z"].repeat(3) {
        highest = highest.max(cycle(a.lock(name)).await?);
    }
    // Names may live on servers whose clocks differ a little.
    sleep(cx.slack()).await;
    rises(highest, cycle(b.lock("new")).await?)
}

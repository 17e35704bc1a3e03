//! Assertions that fail with a sentence.

use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use distlock_core::backend::{Endpoint, StoreUrl};
use distlock_core::{Error, ErrorKind, Guard, Hold, Lock, Ticket, Token};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// Takes a lock that must be free.
pub(crate) async fn take(lock: Lock) -> Result<Guard> {
    let guard = lock.try_acquire().await?;
    guard.context("a lock that should be free is busy")
}

/// Takes a lock that must be free, and gives its ticket as read back from the text.
pub(crate) async fn take_ticket(lock: Lock) -> Result<Ticket> {
    Ok(take(lock).await?.into_ticket().await?.to_string().parse()?)
}

/// Tries a lock that must be taken.
pub(crate) async fn busy(lock: Lock) -> Result<()> {
    match lock.try_acquire().await? {
        Some(guard) => bail!("{:?} was granted when it should be busy", guard.name()),
        None => Ok(()),
    }
}

/// Waits for a lock that must come free in time.
pub(crate) async fn take_by(deadline: Instant, lock: Lock) -> Result<Guard> {
    Ok(by(deadline, "the lock to come free", lock.acquire()).await??)
}

/// Waits for something that must happen by a deadline.
pub(crate) async fn by<T>(
    deadline: Instant,
    what: &str,
    event: impl Future<Output = T>,
) -> Result<T> {
    let allowed = deadline.saturating_duration_since(Instant::now());
    let ended = timeout_at(deadline, event).await;
    ended.map_err(|_| anyhow!("waited {allowed:.1?} in vain for {what}"))
}

/// Waits for something that must happen within a time.
pub(crate) async fn within<T>(
    bound: Duration,
    what: &str,
    event: impl Future<Output = T>,
) -> Result<T> {
    let ended = timeout(bound, event).await;
    ended.map_err(|_| anyhow!("waited {bound:.1?} in vain for {what}"))
}

/// Polls for a condition that nothing announces.
pub(crate) async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(5)).await;
    }
}

/// The error of a call that must fail with this kind.
pub(crate) fn refused<T>(kind: ErrorKind, what: &str, result: Result<T, Error>) -> Result<Error> {
    match result {
        Ok(_) => bail!("{what} succeeded, and should fail as \"{kind}\""),
        Err(error) if error.kind() == kind => Ok(error),
        Err(error) => bail!("{what} should fail as \"{kind}\", but gave: {error}"),
    }
}

/// The guard must be valid, by its own clock and in the store.
pub(crate) async fn still_holds(hold: &Hold) -> Result<()> {
    hold.renew().await.context("a holder lost its lock")?;
    ensure!(
        hold.is_held(),
        "{:?} was renewed but is not held",
        hold.name()
    );
    Ok(())
}

/// To call as soon as `next` is granted: `previous` must be over, and have the lower token.
pub(crate) fn succeeds(next: &Hold, previous: &Hold) -> Result<()> {
    ensure!(
        !previous.is_held(),
        "two guards of {:?} are valid together",
        next.name()
    );
    rises(previous.token(), next.token())
}

pub(crate) fn rises(earlier: Token, later: Token) -> Result<()> {
    ensure!(later > earlier, "token {later} came after token {earlier}");
    Ok(())
}

/// To call as soon as a lock is granted: what began after `start` must have kept it taken for `span`.
pub(crate) fn not_before(start: Instant, span: Duration) -> Result<()> {
    // A holder may give up its margin for clock drift.
    let least = span.mul_f64(0.99).saturating_sub(Duration::from_millis(10));
    let elapsed = start.elapsed();
    ensure!(
        elapsed >= least,
        "a lock taken for {span:?} came free after {elapsed:?}"
    );
    Ok(())
}

/// Takes a lock that must be free, and releases it.
pub(crate) async fn cycle(lock: Lock) -> Result<Token> {
    let guard = take(lock).await?;
    let token = guard.token();
    guard.release().await?;
    Ok(token)
}

/// Enough at once to travel together, and too few to keep other cases from the store.
pub(crate) const WAVE: usize = 50;

pub(crate) async fn take_many(locks: impl Iterator<Item = Lock>) -> Result<Vec<Guard>> {
    stream::iter(locks.map(take))
        .buffered(WAVE)
        .try_collect()
        .await
}

pub(crate) async fn release_many(guards: Vec<Guard>) -> Result<()> {
    let releases = stream::iter(guards.into_iter().map(Guard::release));
    Ok(releases.buffer_unordered(WAVE).try_collect().await?)
}

/// Nothing that can be printed of the error may hold the URL's password.
pub(crate) fn keeps_the_password(url: &str, error: Error) -> Result<()> {
    let endpoints = StoreUrl::parse(url)?.endpoints().unwrap_or_default();
    let printed = format!("{error:?} {:#}", anyhow::Error::from(error.clone()));
    let mut passwords = endpoints.iter().filter_map(Endpoint::password);
    ensure!(
        !passwords.any(|it| !it.is_empty() && printed.contains(&it)),
        "an error shows the password"
    );
    Ok(())
}

//! Tickets and waived minimum holds, timed exactly under a paused clock.

use std::future::pending;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};

use crate::backend::{Acquired, Claim, Release, Released, Renewal, Renewed, async_trait};
use crate::{Client, DistLock, ErrorKind, Limits, LockStatus, MemoryStore, Name, Result};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

/// The memory store, whose renewals take a second and vouch for a minute at most.
#[derive(Default)]
struct Wary(MemoryStore);

#[async_trait]
impl DistLock for Wary {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        self.0.acquire(claim).await
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        sleep(SECOND).await;
        Ok(match self.0.renew(renewal).await? {
            Renewed::ValidFor(validity) => Renewed::ValidFor(validity.min(MINUTE)),
            gone => gone,
        })
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        self.0.release(release).await
    }

    fn limits(&self) -> Limits {
        self.0.limits()
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        self.0.inspect(name).await
    }
}

fn two_clients() -> Result<(Client, Client)> {
    let store = MemoryStore::new();
    Ok((Client::new(store.clone())?, Client::new(store)?))
}

/// In whole seconds.
async fn time_until_free(client: &Client, name: &str) -> Result<u64> {
    let started = Instant::now();
    client.lock(name).acquire().await?.release().await?;
    Ok(started.elapsed().as_secs())
}

#[tokio::test(start_paused = true)]
async fn the_bounds_count_from_the_grant_and_not_from_the_wait_or_the_ticket() -> Result<()> {
    let (a, b) = two_clients()?;
    let _first = b.lock("y").lease(10 * SECOND).acquire().await?;
    let lock = a.lock_all(["x", "y"]).lease(MINUTE);
    let guard = lock.at_least(50 * SECOND).acquire().await?;
    sleep(5 * SECOND).await;
    let ticket = guard.into_ticket().await?;
    drop(a);
    sleep(15 * SECOND).await;
    b.release_ticket(&ticket).await?;
    let waits = tokio::try_join!(time_until_free(&b, "x"), time_until_free(&b, "y"))?;
    assert_eq!(waits, (30, 30));

    let guard = b
        .lock("z")
        .lease(MINUTE)
        .at_most(100 * SECOND)
        .acquire()
        .await?;
    sleep(5 * SECOND).await;
    let ticket = guard.into_ticket().await?;
    sleep(58 * SECOND).await;
    assert_eq!(b.renew_ticket(&ticket).await?, 37 * SECOND);
    sleep(37 * SECOND).await;
    for error in [
        b.renew_ticket(&ticket).await.err(),
        b.release_ticket(&ticket).await.err(),
    ] {
        assert!(error.unwrap().to_string().contains("maximum hold"));
    }
    assert_eq!(time_until_free(&b, "z").await?, 0);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_ticket_is_stale_in_its_own_store_and_invalid_in_another() -> Result<()> {
    let (own, other) = (
        Client::new(MemoryStore::new())?,
        Client::new(MemoryStore::new())?,
    );
    let ticket = own
        .lock("x")
        .lease(MINUTE)
        .acquire()
        .await?
        .into_ticket()
        .await?;
    let same_token = other.lock("x").acquire().await?;
    assert_eq!(same_token.token(), ticket.token());
    let error = other.release_ticket(&ticket).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    same_token.release().await?;
    sleep(MINUTE).await;
    assert_eq!(
        own.renew_ticket(&ticket).await.unwrap_err().kind(),
        ErrorKind::Lost
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_the_store_does_not_vouch_for_is_refused() -> Result<()> {
    let client = Client::new(Wary::default())?;
    let guard = client
        .lock("x")
        .lease(2 * MINUTE)
        .at_least(MINUTE)
        .acquire()
        .await?;
    let error = guard.into_ticket().await.unwrap_err();
    assert!(error.to_string().contains("shorten the lease"), "{error}");
    assert!(client.status("x").await?.is_free());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn whatever_interrupts_the_making_of_a_ticket_leaves_nothing_locked() -> Result<()> {
    for interruption in ["cancel", "re-entry", "shutdown"] {
        let client = Client::new(Wary::default())?;
        let lock = client.lock_all(["x", "y"]).lease(MINUTE);
        let guard = lock.at_least(MINUTE).acquire().await?;
        let (owner, mut making) = (guard.owner(), Box::pin(guard.into_ticket()));
        assert!(timeout(SECOND / 2, &mut making).await.is_err());
        match interruption {
            "cancel" => drop(making),
            "re-entry" => {
                let (inner, ticket) = tokio::join!(owner.lock("y").acquire(), making);
                assert_eq!(ticket.unwrap_err().kind(), ErrorKind::Invalid);
                inner?.release_now().await?;
            }
            _ => {
                client.shutdown().await?;
                assert_eq!(making.await.unwrap_err().kind(), ErrorKind::Lost);
                // A shutdown keeps minimum holds.
                sleep(MINUTE).await;
            }
        }
        sleep(SECOND).await;
        for name in ["x", "y"] {
            assert!(client.status(name).await?.is_free(), "{interruption}");
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_owner_waits_for_its_own_ticket_like_anyone_else() -> Result<()> {
    let (a, _) = two_clients()?;
    let owner = a.owner();
    let ticket = owner
        .lock("x")
        .lease(MINUTE)
        .acquire()
        .await?
        .into_ticket()
        .await?;
    assert!(owner.lock("x").try_acquire().await?.is_none());
    a.release_ticket(&ticket).await?;
    assert!(owner.lock("x").try_acquire().await?.is_some());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_last_guard_decides_about_the_minimum_hold() -> Result<()> {
    let (a, b) = two_clients()?;
    let outer = a.lock("x").at_least(MINUTE).acquire().await?;
    outer
        .owner()
        .lock("x")
        .acquire()
        .await?
        .release_now()
        .await?;
    outer.release().await?;
    assert_eq!(time_until_free(&b, "x").await?, 60);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn work_that_panics_or_is_cancelled_has_failed() -> Result<()> {
    let (a, b) = two_clients()?;
    let job = || a.lock("x").at_least(MINUTE);
    let hangs = job().run_releasing_on_failure(|_| pending::<Result<()>>());
    assert!(timeout(SECOND, hangs).await.is_err());
    assert_eq!(time_until_free(&b, "x").await?, 0);

    let work = |_| async {}.map(|()| -> Result<()> { panic!("on purpose") });
    assert!(
        tokio::spawn(job().run_releasing_on_failure(work))
            .await
            .is_err()
    );
    assert_eq!(time_until_free(&b, "x").await?, 0);
    Ok(())
}

#[allow(dead_code, reason = "it only has to compile")]
fn the_futures_are_send(client: Client, guard: crate::Guard) {
    tokio::spawn(async move {
        let ticket = guard.into_ticket().await?;
        client.renew_ticket(&ticket).await?;
        client.release_ticket(&ticket).await
    });
}

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::testing::TestStore;
use crate::{Client, ErrorKind, Result};

const SECOND: Duration = Duration::from_secs(1);

fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

#[tokio::test(start_paused = true)]
async fn a_short_outage_fails_calls_and_keeps_locks() -> Result<()> {
    let store = TestStore::new();
    let client = store.client()?;
    let guard = client.lock("a").acquire().await?;

    store.set_available(false);
    let unavailable = Some(ErrorKind::Unavailable);
    assert_eq!(kind(client.lock("b").try_acquire().await), unavailable);
    assert_eq!(kind(client.status("a").await), unavailable);
    let began = Instant::now();
    assert_eq!(kind(client.health().await), unavailable);
    assert!(began.elapsed() < SECOND);

    store.set_available(true);
    client.health().await?;
    guard.release().await?;
    client.shutdown().await?;
    assert_eq!(kind(client.health().await), Some(ErrorKind::Invalid));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_delay_slows_each_request_and_health_stays_bounded() -> Result<()> {
    let store = TestStore::new();
    let client = store.client()?;
    store.set_delay(SECOND);
    let began = Instant::now();
    client.lock("a").acquire().await?.release().await?;
    assert_eq!(began.elapsed(), 2 * SECOND);

    store.set_delay(Duration::MAX);
    assert_eq!(kind(client.health().await), Some(ErrorKind::Unavailable));
    assert_eq!(began.elapsed(), 7 * SECOND);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_revoked_lock_passes_on_but_not_during_an_outage() -> Result<()> {
    let store = TestStore::new();
    let client = store.client()?;
    let guard = client.lock("a").acquire().await?;
    let waiter = tokio::spawn(client.lock("a").acquire());
    sleep(SECOND).await;

    store.set_available(false);
    assert_eq!((store.revoke("a")?, store.revoke("free")?), (1, 0));
    sleep(SECOND).await;
    assert!(!waiter.is_finished());

    store.set_available(true);
    assert!(waiter.await.unwrap()?.token() > guard.token());
    assert_eq!(guard.lost().await.kind(), ErrorKind::Lost);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_name_s_faults_reach_all_its_clients_and_no_others() -> Result<()> {
    let open = |url: &str| Client::new(TestStore::open(&url.parse()?)?);
    let same = open("memory://faulty?namespace=n")?;
    TestStore::named("faulty")?.set_available(false);
    assert_eq!(kind(same.health().await), Some(ErrorKind::Unavailable));
    open("memory://sound")?.health().await?;
    for name in ["", "a?namespace=n", "a#b", "memory://a"] {
        assert_eq!(kind(TestStore::named(name)), Some(ErrorKind::Invalid));
    }
    Ok(())
}

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use crate::backend::{LazyStore, Wrapped, Wrapper};
use crate::testing::TestStore;
use crate::{Client, DistLock, Error, ErrorKind, Limits, MemoryStore, Name, Result};

const SECOND: Duration = Duration::from_secs(1);

/// Has limits that only its server could tell.
struct LongLeases;

impl Wrapper for LongLeases {
    fn limits(&self, inner: &dyn DistLock) -> Limits {
        Limits {
            least_lease: 4 * SECOND,
            min_hold: false,
            ..inner.limits()
        }
    }
}

/// A lazy client, and how many times it has opened its store.
fn lazy(store: &TestStore) -> Result<(Client, Arc<AtomicU32>)> {
    let (store, opened) = (store.clone(), Arc::<AtomicU32>::default());
    let (url, count) = ("memory://?token_base=70".parse()?, opened.clone());
    let lazy = LazyStore::new(&url, store.limits(), move || {
        let (store, count) = (store.clone(), count.clone());
        async move {
            store.ping(&Name::new("any")?).await?;
            count.fetch_add(1, Relaxed);
            Ok(Wrapped::new(store, LongLeases))
        }
    });
    Ok((Client::new(lazy)?, opened))
}

#[tokio::test(start_paused = true)]
async fn waiters_get_their_locks_once_the_store_is_up_and_within_its_limits() -> Result<()> {
    let store = TestStore::new();
    store.set_available(false);
    let (client, opened) = lazy(&store)?;
    let error = client.health().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(client.limits().provisional);

    let locks = ["a", "b", "c"].map(|name| client.lock(name).lease(SECOND).acquire());
    let start = async {
        sleep(20 * SECOND).await;
        store.set_available(true);
    };
    let (guards, ()) = tokio::join!(try_join_all(locks), start);
    for guard in guards? {
        assert!(guard.token().get() > 70 && guard.valid_for() > 2 * SECOND);
    }
    assert_eq!(opened.load(Relaxed), 1);
    assert_eq!(client.limits().least_lease, 4 * SECOND);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_first_call_is_refused_what_the_opened_store_cannot_do() -> Result<()> {
    let (client, _) = lazy(&TestStore::new())?;
    let refused = client.lock("a").at_least(SECOND).acquire().await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_the_store_ends_on_time_or_at_a_shutdown_with_nothing_to_release() -> Result<()>
{
    let store = TestStore::new();
    store.set_delay(Duration::MAX);
    let ((client, _), began) = (lazy(&store)?, Instant::now());
    let unbounded = tokio::spawn(client.lock("a").acquire());
    let bounded = client.lock("a").wait(3 * SECOND).acquire().await;
    assert_eq!(bounded.unwrap_err().kind(), ErrorKind::Unavailable);
    client.shutdown().await?;
    let ended = unbounded.await.unwrap();
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::Lost);
    assert_eq!(began.elapsed(), 3 * SECOND);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_refused_login_fails_each_call_at_once() -> Result<()> {
    let refuse = || async { Err::<MemoryStore, _>(Error::denied("wrong password")) };
    let store = LazyStore::new(&"memory://".parse()?, Limits::default(), refuse);
    let (client, began) = (Client::new(store)?, Instant::now());
    assert_eq!(client.health().await.unwrap_err().kind(), ErrorKind::Denied);
    let refused = client.lock("a").acquire().await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Denied);
    assert_eq!(began.elapsed(), Duration::ZERO);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_first_call_knows_a_ticket_for_another_store() -> Result<()> {
    let elsewhere = TestStore::new().client()?;
    let guard = elsewhere.lock("a").lease(60 * SECOND).acquire().await?;
    let (client, _) = lazy(&TestStore::new())?;
    let refused = client.renew_ticket(&guard.into_ticket().await?).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Invalid);
    Ok(())
}

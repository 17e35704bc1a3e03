use std::fmt::{Debug, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::set_default;
use tracing::{Event, Level, Metadata, Subscriber, field::Field};

use crate::backend::{Wrapped, Wrapper, async_trait};
use crate::testing::TestStore;
use crate::{Client, Error, MemoryStore, Result};

const SECOND: Duration = Duration::from_secs(1);

/// What an operator would see.
#[derive(Clone, Default)]
struct Log {
    lines: Arc<Mutex<Vec<(Level, String)>>>,
    /// Called back for each line, which would deadlock if the client logged under a mutex.
    client: Arc<OnceLock<Client>>,
}

impl Log {
    fn levels(&self) -> Vec<Level> {
        self.lines.lock().iter().map(|line| line.0).collect()
    }
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| _ = write!(line, "{value:?} "));
        self.lines.lock().push((*event.metadata().level(), line));
        if let Some(client) = self.client.get() {
            client.lock("from the log").try_acquire().now_or_never();
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// With a single subscriber, tracing asks whichever thread first reaches an event whether it is
/// wanted, and other tests' threads would say no for good.
fn capture() -> (Log, impl Sized) {
    let (second, log) = (tracing::Dispatch::new(Log::default()), Log::default());
    (log.clone(), (second, set_default(log)))
}

#[tokio::test(start_paused = true)]
async fn callers_and_the_watchdog_log_each_outage_once_between_them() -> Result<()> {
    let (log, _capturing) = capture();
    let store = TestStore::new();
    let client = log.client.get_or_init(|| store.client().unwrap());
    let _guard = client.lock("held").ttl(60 * SECOND).acquire().await?;
    // So that a renewal falls in the first outage.
    sleep(15 * SECOND).await;
    let faults: [&dyn Fn(bool); 2] = [&|on| store.set_available(!on), &|on| {
        store.set_delay(if on { Duration::MAX } else { Duration::ZERO })
    }];
    for (fault, cause) in faults.iter().zip(["made it unavailable", "no answer"]) {
        fault(true);
        let waits = (0..50).map(|n| client.lock(n.to_string()).wait(11 * SECOND).acquire());
        assert!(join_all(waits).await.iter().all(Result::is_err));
        assert_eq!(log.levels(), [Level::WARN]);
        fault(false);
        sleep(60 * SECOND).await;
        assert_eq!(log.levels(), [Level::WARN, Level::INFO]);
        let lines = std::mem::take(&mut *log.lines.lock());
        assert!(lines[0].1.contains(cause), "{lines:?}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn one_failed_try_is_no_outage() -> Result<()> {
    struct FailsOnce(AtomicBool);

    #[async_trait]
    impl Wrapper for FailsOnce {
        async fn before_request(&self) -> Result<()> {
            match self.0.swap(false, Relaxed) {
                true => Err(Error::unavailable("the connection was closed")),
                false => Ok(()),
            }
        }
    }

    let (log, _capturing) = capture();
    let store = Wrapped::new(MemoryStore::new(), FailsOnce(true.into()));
    Client::new(store)?.health().await?;
    assert!(log.levels().is_empty());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_store_that_fails_and_answers_by_turns_does_not_flood_the_log() -> Result<()> {
    let (log, _capturing) = capture();
    let store = TestStore::new();
    let client = store.client()?;
    for turn in 0..100 {
        store.set_available(turn % 2 == 1);
        assert_eq!(client.health().await.is_ok(), turn % 2 == 1);
        sleep(SECOND).await;
    }
    assert_eq!(log.levels(), [Level::WARN, Level::INFO].repeat(3)[..5]);
    sleep(10 * SECOND).await;
    client.health().await?;
    assert_eq!(log.levels(), [Level::WARN, Level::INFO].repeat(3));
    Ok(())
}

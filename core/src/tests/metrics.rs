use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::testing::TestStore;
use crate::{Client, Result};

#[derive(Default)]
struct Series {
    values: Mutex<BTreeMap<String, Arc<AtomicU64>>>,
    described: Mutex<BTreeSet<String>>,
}

impl Series {
    fn note(&self, key: &Key) -> Arc<AtomicU64> {
        assert!(self.described.lock().contains(key.name()), "{key}");
        let labels: String = key
            .labels()
            .map(|label| format!(" {}={}", label.key(), label.value()))
            .collect();
        let series = format!("{}{labels}", key.name());
        self.values.lock().entry(series).or_default().clone()
    }

    fn describe(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        assert!(unit.is_some() && !description.is_empty());
        self.described.lock().insert(name.as_str().to_owned());
    }

    fn names(&self) -> Vec<String> {
        self.values.lock().keys().cloned().collect()
    }

    fn counter(&self, series: &str) -> u64 {
        self.values.lock()[series].load(Relaxed)
    }

    fn gauge(&self, series: &str) -> f64 {
        f64::from_bits(self.counter(series))
    }
}

impl Recorder for Series {
    fn describe_counter(&self, name: KeyName, unit: Option<Unit>, text: SharedString) {
        self.describe(name, unit, text);
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, text: SharedString) {
        self.describe(name, unit, text);
    }

    fn describe_histogram(&self, name: KeyName, unit: Option<Unit>, text: SharedString) {
        self.describe(name, unit, text);
    }

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.note(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.note(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        self.note(key);
        Histogram::noop()
    }
}

#[tokio::test(start_paused = true)]
async fn metrics_cover_a_lock_s_life_and_never_name_it() -> Result<()> {
    let series = Series::default();
    let _recording = metrics::set_default_local_recorder(&series);
    let client = Client::new(super::client::Plain::default())?;
    let guard = client
        .lock("private")
        .at_most(Duration::from_secs(60))
        .acquire()
        .await?;
    assert!(client.lock("private").try_acquire().await?.is_none());
    assert!(client.status("private").await.is_err());
    guard.lost().await;

    let expected = [
        "distlock_errors_total kind=unsupported",
        "distlock_held_locks",
        "distlock_hold_seconds",
        "distlock_losses_total cause=max_hold",
        "distlock_renewals_total",
        "distlock_wait_seconds outcome=acquired",
        "distlock_wait_seconds outcome=busy",
        "distlock_waiters",
    ];
    assert_eq!(series.names(), expected);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn gauges_follow_a_group_s_holders_and_waiters_however_they_end() -> Result<()> {
    let series = Series::default();
    let _recording = metrics::set_default_local_recorder(&series);
    let store = TestStore::new();
    let client = store.client()?;
    let lock = |name| client.lock(name).metrics_group("jobs");
    let held_and_waiting = || {
        [
            "distlock_held_locks group=jobs",
            "distlock_waiters group=jobs",
        ]
        .map(|it| series.gauge(it))
    };

    let (lost, released) = (lock("a").acquire().await?, lock("b").acquire().await?);
    let reentered = released
        .owner()
        .lock("b")
        .metrics_group("jobs")
        .acquire()
        .await?;
    let cancelled = tokio::spawn(lock("a").acquire());
    let timed_out = tokio::spawn(lock("a").wait(Duration::from_secs(2)).acquire());
    sleep(Duration::from_secs(1)).await;
    assert_eq!(held_and_waiting(), [2.0, 2.0]);

    cancelled.abort();
    assert!(timed_out.await.unwrap().is_err());
    assert_eq!(held_and_waiting(), [2.0, 0.0]);

    store.revoke("a")?;
    lost.lost().await;
    reentered.release().await?;
    assert_eq!(held_and_waiting(), [1.0, 0.0]);
    drop((lost, released));
    assert_eq!(held_and_waiting(), [0.0, 0.0]);
    assert!(series.names().iter().all(|it| it.ends_with(" group=jobs")));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn calls_that_an_outage_holds_back_count_as_shed() -> Result<()> {
    let series = Series::default();
    let _recording = metrics::set_default_local_recorder(&series);
    let store = TestStore::new();
    let client = store.client()?;
    store.set_available(false);
    assert!(client.health().await.is_err());

    let tries = (0..200).map(|n| client.lock(n.to_string()).try_acquire());
    assert!(join_all(tries).await.iter().all(Result::is_err));
    let shed = series.counter("distlock_shed_total cause=outage");
    assert!((100..200).contains(&shed), "{shed}");
    Ok(())
}

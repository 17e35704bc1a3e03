use std::collections::BTreeSet;
use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use parking_lot::Mutex;

use crate::{Client, Result};

#[derive(Default)]
struct Series(Mutex<BTreeSet<String>>);

impl Series {
    fn note(&self, key: &Key) {
        let labels: String = key
            .labels()
            .map(|label| format!(" {}={}", label.key(), label.value()))
            .collect();
        self.0.lock().insert(format!("{}{labels}", key.name()));
    }
}

impl Recorder for Series {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        self.note(key);
        Counter::noop()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        self.note(key);
        Gauge::noop()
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
        "distlock_hold_seconds",
        "distlock_losses_total cause=max_hold",
        "distlock_renewals_total",
        "distlock_wait_seconds outcome=acquired",
        "distlock_wait_seconds outcome=busy",
    ];
    assert_eq!(Vec::from_iter(series.0.lock().clone()), expected);
    Ok(())
}

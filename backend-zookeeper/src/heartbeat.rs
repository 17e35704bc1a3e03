//! When an ensemble's leader last heard of a session, at the earliest.
//!
//! The driver pings too, but does not say when it was answered.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinSet;
use zookeeper_client::Client;

use crate::error::is_refusal;

/// Beats until it is dropped.
pub(crate) struct Heartbeat {
    last_reported: Arc<Mutex<Instant>>,
    _task: JoinSet<()>,
}

impl Heartbeat {
    /// Opening or resuming a session goes through the leader, so `dialed` counts as reported. A
    /// single server has no `report_delay`, and needs no beats.
    pub(crate) fn start(client: &Client, dialed: Instant, report_delay: Duration) -> Self {
        let last_reported = Arc::new(Mutex::new(dialed));
        let mut task = JoinSet::new();
        if !report_delay.is_zero() {
            let pause = report_delay.max(client.session_timeout() / 10);
            task.spawn(beat(client.clone(), pause, last_reported.clone()));
        }
        Self {
            last_reported,
            _task: task,
        }
    }

    /// When the latest request was sent that the follower has had time to report.
    pub(crate) fn last_reported(&self) -> Instant {
        *self.last_reported.lock()
    }
}

async fn beat(client: Client, pause: Duration, last_reported: Arc<Mutex<Instant>>) {
    loop {
        let sent = Instant::now();
        if (client.check_stat("/").await).is_err_and(|error| !is_refusal(&error)) {
            return;
        }
        tokio::time::sleep(pause).await;
        *last_reported.lock() = sent;
    }
}

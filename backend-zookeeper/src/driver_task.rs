//! Runs the driver's background task for one connection only.
//!
//! Left alone, the driver reconnects at a pace of its own and cannot be told to give up a silent
//! link. So its task runs inside one of ours, which ends with the connection.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use spawns_core::{Spawn, Task};
use tokio::sync::watch;
use zookeeper_client::{Client, Connector, Error as ZkError};

use crate::error::ZkResult;

/// Stops the driver's task, which closes the socket and leaves the session open on the servers.
/// Clones control the same task.
#[derive(Clone, Default)]
pub(crate) struct DriverTask {
    stopped_at: watch::Sender<Option<Instant>>,
}

impl DriverTask {
    pub(crate) async fn connect(connector: Connector, servers: &str) -> ZkResult<(Client, Self)> {
        let spawner = CapturingSpawner::default();
        let mut connecting = pin!(connector.connect(servers));
        let client = poll_fn(|cx| {
            let _scope = spawns_core::enter(&spawner);
            connecting.as_mut().poll(cx)
        })
        .await?;
        let driver = spawner.0.into_inner();
        let driver = driver.ok_or(ZkError::UnexpectedError("the driver has no task".into()))?;
        let driver = until_paused(driver, client.session_timeout() * 2 / 5);

        let (task, mut states) = (Self::default(), client.state_watcher());
        let running = task.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = running.stopped() => {}
                () = driver => {}
                _ = states.changed() => {}
            }
            running.stop();
        });
        Ok((client, task))
    }

    pub(crate) fn stop(&self) {
        self.stopped_at
            .send_modify(|at| _ = at.get_or_insert_with(Instant::now));
    }

    pub(crate) fn stopped_at(&self) -> Option<Instant> {
        *self.stopped_at.borrow()
    }

    pub(crate) async fn stopped(&self) {
        _ = self.stopped_at.subscribe().wait_for(Option::is_some).await;
    }
}

type Driver = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Takes the task that the driver spawns when it has connected.
#[derive(Default)]
struct CapturingSpawner(Mutex<Option<Driver>>);

impl Spawn for CapturingSpawner {
    fn spawn(&self, task: Task) {
        *self.0.lock() = Some(Box::into_pin(task.future));
    }
}

/// Runs the driver, whose own timer wakes it often, until it has not been polled for `limit`.
///
/// After such a pause the session may be about to expire, and a write through a follower would
/// succeed without saving it. Resuming on a new connection does save it.
fn until_paused(mut driver: Driver, limit: Duration) -> impl Future<Output = ()> {
    let mut last_run = Instant::now();
    poll_fn(move |cx| {
        let now = Instant::now();
        if now - std::mem::replace(&mut last_run, now) > limit {
            return Poll::Ready(());
        }
        driver.as_mut().poll(cx)
    })
}

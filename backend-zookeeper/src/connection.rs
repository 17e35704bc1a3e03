//! One TCP connection to a server.
//!
//! Left alone, the driver reconnects at a pace of its own and cannot be told to give up a silent
//! link. So its task runs under ours, which ends with the connection, and
//! [`Session`](crate::session::Session) resumes on a new one.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use distlock_core::backend::Batcher;
use parking_lot::Mutex;
use spawns_core::{Spawn, Task};
use tokio::sync::watch;
use zookeeper_client::{Client, Connector, Error as ZkError};

use crate::error::{ZkResult, is_refusal};
use crate::heartbeat::Heartbeat;
use crate::options::Options;
use crate::writer::{Write, Writer, Written};

/// Dropping it leaves the session open on the servers, unless [`Connection::close_on_drop`] was called.
pub(crate) struct Connection {
    pub(crate) client: Client,
    writes: Batcher<Writer>,
    pub(crate) heartbeat: Heartbeat,
    end: End,
    last_reply: Mutex<Instant>,
    cut_on_drop: Mutex<Option<CutOnDrop>>,
}

impl Connection {
    pub(crate) async fn open(
        connector: Connector,
        options: Arc<Options>,
        report_delay: Duration,
    ) -> ZkResult<Self> {
        let servers = options.servers.resolve().await.join(",");
        let dialed = Instant::now();
        let catcher = TaskCatcher::default();
        let mut connecting = pin!(connector.connect(&servers));
        let client = poll_fn(|cx| {
            let _scope = spawns_core::enter(&catcher);
            connecting.as_mut().poll(cx)
        })
        .await?;
        let driver = catcher.0.into_inner();
        let driver = driver.ok_or(ZkError::UnexpectedError("the driver has no task".into()))?;

        let end = End::default();
        let mut states = client.state_watcher();
        let driver = until_paused(driver, client.session_timeout() * 2 / 5);
        let guard = CutOnDrop(end.clone());
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = guard.0.reached() => {}
                () = driver => {}
                _ = states.changed() => {}
            }
        });
        Ok(Self {
            writes: Writer::batcher(client.clone(), options),
            heartbeat: Heartbeat::start(&client, dialed, report_delay),
            client,
            cut_on_drop: Mutex::new(Some(CutOnDrop(end.clone()))),
            end,
            last_reply: Mutex::new(Instant::now()),
        })
    }

    /// Awaits a request made on [`client`](Self::client).
    ///
    /// An outcome in doubt ends the connection, so that the doubt is settled by resuming the session.
    pub(crate) async fn ask<T>(&self, request: impl Future<Output = ZkResult<T>>) -> ZkResult<T> {
        let outcome = request.await;
        match &outcome {
            Err(error) if !is_refusal(error) => {
                let was_cut = self.ended_at().is_some();
                self.cut();
                if was_cut && matches!(error, ZkError::UnexpectedError(_)) {
                    return Err(ZkError::ConnectionLoss);
                }
            }
            _ => *self.last_reply.lock() = Instant::now(),
        }
        outcome
    }

    /// Makes a write, in one transaction with others that wait at the same moment.
    pub(crate) async fn write(&self, write: Write) -> ZkResult<Written> {
        let submitted = self.writes.submit(write);
        self.ask(async { submitted.await.unwrap_or(Err(ZkError::ConnectionLoss)) })
            .await
    }

    /// Waits until this server has applied all that the leader had accepted.
    pub(crate) async fn catch_up(&self) -> ZkResult<()> {
        // Unlike `sync`, a transaction needs a quorum. It takes its turn even if it is refused.
        match self.write(Write::Nothing).await {
            Err(error) if !is_refusal(&error) || error == ZkError::Throttled => Err(error),
            _ => Ok(()),
        }
    }

    pub(crate) fn silent_for(&self) -> Duration {
        self.last_reply.lock().elapsed()
    }

    pub(crate) fn end(&self) -> End {
        self.end.clone()
    }

    pub(crate) fn ended_at(&self) -> Option<Instant> {
        *self.end.0.borrow()
    }

    /// Closes the socket. Requests under way fail, and the session stays.
    pub(crate) fn cut(&self) {
        self.end.mark();
    }

    /// Lets the driver close the session, which deletes its nodes, once this is dropped.
    pub(crate) fn close_on_drop(&self) {
        if let Some(mut guard) = self.cut_on_drop.lock().take() {
            guard.0 = End::default();
        }
    }
}

/// When a connection ended, if it has.
#[derive(Clone, Default)]
pub(crate) struct End(watch::Sender<Option<Instant>>);

impl End {
    pub(crate) async fn reached(&self) {
        _ = self.0.subscribe().wait_for(Option::is_some).await;
    }

    fn mark(&self) {
        self.0
            .send_modify(|at| _ = at.get_or_insert_with(Instant::now));
    }
}

struct CutOnDrop(End);

impl Drop for CutOnDrop {
    fn drop(&mut self) {
        self.0.mark();
    }
}

type Driver = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Takes the task that the driver spawns when it has connected.
#[derive(Default)]
struct TaskCatcher(Mutex<Option<Driver>>);

impl Spawn for TaskCatcher {
    fn spawn(&self, task: Task) {
        *self.0.lock() = Some(Box::into_pin(task.future));
    }
}

/// Runs the driver, whose own timer wakes it often, until it has stood still for `limit`.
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

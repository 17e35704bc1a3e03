//! The thread that writes.
//!
//! On a caller's runtime, a task that blocked in the middle of a transaction would keep the watchdog
//! and every other process out of the file.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use distlock_core::backend::{Backlog, Priority, Waiters};
use distlock_core::{Error, Result};
use parking_lot::Mutex;
use sqlx::sqlite::SqliteConnectOptions;
use tokio::runtime::Builder;
use tokio::sync::oneshot;

use crate::batch::{self, Reply, Request};
use crate::connection::{CHECK_FILES_EVERY, Session};
use crate::error::Failure;
use crate::wake::Reader;

/// Small enough that other processes never wait long for their turn.
const MAX_BATCH: usize = 256;

type Pending = Mutex<Backlog<Request, Result<Reply>>>;

/// The handle of the thread, which ends when this is dropped.
pub(crate) struct Writer {
    pending: Arc<Pending>,
    wake: mpsc::SyncSender<()>,
}

impl Writer {
    /// Starts the thread, and waits until it has opened the file.
    pub(crate) async fn start(
        options: SqliteConnectOptions,
        namespace: Arc<str>,
        waiters: Waiters,
        reader: Reader,
    ) -> Result<Self> {
        let no_thread = |why| Error::unavailable("cannot start a thread").with_source(why);
        let (wake, woken) = mpsc::sync_channel(1);
        let (report, opened) = oneshot::channel();
        let pending = Arc::<Pending>::default();
        let mut worker = Worker {
            options,
            namespace,
            waiters,
            pending: pending.clone(),
            session: None,
            reader,
        };
        let run = move || match Builder::new_current_thread().enable_time().build() {
            Ok(runtime) => {
                let outcome = runtime.block_on(worker.write(&[], || report.is_closed()));
                _ = report.send(outcome);
                loop {
                    match woken.recv_timeout(CHECK_FILES_EVERY) {
                        Ok(()) => runtime.block_on(worker.empty_inbox()),
                        Err(RecvTimeoutError::Timeout) => runtime.block_on(worker.close_if_stale()),
                        Err(RecvTimeoutError::Disconnected) => break,
                    }
                }
            }
            Err(why) => _ = report.send(Err(no_thread(why))),
        };
        let thread = std::thread::Builder::new().name("distlock-sqlite".into());
        thread.spawn(run).map_err(no_thread)?;
        opened.await.map_err(ended)??;
        Ok(Self { pending, wake })
    }

    /// If cancelled before its batch begins, the request is not written.
    pub(crate) async fn submit(&self, request: Request) -> Result<Reply> {
        let priority = match request {
            Request::Renew(_) => Priority::Renewal,
            Request::Release(_) | Request::Evict(..) => Priority::Release,
            Request::Acquire(_) => Priority::Other,
        };
        let reply = self.pending.lock().push(priority, request);
        _ = self.wake.try_send(());
        reply.await.map_err(ended)?
    }
}

fn ended(_: oneshot::error::RecvError) -> Error {
    Error::unavailable("the thread that writes has ended")
}

struct Worker {
    options: SqliteConnectOptions,
    namespace: Arc<str>,
    waiters: Waiters,
    pending: Arc<Pending>,
    session: Option<Session>,
    reader: Reader,
}

impl Worker {
    async fn empty_inbox(&mut self) {
        loop {
            let (requests, callers) = self.pending.lock().take_batch(MAX_BATCH);
            if requests.is_empty() {
                return;
            }
            let given_up = || callers.iter().all(oneshot::Sender::is_closed);
            match self.write(&requests, given_up).await {
                Ok(replies) => (callers.into_iter().zip(replies))
                    .for_each(|(caller, reply)| _ = caller.send(reply)),
                Err(error) => {
                    (callers.into_iter()).for_each(|caller| _ = caller.send(Err(error.clone())))
                }
            }
        }
    }

    /// Tries for as long as another program has the file locked and a caller still waits.
    async fn write(
        &mut self,
        requests: &[Request],
        given_up: impl Fn() -> bool,
    ) -> Result<Vec<Result<Reply>>> {
        loop {
            match self.try_write(requests).await {
                Err(failure) if failure.is_busy() && !given_up() => {
                    std::thread::sleep(Duration::from_millis(5));
                }
                outcome => return outcome.map_err(|why| why.at(self.options.get_filename())),
            }
        }
    }

    async fn close_if_stale(&mut self) {
        if let Some(stale) = (self.session).take_if(|it| it.file.is_stale(&self.options)) {
            stale.file.close_stale().await;
        }
        if self.session.is_none() {
            self.reader.close_if_stale().await;
        }
    }

    /// Keeps the session only if all went well.
    async fn try_write(&mut self, requests: &[Request]) -> Result<Vec<Result<Reply>>, Failure> {
        self.close_if_stale().await;
        let mut session = match self.session.take() {
            Some(session) => session,
            None => Session::open(&self.options).await?,
        };
        let (replies, queues) = if requests.is_empty() {
            Default::default()
        } else {
            let write = async |file: &mut _| batch::write(file, &self.namespace, requests).await;
            session.in_turn(write).await?
        };
        self.session = Some(session);
        (queues.iter()).for_each(|queue| self.waiters.wake_holders(queue));
        Ok(replies)
    }
}

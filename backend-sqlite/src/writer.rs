//! The thread that writes.
//!
//! On a caller's runtime, a task that blocked in the middle of a transaction would keep the watchdog
//! and every other process out of the file.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use distlock_core::backend::Doorbells;
use distlock_core::{Error, Result};
use parking_lot::Mutex;
use sqlx::sqlite::SqliteConnectOptions;
use tokio::runtime::Builder;
use tokio::sync::oneshot;

use crate::batch::{self, Reply, Request};
use crate::connection::Session;
use crate::error::Failure;

/// Small enough that other processes never wait long for their turn.
const MAX_BATCH: usize = 256;

type Inbox = Mutex<VecDeque<(Request, oneshot::Sender<Result<Reply>>)>>;

/// The handle of the thread, which ends when this is dropped.
pub(crate) struct Writer {
    inbox: Arc<Inbox>,
    wake: mpsc::SyncSender<()>,
}

impl Writer {
    /// Starts the thread, and waits until it has opened the file.
    pub(crate) async fn start(
        options: SqliteConnectOptions,
        namespace: Arc<str>,
        doorbells: Doorbells,
    ) -> Result<Self> {
        let no_thread = |why| Error::unavailable("cannot start a thread").with_source(why);
        let (wake, woken) = mpsc::sync_channel(1);
        let (report, opened) = oneshot::channel();
        let inbox = Arc::<Inbox>::default();
        let mut worker = Worker {
            options,
            namespace,
            doorbells,
            inbox: inbox.clone(),
            session: None,
        };
        let run = move || match Builder::new_current_thread().build() {
            Ok(runtime) => {
                let outcome = runtime.block_on(worker.write(&[], || report.is_closed()));
                _ = report.send(outcome);
                (woken.iter()).for_each(|()| runtime.block_on(worker.empty_inbox()));
            }
            Err(why) => _ = report.send(Err(no_thread(why))),
        };
        let thread = std::thread::Builder::new().name("distlock-sqlite".into());
        thread.spawn(run).map_err(no_thread)?;
        opened.await.map_err(ended)??;
        Ok(Self { inbox, wake })
    }

    /// If cancelled before its batch begins, the request is not written.
    pub(crate) async fn submit(&self, request: Request) -> Result<Reply> {
        let (reply_to, reply) = oneshot::channel();
        {
            let mut inbox = self.inbox.lock();
            // While the file is stalled, requests that were given up must not pile up.
            while (inbox.pop_front_if(|(_, caller)| caller.is_closed())).is_some() {}
            inbox.push_back((request, reply_to));
        }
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
    doorbells: Doorbells,
    inbox: Arc<Inbox>,
    session: Option<Session>,
}

impl Worker {
    async fn empty_inbox(&mut self) {
        loop {
            let (requests, callers): (Vec<_>, Vec<_>) = {
                let mut inbox = self.inbox.lock();
                std::iter::from_fn(|| inbox.pop_front())
                    .filter(|(_, caller)| !caller.is_closed())
                    .take(MAX_BATCH)
                    .unzip()
            };
            if requests.is_empty() {
                return self.inbox.lock().shrink_to(MAX_BATCH);
            }
            let given_up = || callers.iter().all(oneshot::Sender::is_closed);
            match self.write(&requests, given_up).await {
                Ok(replies) => (callers.into_iter().zip(replies))
                    .for_each(|(caller, reply)| _ = caller.send(Ok(reply))),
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
    ) -> Result<Vec<Reply>> {
        loop {
            match self.try_write(requests).await {
                Err(failure) if failure.is_busy() && !given_up() => {
                    std::thread::sleep(Duration::from_millis(5));
                }
                outcome => return outcome.map_err(|why| why.at(self.options.get_filename())),
            }
        }
    }

    /// Keeps the session only if all went well.
    async fn try_write(&mut self, requests: &[Request]) -> Result<Vec<Reply>, Failure> {
        let kept = self.session.take();
        let mut session = match kept.filter(|it| it.file.is_at_its_path(&self.options)) {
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
        (queues.iter()).for_each(|queue| self.doorbells.ring_holders(queue));
        Ok(replies)
    }
}

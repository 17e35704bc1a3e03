//! Tells waiters that their turn has come: by a poll, and sooner by `NOTIFY` where that works.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{ClaimId, DIAL_TIMEOUT, Login, Queue, QueueReader, async_trait};
use distlock_core::{Name, Result, Token};
use parking_lot::Mutex;
use sqlx::postgres::{PgListener, PgPoolOptions};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::batch::{Batches, select};
use crate::error::{from_driver, not_understood};
use crate::layout::{self, bytea, column};

/// How many claims of a queue a poll reads at first.
const HEAD: usize = 16;
/// A client listens only if a waiter of its own is this near the front. Each listener takes a
/// connection, and the server wakes them all for every notification.
const LISTENING_WAITERS: usize = 3;
/// How long the listener stays after its last use, and how long after a failure it is tried again.
const LINGER: Duration = Duration::from_secs(5);
/// Added to the pause between polls while notifications arrive. Polls then only look for expiry.
const PAUSE_WHILE_LISTENING: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Waker {
    shared: Arc<Shared>,
    listener: Arc<Mutex<JoinSet<()>>>,
}

struct Shared {
    batches: Arc<Batches>,
    login: Login,
    is_listening: watch::Sender<bool>,
    needed_at: Mutex<Instant>,
    last_queued: Mutex<Option<(ClaimId, Instant)>>,
}

impl Waker {
    pub(crate) fn new(batches: Arc<Batches>, login: Login) -> Self {
        let shared = Shared {
            batches,
            login,
            is_listening: watch::Sender::new(false),
            needed_at: Mutex::new(Instant::now()),
            last_queued: Mutex::default(),
        };
        Self {
            shared: Arc::new(shared),
            listener: Arc::default(),
        }
    }

    pub(crate) fn stop_listening(&self) {
        self.listener.lock().abort_all();
    }

    /// A client that waits again and again listens wherever it stands: a busy queue would bring it
    /// to the front between two polls. One that waits once, as a command does, saves the connection.
    pub(crate) fn note_queued(&self, waiter: ClaimId) {
        let previous = self
            .shared
            .last_queued
            .lock()
            .replace((waiter, Instant::now()));
        if previous.is_some_and(|(other, at)| other != waiter && at.elapsed() < LINGER) {
            self.listen_for(waiter);
        }
    }

    fn listen_if_near(&self, queues: &[Queue]) {
        let ours = self.shared.batches.carrier().recipients.waiting.claims();
        let ours: HashSet<_> = ours.iter().map(|claim| claim.id()).collect();
        let mut near = (queues.iter()).flat_map(|it| it.split().1.iter().take(LISTENING_WAITERS));
        if let Some(waiter) = near.find(|waiter| ours.contains(&waiter.id)) {
            self.listen_for(waiter.id);
        }
    }

    /// Starts the listener, or keeps it. Through a pooler, `LISTEN` would succeed, and then send its
    /// messages to whoever has that connection next.
    fn listen_for(&self, waiter: ClaimId) {
        let connection = self.shared.batches.carrier().connection.current();
        let Some(connection) = connection.filter(|it| it.is_direct()) else {
            return;
        };
        *self.shared.needed_at.lock() = Instant::now();
        let mut listener = self.listener.lock();
        while listener.try_join_next().is_some() {}
        if listener.is_empty() {
            let (shared, server) = (self.shared.clone(), connection.server);
            listener.spawn(async move {
                if let Err(error) = shared.listen(server, waiter).await {
                    tracing::debug!("waiters poll, since listening failed: {error:#}");
                    sleep(LINGER).await;
                }
            });
        }
    }
}

impl Shared {
    async fn listen(&self, server: usize, waiter: ClaimId) -> Result<()> {
        let opened = timeout(DIAL_TIMEOUT, self.open_listener(server, waiter)).await;
        let mut listener = opened.map_err(|_| not_understood())??;
        let _listening = Listening::begin(&self.is_listening);
        // A grant before `LISTEN` was announced to nobody.
        let waiting = &self.batches.carrier().recipients.waiting;
        let names: HashSet<_> = waiting
            .claims()
            .iter()
            .map(|it| it.name().clone())
            .collect();
        for queue in self.read_heads(Vec::from_iter(names)).await? {
            waiting.wake_holders(&queue);
        }
        while self.needed_at.lock().elapsed() < LINGER {
            let Ok(received) = timeout(LINGER / 4, listener.try_recv()).await else {
                continue;
            };
            let Some(notification) = received.map_err(from_driver)? else {
                break;
            };
            if let Some((id, token)) = layout::parse_hand_off(notification.payload()) {
                self.batches.carrier().recipients.grant(id, token);
                *self.needed_at.lock() = Instant::now();
            }
        }
        Ok(())
    }

    /// The driver's listener takes its connection only from a pool, so it is not a managed one.
    async fn open_listener(&self, server: usize, waiter: ClaimId) -> Result<PgListener> {
        let credentials = self.login.credentials().await?;
        let dialer = self.batches.carrier().connection.dialer();
        let pool = PgPoolOptions::new()
            .max_connections(1)
            .max_lifetime(None)
            .idle_timeout(None)
            // The pool keeps trying a full server for this long.
            .acquire_timeout(Duration::from_secs(1))
            .connect_lazy_with(dialer.options_for_login(server, &credentials).await?);
        let mut listener = PgListener::connect_with(&pool).await.map_err(from_driver)?;
        listener.eager_reconnect(false);
        listener.ignore_pool_close_event(true);
        // Only a closed pool ends the connection cleanly when the listener is dropped. The call marks
        // it closed, and its future would wait for that drop.
        drop(pool.close());
        let id = waiter.to_string();
        let channel = format!("distlock_{}", id.split(':').next().unwrap_or_default());
        listener.listen(&channel).await.map_err(from_driver)?;
        Ok(listener)
    }

    /// Reads each queue at least up to its first waiter.
    async fn read_heads(&self, names: Vec<Name>) -> Result<Vec<Queue>> {
        let namespace = &self.batches.carrier().namespace;
        let rows = select(&self.batches, namespace.read(&names, Some(HEAD))).await?;
        let heads = layout::rows_by_lock(names.len(), &rows)?;
        let (mut queues, mut cut_short) = (Vec::new(), Vec::new());
        for (name, rows) in names.into_iter().zip(heads) {
            let head = layout::queue(&rows)?;
            if rows.len() == HEAD && head.split().1.is_empty() {
                cut_short.push(name);
            } else {
                queues.push(head);
            }
        }
        if !cut_short.is_empty() {
            let rows = select(&self.batches, namespace.read(&cut_short, None)).await?;
            for rows in layout::rows_by_lock(cut_short.len(), &rows)? {
                queues.push(layout::queue(&rows)?);
            }
        }
        Ok(queues)
    }
}

/// Keeps `is_listening` true until it is dropped.
struct Listening<'a>(&'a watch::Sender<bool>);

impl<'a> Listening<'a> {
    fn begin(is_listening: &'a watch::Sender<bool>) -> Self {
        is_listening.send_replace(true);
        Self(is_listening)
    }
}

impl Drop for Listening<'_> {
    fn drop(&mut self) {
        self.0.send_replace(false);
    }
}

#[async_trait]
impl QueueReader for Waker {
    const BUSY_PAUSE: Duration = Duration::from_millis(10);
    const IDLE_PAUSE: Duration = Duration::from_millis(50);
    const FAR_PAUSE: Duration = Duration::from_millis(750);
    const NEAR_TURNS: f64 = 8.0;

    async fn look(&self, names: Vec<Name>) -> Result<Vec<Queue>> {
        // Pauses only for as long as the listener works.
        let mut is_listening = self.shared.is_listening.subscribe();
        _ = timeout(PAUSE_WHILE_LISTENING, is_listening.wait_for(|it| !it))
            .await
            .is_ok();
        let queues = self.shared.read_heads(names).await?;
        self.listen_if_near(&queues);
        Ok(queues)
    }

    async fn turns_ahead(&self, name: &Name, token: Token) -> Result<f64> {
        // It stops at 1,000, to bound the cost. A waiter that far back polls at its slowest anyway.
        let sql = format!(
            "SELECT coalesce(sum(1::float8 / greatest(mode, 1)), 0) FROM (\
             SELECT mode FROM distlock_claims WHERE namespace = {} AND name = {} \
             AND token < {token} AND expires_at > statement_timestamp() AND mode <> -1 \
             LIMIT 1000) AS ahead",
            self.shared.batches.carrier().namespace.literal(),
            bytea(name.as_bytes()),
        );
        let rows = select(&self.shared.batches, sql).await?;
        column(rows.first().ok_or_else(not_understood)?, 0)
    }
}

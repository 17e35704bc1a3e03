//! Wakes waiters: by the named lock of the claim in their way, and failing that by one poll.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use distlock_core::backend::{
    Claim, ClaimId, ManagedConnection, Queue, QueueReader, Waiters, Wake, async_trait,
};
use distlock_core::{Error, Name, Result, Token};
use parking_lot::Mutex;
use sqlx::Row;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::batch::{Batches, Done, Job, Step};
use crate::connection::{Connection, MySqlDialer, Packet, REQUIRE_WRITABLE};
use crate::error::from_driver;
use crate::layout::Namespace;
use crate::named_locks;
use crate::read::{Extent, HEAD, Reads, View, select_turns_ahead};

/// How long one wait for a named lock lasts. A connection that has been idle as long is closed.
const LISTEN_FOR: Duration = Duration::from_secs(1);
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

/// A client's first wait, which is a command's only one, opens a connection to listen on only this
/// near the front. Later waits do not hold back: a busy queue would bring them to the front
/// between two polls, and every round would wait for a poll.
const WAITERS_THAT_DIAL: usize = 8;

/// One client's waiters, and the connections that listen for them. Clones share them.
#[derive(Clone)]
pub(crate) struct Waker {
    pub(crate) waiters: Waiters,
    /// Their connection holds this client's named locks. Weak, so that it closes as soon as the
    /// client is dropped, and not when the watchdog stops.
    batches: Weak<Batches>,
    namespace: Namespace,
    max_listeners: usize,
    listeners: Arc<Mutex<Listeners>>,
}

#[derive(Default)]
struct Listeners {
    first_waiter: Option<ClaimId>,
    listening_for: HashSet<ClaimId>,
    idle: Vec<(Instant, ManagedConnection<MySqlDialer>)>,
}

impl Waker {
    pub(crate) fn new(batches: &Arc<Batches>, max_listeners: usize) -> Self {
        Self {
            waiters: Waiters::default(),
            batches: Arc::downgrade(batches),
            namespace: batches.carrier().namespace.clone(),
            max_listeners,
            listeners: Arc::default(),
        }
    }

    /// Wakes our claims that hold in these queues, and listens for the first of the rest.
    pub(crate) fn wake_and_listen<'a>(
        &self,
        views: impl IntoIterator<Item = (&'a Name, &'a Arc<View>)>,
    ) {
        let ours: HashSet<_> = self.waiters.claims().iter().map(Claim::id).collect();
        for (name, view) in views {
            self.waiters.wake_holders(&view.queue);
            let waiting = view.queue.split().1;
            if let Some(first) = waiting.iter().find(|claim| ours.contains(&claim.id)) {
                self.listen_for(name, view, first.id);
            }
        }
    }

    /// Listens for the release of the claim in a waiter's way, if a connection can be spared.
    pub(crate) fn listen_for(&self, name: &Name, view: &View, waiter: ClaimId) {
        let (Some(batches), Some(id)) = (self.batches.upgrade(), view.last_in_the_way_of(waiter))
        else {
            return;
        };
        let main = &batches.carrier().connection;
        // The release of a claim of our own reads the queue anyway.
        if (main.current()).is_some_and(|it| it.named_locks.lock().holds(id)) {
            return;
        }
        let mut front = view.queue.split().1.iter().take(WAITERS_THAT_DIAL);
        let mut listeners = self.listeners.lock();
        let is_first_wait = *listeners.first_waiter.get_or_insert(waiter) == waiter;
        if listeners.listening_for.len() == self.max_listeners
            || (is_first_wait && !front.any(|claim| claim.id == waiter))
            || !listeners.listening_for.insert(id)
        {
            return;
        }
        let idle = listeners.idle.pop();
        drop(listeners);
        let connection = idle.map_or_else(|| main.fork(), |(_, idle)| idle);
        let listener = Listener {
            waker: self.clone(),
            name: name.clone(),
            id,
        };
        tokio::spawn(listener.run(connection));
    }

    /// Releases the named lock of a claim that another connection has removed.
    pub(crate) fn release_named_lock(&self, id: ClaimId) {
        if let Some(batches) = self.batches.upgrade()
            && let Some(connection) = batches.carrier().connection.current()
            && connection.named_locks.lock().release_later(id)
        {
            let waker = self.clone();
            (connection.runtime).spawn(async move { waker.submit(Job::default()).await });
        }
    }

    pub(crate) fn close_idle_connections(&self) {
        self.listeners.lock().idle.clear();
    }

    /// Keeps a connection for the next listener, and closes it if none comes.
    fn put_back(&self, connection: ManagedConnection<MySqlDialer>) {
        (self.listeners.lock().idle).push((Instant::now(), connection));
        let listeners = Arc::downgrade(&self.listeners);
        tokio::spawn(async move {
            sleep(LISTEN_FOR).await;
            if let Some(listeners) = listeners.upgrade() {
                (listeners.lock().idle).retain(|(since, _)| since.elapsed() < LISTEN_FOR);
            }
        });
    }

    /// Leaves out a lock whose rows cannot be parsed, and has its waiters ask for themselves.
    async fn read(&self, names: Vec<Name>, extent: Extent) -> Result<Vec<(Name, Arc<View>)>> {
        let reads = names.iter().map(|name| (name.clone(), extent)).collect();
        let done = self.submit(Job { step: None, reads }).await?;
        let mut views = Vec::new();
        for (name, view) in names.into_iter().zip(done.views) {
            match view {
                Ok(view) => views.push((name, view)),
                Err(_) => (self.waiters.claims().iter())
                    .filter(|claim| *claim.name() == name)
                    .for_each(|claim| self.waiters.wake(claim.id(), Wake::Recheck)),
            }
        }
        Ok(views)
    }

    async fn submit(&self, job: Job) -> Result<Done> {
        let batches =
            (self.batches.upgrade()).ok_or_else(|| Error::unavailable("the store is closed"))?;
        let Ok(done) = timeout(ANSWER_WITHIN, batches.submit(job)).await else {
            batches.carrier().connection.reconnect();
            return Err(Error::no_answer());
        };
        done
    }
}

#[async_trait]
impl QueueReader for Waker {
    const BUSY_PAUSE: Duration = Duration::from_millis(40);
    const IDLE_PAUSE: Duration = Duration::from_millis(50);
    const FAR_PAUSE: Duration = Duration::from_millis(750);
    const NEAR_TURNS: f64 = (HEAD - 1) as f64;

    async fn look(&self, names: Vec<Name>) -> Result<Vec<Queue>> {
        let mut views = self.read(names, Extent::Head).await?;
        let crowded: Vec<_> = (views.iter())
            .filter(|(_, view)| view.may_hide_holders())
            .map(|(name, _)| name.clone())
            .collect();
        if !crowded.is_empty() {
            views.extend(self.read(crowded, Extent::Whole).await?);
        }
        self.wake_and_listen(views.iter().map(|(name, view)| (name, view)));
        Ok(views.iter().map(|(_, view)| view.queue.clone()).collect())
    }

    async fn turns_ahead(&self, name: &Name, token: Token) -> Result<f64> {
        let sql = select_turns_ahead(&self.namespace, name, token);
        let rows = self.submit(Step::Estimate(sql).into()).await?.selected;
        (rows.first().map_or(Ok(0.0), |row| row.try_get_unchecked(0))).map_err(from_driver)
    }
}

/// One wait for one named lock. It counts against the pool until it is dropped.
struct Listener {
    waker: Waker,
    name: Name,
    id: ClaimId,
}

impl Listener {
    async fn run(self, connection: ManagedConnection<MySqlDialer>) {
        let until = Instant::now() + LISTEN_FOR;
        let listening = connection.exchange(|connection| self.listen(connection));
        let Ok(Ok(view)) = timeout(LISTEN_FOR + ANSWER_WITHIN, listening).await else {
            tracing::debug!("listening for a release failed, which leaves it to the poll");
            drop(connection);
            return sleep_until(until).await;
        };
        self.waker.put_back(connection);
        let (holding, waiting) = view.queue.split();
        let still_there = (holding.iter().chain(waiting)).any(|claim| claim.id == self.id);
        if still_there && Instant::now() < until {
            // The claim has no named lock, so listening again at once would spin.
            return sleep_until(until).await;
        }
        let (waker, name) = (self.waker.clone(), self.name.clone());
        drop(self);
        waker.wake_and_listen([(&name, &view)]);
    }

    async fn listen(&self, connection: Arc<Connection>) -> Result<Arc<View>> {
        let (mut packet, mut reads) = (Packet::default(), Reads::default());
        packet.push(named_locks::wait_for(self.id, LISTEN_FOR.as_secs()));
        packet.push(format_args!("SET {REQUIRE_WRITABLE}"));
        reads.want(&self.name, Extent::Head);
        reads.push_to(&mut packet, &self.waker.namespace);
        reads.views(&connection.send(packet).await?)[&self.name].clone()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        (self.waker.listeners.lock().listening_for).remove(&self.id);
    }
}

//! Waking waker: by the bell of the claim in their way, and by one poll behind the bells.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{Claim, ClaimId, Queue, QueueReader, Waiters, Wake, async_trait};
use distlock_core::{Error, Name, Result, Token};
use parking_lot::Mutex;
use sqlx::{Connection, MySqlConnection, Row};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::batch::{Done, Job, Line, Step};
use crate::bells;
use crate::connection::{Packet, REQUIRE_WRITABLE};
use crate::error::from_driver;
use crate::read::{Extent, HEAD, Reads, View, select_turns_ahead};

/// How long one wait for a bell lasts. A connection that has not listened for as long is closed.
const LISTEN_FOR: Duration = Duration::from_secs(1);
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

/// One client's waiters, and the connections that listen for them. Clones share them.
#[derive(Clone)]
pub(crate) struct Waker {
    pub(crate) waiters: Waiters,
    /// The line whose connection holds this client's bells.
    line: Arc<Line>,
    max_listeners: usize,
    listeners: Arc<Mutex<Listeners>>,
}

#[derive(Default)]
struct Listeners {
    listening_for: HashSet<ClaimId>,
    idle: Vec<(Instant, MySqlConnection)>,
    closing_idle: bool,
}

impl Waker {
    pub(crate) fn new(line: Arc<Line>, max_listeners: usize) -> Self {
        Self {
            waiters: Waiters::default(),
            line,
            max_listeners,
            listeners: Arc::default(),
        }
    }

    /// Wakes our claims that hold in these queues, and listens for the first of the rest.
    pub(crate) fn notice<'a>(&self, views: impl IntoIterator<Item = (&'a Name, &'a Arc<View>)>) {
        let ours: HashSet<_> = self.waiters.claims().iter().map(Claim::id).collect();
        for (name, view) in views {
            self.waiters.wake_holders(&view.queue);
            let waiting = view.queue.split().1;
            if let Some(first) = waiting.iter().find(|claim| ours.contains(&claim.id)) {
                self.listen_for_turn(name, view, first.id);
            }
        }
    }

    /// Listens for the claim in a waiter's way, if a connection can be spared.
    pub(crate) fn listen_for_turn(&self, name: &Name, view: &View, waiter: ClaimId) {
        // The release of a claim of our own reads the queue anyway.
        let not_ours = |&id: &ClaimId| !self.line.carrier().bells.holds(id);
        let Some(id) = view.last_in_the_way_of(waiter).filter(not_ours) else {
            return;
        };
        let mut listeners = self.listeners.lock();
        if listeners.listening_for.len() < self.max_listeners && listeners.listening_for.insert(id)
        {
            drop(listeners);
            let listener = Listener {
                waker: self.clone(),
                name: name.clone(),
                id,
            };
            tokio::spawn(listener.run());
        }
    }

    /// Rings the bell of a claim that another connection has released.
    pub(crate) fn ring_bell_of(&self, id: ClaimId) {
        if let Some(runtime) = self.line.carrier().bells.ring_later(id) {
            let line = self.line.clone();
            runtime.spawn(async move { timeout(ANSWER_WITHIN, line.submit(Job::default())).await });
        }
    }

    pub(crate) fn hang_up(&self) {
        self.listeners.lock().idle.clear();
    }

    fn put_back(&self, connection: MySqlConnection) {
        let mut listeners = self.listeners.lock();
        listeners.idle.push((Instant::now(), connection));
        if !std::mem::replace(&mut listeners.closing_idle, true) {
            drop(listeners);
            tokio::spawn(Closer(self.listeners.clone()).run());
        }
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
        let Ok(done) = timeout(ANSWER_WITHIN, self.line.submit(job)).await else {
            self.line.abort();
            return Err(Error::unavailable("MySQL did not answer in time"));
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
        self.notice(views.iter().map(|(name, view)| (name, view)));
        Ok(views.iter().map(|(_, view)| view.queue.clone()).collect())
    }

    async fn turns_ahead(&self, name: &Name, token: Token) -> Result<f64> {
        let sql = select_turns_ahead(&self.line.carrier().namespace, name, token);
        let (step, reads) = (Some(Step::Estimate(sql)), Vec::new());
        let rows = self.submit(Job { step, reads }).await?.selected;
        (rows.first().map_or(Ok(0.0), |row| row.try_get_unchecked(0))).map_err(from_driver)
    }
}

/// One wait for one bell. It counts against the pool until it is dropped.
struct Listener {
    waker: Waker,
    name: Name,
    id: ClaimId,
}

impl Listener {
    async fn run(self) {
        let until = Instant::now() + LISTEN_FOR;
        let heard = timeout(LISTEN_FOR + ANSWER_WITHIN, self.listen()).await;
        let Ok(Ok(view)) = heard else {
            tracing::debug!("listening for a release failed, which leaves it to the poll");
            return sleep_until(until).await;
        };
        let (holding, waiting) = view.queue.split();
        let still_there = (holding.iter().chain(waiting)).any(|claim| claim.id == self.id);
        if still_there && Instant::now() < until {
            // The claim has no bell, so listening again at once would spin.
            return sleep_until(until).await;
        }
        let (waker, name) = (self.waker.clone(), self.name.clone());
        drop(self);
        waker.notice([(&name, &view)]);
    }

    async fn listen(&self) -> Result<Arc<View>> {
        let courier = self.waker.line.carrier();
        let idle = self.waker.listeners.lock().idle.pop();
        let mut connection = match idle {
            Some((_, connection)) => connection,
            None => courier.server.dial().await?,
        };
        let (mut packet, mut reads) = (Packet::default(), Reads::default());
        bells::listen(self.id, LISTEN_FOR.as_secs(), &mut packet);
        packet.push(format_args!("SET {REQUIRE_WRITABLE}"));
        reads.want(&self.name, Extent::Head);
        reads.push_to(&mut packet, &courier.namespace);
        let outcomes = packet.send(&mut connection).await.map_err(from_driver)?;
        self.waker.put_back(connection);
        reads.views(&outcomes)[&self.name].clone()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        (self.waker.listeners.lock().listening_for).remove(&self.id);
    }
}

/// Closes listening connections that are no longer used, until none is idle.
struct Closer(Arc<Mutex<Listeners>>);

impl Closer {
    async fn run(self) {
        while !self.0.lock().idle.is_empty() {
            sleep(LISTEN_FOR / 2).await;
            let unused: Vec<_> = (self.0.lock().idle)
                .extract_if(.., |(since, _)| since.elapsed() > LISTEN_FOR)
                .collect();
            for (_, connection) in unused {
                _ = timeout(ANSWER_WITHIN, connection.close()).await;
            }
        }
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let mut listeners = self.0.lock();
        listeners.idle.clear();
        listeners.closing_idle = false;
    }
}

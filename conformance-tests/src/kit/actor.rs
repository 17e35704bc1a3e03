//! Clients whose progress a case can follow.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use distlock_core::backend::Wrapped;
use distlock_core::{Client, DistLock, Guard, Lock, Mode, Watchdog};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::spy::{Seen, Spy};
use super::{LONG, by, within};
use crate::Context;

/// A client, and what it has asked of its store.
pub(crate) struct Actor {
    client: Client,
    seen: watch::Sender<Seen>,
}

impl Context {
    pub(crate) async fn actor(&self) -> Result<Actor> {
        self.actor_at(self.url()).await
    }

    pub(crate) async fn actors<const N: usize>(&self) -> Result<[Actor; N]> {
        let actors = super::try_join_all((0..N).map(|_| self.actor())).await?;
        actors
            .try_into()
            .ok()
            .context("one actor for each asked for")
    }

    pub(crate) async fn actor_at(&self, url: &str) -> Result<Actor> {
        let actor = Actor::new(self.open(url).await?, Watchdog::OwnThread)?;
        self.adopt(actor.client.clone());
        Ok(actor)
    }

    /// The deadline for what must happen promptly.
    pub(crate) fn soon(&self) -> Instant {
        Instant::now() + self.slack()
    }

    /// The deadline for the lock of a client that is not heard from again.
    pub(crate) fn after_expiry(&self) -> Instant {
        self.soon() + self.ttl()
    }
}

impl Actor {
    pub(crate) fn new(store: Arc<dyn DistLock>, watchdog: Watchdog) -> Result<Self> {
        let seen = watch::Sender::default();
        let spy = Arc::new(Wrapped::new(store, Spy { seen: seen.clone() }));
        let client = Client::builder(spy).watchdog(watchdog).build()?;
        Ok(Self { client, seen })
    }

    pub(crate) fn seen(&self) -> watch::Ref<'_, Seen> {
        self.seen.borrow()
    }

    /// Keeps the client's requests from the store, or lets new ones through again.
    pub(crate) fn set_severed(&self, severed: bool) {
        self.seen.send_modify(|seen| seen.severed = severed);
    }

    /// Starts to acquire one of this client's locks, and returns once the store has made it wait.
    pub(crate) async fn enqueue(&self, lock: Lock) -> Result<Waiter> {
        let before = self.seen().told_to_wait.len();
        let mut waiter = Waiter::start(lock);
        tokio::select! {
            biased;
            waiting = self.has_queued(before + 1) => waiting?,
            ended = waiter.outcome() => bail!("{:?} was granted when it should be busy", ended?.name()),
        }
        Ok(waiter)
    }

    /// Waits until the store has made this many of the client's claims wait, since it connected.
    pub(crate) async fn has_queued(&self, claims: usize) -> Result<()> {
        let mut seen = self.seen.subscribe();
        let queued = seen.wait_for(|seen| seen.told_to_wait.len() >= claims);
        within(LONG, "claims to join the queue", queued).await??;
        Ok(())
    }
}

impl Deref for Actor {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// An acquisition under way in a task of its own. Dropping it cancels the acquisition.
pub(crate) struct Waiter(JoinSet<distlock_core::Result<Guard>>);

impl Waiter {
    pub(crate) fn start(lock: Lock) -> Self {
        let mut task = JoinSet::new();
        task.spawn(lock.acquire());
        Self(task)
    }

    pub(crate) async fn outcome(&mut self) -> distlock_core::Result<Guard> {
        let ended = self.0.join_next().await.and_then(Result::ok);
        ended.unwrap_or_else(|| Err(distlock_core::Error::invalid("the acquisition panicked")))
    }

    pub(crate) async fn granted_by(mut self, deadline: Instant) -> Result<Guard> {
        Ok(by(deadline, "the next waiter's turn", self.outcome()).await??)
    }

    pub(crate) fn still_waits(&mut self) -> Result<()> {
        match self.0.try_join_next() {
            None => Ok(()),
            Some(ended) => {
                let guard = ended?.context("a waiter gave up")?;
                bail!("{:?} was granted to a waiter out of turn", guard.name())
            }
        }
    }
}

pub(crate) fn in_mode(lock: Lock, mode: Mode) -> Lock {
    match mode {
        Mode::Shared => lock.shared(),
        Mode::Permits(permits) => lock.permits(permits),
        _ => lock,
    }
}

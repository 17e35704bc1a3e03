//! Wakes waiters: by our own messages, by Redisson's, and whenever one may have been missed.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use distlock_core::backend::{Waiters, Wake};
use distlock_core::{ErrorKind, Name, Result};
use redis::aio::{AsyncPushSender, MultiplexedConnection};
use redis::{PushInfo, PushKind, RedisResult, Value, cmd};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::error::from_driver;
use crate::layout::{redisson_channel, slot_of};

/// Waiters send no request that could reveal a silent connection. So one that has waiters is tested
/// this often, and has this long to answer.
const HEARTBEAT: Duration = Duration::from_secs(1);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(1500);

/// The driver cannot leave a shard channel, so a connection with more unwanted ones is replaced.
const MAX_UNWANTED_SHARD_CHANNELS: usize = 64;

/// What the task that keeps the subscriptions is told.
pub(crate) enum Event {
    /// A claim waits for a lock that Redisson holds.
    Follow(Name),
    /// Something came on this channel of Redisson's.
    Message(String),
}

/// The receiving side of one connection.
pub(crate) struct Listener {
    /// The client's own channel.
    channel: String,
    waiters: Waiters,
    is_open: AtomicBool,
    events: UnboundedSender<Event>,
}

/// Lives in the driver's task, so it is dropped however the connection ends.
struct PushHandler(Arc<Listener>);

/// The task that tests the connection and keeps its subscriptions.
struct Subscriptions {
    listener: Arc<Listener>,
    driver: MultiplexedConnection,
    is_cluster: bool,
    has_own_channel: bool,
    /// Redisson's channels.
    followed: HashSet<String>,
}

impl Listener {
    /// The receiver is for [`subscribe`](Self::subscribe).
    pub(crate) fn new(channel: String, waiters: Waiters) -> (Arc<Self>, UnboundedReceiver<Event>) {
        let (events, receiver) = unbounded_channel();
        let listener = Self {
            channel,
            waiters,
            is_open: AtomicBool::new(true),
            events,
        };
        (Arc::new(listener), receiver)
    }

    /// What the driver must give its messages to.
    pub(crate) fn push_handler(self: &Arc<Self>) -> impl AsyncPushSender + use<> {
        let handler = PushHandler(self.clone());
        move |push| {
            handler.handle(push);
            Ok::<(), Infallible>(())
        }
    }

    /// Subscribes, and starts the task that keeps the subscriptions.
    ///
    /// Fails only for a missing right. A server that is out of memory refuses too, and holders must
    /// still reach it to renew and release.
    pub(crate) async fn subscribe(
        self: &Arc<Self>,
        driver: MultiplexedConnection,
        events: UnboundedReceiver<Event>,
        is_cluster: bool,
    ) -> Result<JoinSet<()>> {
        let mut subscriptions = Subscriptions {
            listener: self.clone(),
            driver,
            is_cluster,
            has_own_channel: false,
            followed: HashSet::new(),
        };
        match subscriptions.subscribe_to_own_channel().await {
            Err(error) if error.kind() == ErrorKind::Denied => Err(error),
            _ => Ok(JoinSet::from_iter([subscriptions.run(events)])),
        }
    }

    /// False once the connection has ended or missed its heartbeat.
    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Acquire)
    }

    /// Wakes a claim on this lock when Redisson releases it.
    pub(crate) fn follow_redisson(&self, name: &Name) {
        _ = self.events.send(Event::Follow(name.clone()));
    }

    fn close(&self) {
        self.is_open.store(false, Ordering::Release);
        self.waiters.wake_all();
    }

    /// One claim per lock is enough, because any request hands a free lock to the first waiter.
    fn wake_one_per_lock(&self, channels: &HashSet<String>) {
        let mut oldest = HashMap::new();
        for claim in self.waiters.claims() {
            oldest.entry(claim.name().clone()).or_insert(claim.id());
        }
        for (name, id) in oldest {
            if channels.contains(&redisson_channel(&name)) {
                self.waiters.wake(id, Wake::Recheck);
            }
        }
    }
}

impl PushHandler {
    fn handle(&self, push: PushInfo) -> Option<()> {
        let text = |index: usize| match push.data.get(index)? {
            Value::BulkString(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        };
        match push.kind {
            // The message is `<id> <token>` after a hand-off, and otherwise `<id>`.
            PushKind::Message if text(0)? == self.0.channel => {
                let (id, wake) = match text(1)?.split_once(' ') {
                    Some((id, token)) => (id, Wake::Granted(token.parse().ok()?)),
                    None => (text(1)?, Wake::Recheck),
                };
                self.0.waiters.wake(id.parse().ok()?, wake);
            }
            PushKind::Message | PushKind::SMessage => {
                _ = self.0.events.send(Event::Message(text(0)?.to_owned()));
            }
            // The server ends a subscription to a shard channel whose slot has moved.
            PushKind::SUnsubscribe => self.0.close(),
            _ => {}
        }
        Some(())
    }
}

impl Drop for PushHandler {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Subscriptions {
    async fn subscribe_to_own_channel(&mut self) -> Result<()> {
        let answer = self.driver.subscribe(&self.listener.channel).await;
        self.has_own_channel = answer.is_ok();
        (answer.map_err(from_driver))
            .inspect_err(|error| tracing::debug!("cannot subscribe, so waiters poll: {error:#}"))
    }

    async fn run(mut self, mut events: UnboundedReceiver<Event>) {
        let mut heartbeat = interval(HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        heartbeat.reset();
        let mut received = Vec::new();
        loop {
            let outcome = tokio::select! {
                _ = heartbeat.tick() => timeout(HEARTBEAT_TIMEOUT, self.check()).await,
                1.. = events.recv_many(&mut received, usize::MAX) => {
                    timeout(HEARTBEAT_TIMEOUT, self.handle(std::mem::take(&mut received))).await
                }
            };
            let is_fit = matches!(outcome, Ok(Ok(true)));
            if !is_fit {
                tracing::debug!(?outcome, "giving up a connection to Redis");
                return self.listener.close();
            }
        }
    }

    /// Whether the connection is worth keeping.
    async fn check(&mut self) -> RedisResult<bool> {
        if !self.listener.waiters.is_empty() {
            if self.has_own_channel {
                // Any answer will do, even a refusal.
                self.driver.send_packed_command(&cmd("PING")).await?;
            } else {
                // Whether or not it works this time, the waiters have heard nothing so far.
                _ = self.subscribe_to_own_channel().await;
                self.listener.waiters.wake_all();
            }
        }
        if self.followed.is_empty() {
            return Ok(true);
        }
        let mut unwanted = self.followed.clone();
        for claim in self.listener.waiters.claims() {
            unwanted.remove(&redisson_channel(claim.name()));
        }
        if self.is_cluster {
            return Ok(unwanted.len() <= MAX_UNWANTED_SHARD_CHANNELS);
        }
        if !unwanted.is_empty() {
            self.followed.retain(|channel| !unwanted.contains(channel));
            self.driver.unsubscribe(Vec::from_iter(unwanted)).await?;
        }
        Ok(true)
    }

    async fn handle(&mut self, events: Vec<Event>) -> RedisResult<bool> {
        let (mut changed, mut subscribe) = (HashSet::new(), redis::pipe());
        let verb = if self.is_cluster {
            "SSUBSCRIBE"
        } else {
            "SUBSCRIBE"
        };
        for event in events {
            match event {
                Event::Message(channel) => _ = changed.insert(channel),
                Event::Follow(name) => {
                    let channel = redisson_channel(&name);
                    // Redisson cannot use a name whose channel is in another slot.
                    let is_here = !self.is_cluster || slot_of(&channel) == slot_of(&name);
                    if is_here && self.followed.insert(channel.clone()) {
                        subscribe.cmd(verb).arg(&channel);
                        // The release may come before the subscription does.
                        changed.insert(channel);
                    }
                }
            }
        }
        if !subscribe.is_empty() {
            let answers = (self.driver).send_packed_commands(&subscribe, 0, subscribe.len());
            for answer in answers.await? {
                if let Value::ServerError(error) = answer {
                    tracing::warn!(%error, "cannot hear Redisson's release; waiting for its TTL");
                }
            }
        }
        if !changed.is_empty() {
            self.listener.wake_one_per_lock(&changed);
        }
        Ok(true)
    }
}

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
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::error::from_driver;
use crate::layout::{redisson_channel, slot_of};

/// How often a connection that has waiters is tested, and how long it has to answer.
const HEARTBEAT: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_millis(1500);

/// The driver cannot leave a shard channel, so a connection with more unwanted ones is replaced.
const MAX_UNWANTED_SHARD_CHANNELS: usize = 64;

enum Event {
    /// A claim waits for a lock that Redisson holds.
    Follow(Name),
    /// Something came on one of Redisson's channels.
    Heard(String),
}

/// The receiving side of a connection that is being opened.
pub(crate) struct Inbox {
    subscription: Subscription,
    notified: Notified,
    post: mpsc::UnboundedSender<Event>,
    events: mpsc::UnboundedReceiver<Event>,
}

/// The receiving side of an open connection.
pub(crate) struct Listener {
    notified: Notified,
    post: mpsc::UnboundedSender<Event>,
    _watch: JoinSet<()>,
}

/// The client's own channel.
struct Subscription {
    channel: String,
    is_active: bool,
}

/// Those who count on one connection.
#[derive(Clone)]
struct Notified {
    waiters: Waiters,
    is_deaf: Arc<AtomicBool>,
}

/// Lives in the driver's task, so it is dropped however the connection ends.
struct Deliverer {
    channel: String,
    notified: Notified,
    post: mpsc::UnboundedSender<Event>,
}

/// The task that tests the connection and keeps its subscriptions.
struct Watch {
    driver: MultiplexedConnection,
    subscription: Subscription,
    notified: Notified,
    is_cluster: bool,
    followed: HashSet<String>,
}

impl Inbox {
    /// Also returns what the driver must give its messages to.
    pub(crate) fn new(channel: String, waiters: Waiters) -> (Self, impl AsyncPushSender) {
        let (post, events) = mpsc::unbounded_channel();
        let notified = Notified {
            waiters,
            is_deaf: Arc::default(),
        };
        let deliverer = Deliverer {
            channel: channel.clone(),
            notified: notified.clone(),
            post: post.clone(),
        };
        let deliver = move |push| {
            deliverer.deliver(push);
            Ok::<(), Infallible>(())
        };
        let inbox = Self {
            subscription: Subscription {
                channel,
                is_active: false,
            },
            notified,
            post,
            events,
        };
        (inbox, deliver)
    }

    /// Fails only for a missing right. A server that is out of memory refuses too, and holders must
    /// still reach it to renew and release.
    pub(crate) async fn subscribe(&mut self, mut driver: MultiplexedConnection) -> Result<()> {
        match self.subscription.start(&mut driver).await {
            Err(error) if error.kind() == ErrorKind::Denied => Err(error),
            _ => Ok(()),
        }
    }

    pub(crate) fn listen(self, driver: MultiplexedConnection, is_cluster: bool) -> Listener {
        let watch = Watch {
            driver,
            subscription: self.subscription,
            notified: self.notified.clone(),
            is_cluster,
            followed: HashSet::new(),
        };
        let mut task = JoinSet::new();
        task.spawn(watch.run(self.events));
        Listener {
            notified: self.notified,
            post: self.post,
            _watch: task,
        }
    }
}

impl Listener {
    /// Whether the connection has ended or gone silent, and must be replaced.
    pub(crate) fn is_deaf(&self) -> bool {
        self.notified.is_deaf.load(Ordering::Acquire)
    }

    /// Wakes a claim on this lock when Redisson releases it.
    pub(crate) fn follow_redisson(&self, name: &Name) {
        _ = self.post.send(Event::Follow(name.clone()));
    }
}

impl Subscription {
    async fn start(&mut self, driver: &mut MultiplexedConnection) -> Result<()> {
        let answer = driver.subscribe(&self.channel).await.map_err(from_driver);
        self.is_active = answer.is_ok();
        answer.inspect_err(|error| tracing::debug!(%error, "cannot subscribe, so waiters poll"))
    }
}

impl Notified {
    fn abandon_connection(&self) {
        self.is_deaf.store(true, Ordering::Release);
        self.waiters.wake_all();
    }

    /// One claim per lock is enough, because any request hands a free lock to the first in line.
    fn ring_one_per_lock(&self, channels: &HashSet<String>) {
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

impl Deliverer {
    fn deliver(&self, push: PushInfo) -> Option<()> {
        let text = |index: usize| match push.data.get(index)? {
            Value::BulkString(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        };
        match push.kind {
            // The message is `<id> <token>` after a hand-off, and otherwise `<id>`.
            PushKind::Message if text(0)? == self.channel => {
                let (id, wake) = match text(1)?.split_once(' ') {
                    Some((id, token)) => (id, Wake::Granted(token.parse().ok()?)),
                    None => (text(1)?, Wake::Recheck),
                };
                self.notified.waiters.wake(id.parse().ok()?, wake);
            }
            PushKind::Message | PushKind::SMessage => {
                _ = self.post.send(Event::Heard(text(0)?.to_owned()));
            }
            // The server ends a subscription to a shard channel whose slot has moved.
            PushKind::SUnsubscribe => self.notified.abandon_connection(),
            _ => {}
        }
        Some(())
    }
}

impl Drop for Deliverer {
    fn drop(&mut self) {
        self.notified.abandon_connection();
    }
}

impl Watch {
    async fn run(mut self, mut events: mpsc::UnboundedReceiver<Event>) {
        let mut heartbeat = interval(HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        heartbeat.reset();
        let mut news = Vec::new();
        loop {
            let outcome = tokio::select! {
                _ = heartbeat.tick() => timeout(PATIENCE, self.check()).await,
                1.. = events.recv_many(&mut news, usize::MAX) => {
                    timeout(PATIENCE, self.handle(std::mem::take(&mut news))).await
                }
            };
            let is_fit = matches!(outcome, Ok(Ok(true)));
            if !is_fit {
                tracing::debug!(?outcome, "giving up a connection to Redis");
                return self.notified.abandon_connection();
            }
        }
    }

    /// Whether the connection is worth keeping.
    async fn check(&mut self) -> RedisResult<bool> {
        if !self.notified.waiters.is_empty() {
            if self.subscription.is_active {
                // Any answer will do, even a refusal.
                self.driver.send_packed_command(&cmd("PING")).await?;
            } else {
                // Whether or not it works this time, the waiters have heard nothing so far.
                _ = self.subscription.start(&mut self.driver).await;
                self.notified.waiters.wake_all();
            }
        }
        if self.followed.is_empty() {
            return Ok(true);
        }
        let mut unwanted = self.followed.clone();
        for claim in self.notified.waiters.claims() {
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
                Event::Heard(channel) => _ = changed.insert(channel),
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
            self.notified.ring_one_per_lock(&changed);
        }
        Ok(true)
    }
}

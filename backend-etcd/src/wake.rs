//! Wakes waiting claims. All of a client's waiters on one lock share one [`Line`] and one watch.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use distlock_core::backend::{Claim, Waiters, Wake, Wakeup};
use distlock_core::{Error, Name, Result};
use etcd_client::Event;
use futures_util::FutureExt;
use futures_util::future::Shared;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::connection::Connection;
use crate::layout::{Entry, Snapshot};
use crate::line::{Line, Spot};
use crate::watch::{LINGER, Watcher};

/// The locks that one client waits for. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Waits(Arc<Mutex<HashMap<Name, Wait>>>);

/// Lives while it has an [`Interest`] or a [`Subscription`].
#[derive(Default)]
struct Wait {
    line: Line,
    waiters: Waiters,
    interests: usize,
    idle_since: Option<Instant>,
    /// Gives the revision after which the watch reports every deletion.
    watch: Option<Shared<oneshot::Receiver<i64>>>,
}

impl Wait {
    fn misses_nothing(&self) -> bool {
        let confirmed = self.watch.as_ref().and_then(Shared::peek);
        matches!(confirmed, Some(&Ok(since)) if since <= self.line.read_at())
    }

    fn ring_front(&self) {
        if !self.waiters.is_empty() {
            (self.line.front()).for_each(|(id, wake)| self.waiters.wake(id, wake));
        }
    }
}

impl Waits {
    /// Looks at a lock's line, if this client has one.
    pub(crate) fn peek<T>(&self, name: &Name, look: impl FnOnce(&Line) -> T) -> Option<T> {
        self.0.lock().get(name).map(|wait| look(&wait.line))
    }

    /// Lets the claims that wait for this lock profit from another's read.
    pub(crate) fn learn(&self, name: &Name, snapshot: &Snapshot) {
        self.update(name, |wait| {
            for gone in wait.line.learn(snapshot) {
                wait.waiters.wake(gone, Wake::Recheck);
            }
            wait.ring_front();
        });
    }

    pub(crate) fn interest_in(&self, name: &Name) -> Interest {
        let mut waits = self.0.lock();
        let wait = waits.entry(name.clone()).or_default();
        wait.interests += 1;
        wait.idle_since = None;
        Interest {
            waits: self.clone(),
            name: name.clone(),
        }
    }

    fn update<T>(&self, name: &Name, change: impl FnOnce(&mut Wait) -> T) -> Option<T> {
        let mut waits = self.0.lock();
        let wait = waits.get_mut(name)?;
        let outcome = change(wait);
        if wait.interests == 0 && wait.watch.is_none() {
            waits.remove(name);
            let needed = 2 * waits.len();
            waits.shrink_to(needed);
        }
        Some(outcome)
    }
}

/// Keeps a lock's line for one waiter.
pub(crate) struct Interest {
    waits: Waits,
    name: Name,
}

impl Interest {
    /// Makes sure that the lock is watched, and that the line misses nothing.
    ///
    /// A watch from a past revision would need no second read, but etcd catches those up only ten
    /// times a second, and not at all once that revision is compacted.
    pub(crate) async fn follow(&self, connection: &Connection, prefix: &[u8]) -> Result<()> {
        let since = self.confirmed_watch(connection, prefix).await?;
        if self.with(|wait| wait.line.read_at()) < since {
            let snapshot = connection.read(prefix.to_owned(), None).await?;
            self.waits.learn(&self.name, &snapshot);
        }
        Ok(())
    }

    /// Ends when the claim at `spot` holds, is deleted, or can no longer be followed.
    pub(crate) fn into_turn(self, claim: &Claim, spot: Spot) -> Turn {
        let wakeup = self.with(|wait| {
            let wakeup = wait.waiters.register(claim);
            let token = spot.token;
            wait.line.join(spot);
            if !wait.misses_nothing() || !wait.line.has(token) {
                wait.waiters.wake(claim.id(), Wake::Recheck);
            }
            wait.ring_front();
            wakeup
        });
        Turn {
            wakeup,
            _interest: self,
        }
    }

    /// A stream keeps the login it was opened with, and refuses new watches once that expires. The
    /// next stream may be opened just as the connection's present login does, hence a third try.
    async fn confirmed_watch(&self, connection: &Connection, prefix: &[u8]) -> Result<i64> {
        for _ in 0..3 {
            if let Ok(since) = self.watch(connection, prefix).await {
                return Ok(since);
            }
            // A watch's refusal is only text. This read fails as any request would, so that an
            // expired login is renewed, and a missing right is named.
            connection.read(prefix.to_owned(), None).await?;
        }
        Err(Error::unavailable("etcd did not confirm a watch"))
    }

    fn watch(&self, connection: &Connection, prefix: &[u8]) -> Shared<oneshot::Receiver<i64>> {
        let mut confirm = None;
        let confirmed = self.with(|wait| {
            let watch = wait.watch.get_or_insert_with(|| {
                let (sender, receiver) = oneshot::channel();
                confirm = Some(sender);
                receiver.shared()
            });
            watch.clone()
        });
        if confirm.is_some() {
            connection.watches.add(Box::new(Subscription {
                waits: self.waits.clone(),
                name: self.name.clone(),
                prefix: prefix.to_owned(),
                confirm,
            }));
        }
        confirmed
    }

    fn with<T>(&self, change: impl FnOnce(&mut Wait) -> T) -> T {
        (self.waits.update(&self.name, change)).expect("an interest keeps its line")
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.with(|wait| {
            wait.interests -= 1;
            wait.idle_since = (wait.interests == 0).then(Instant::now);
        });
    }
}

/// One waiter's wake-up. It keeps the line until it is dropped, also after it has ended.
pub(crate) struct Turn {
    wakeup: Wakeup,
    _interest: Interest,
}

impl Future for Turn {
    type Output = Wake;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Wake> {
        self.wakeup.poll_unpin(cx)
    }
}

/// A line's end of its watch. Dropping it sends the line's waiters back to the store.
pub(crate) struct Subscription {
    waits: Waits,
    name: Name,
    prefix: Vec<u8>,
    confirm: Option<oneshot::Sender<i64>>,
}

impl Watcher for Subscription {
    fn prefix(&self) -> Vec<u8> {
        self.prefix.clone()
    }

    fn confirm(&mut self, revision: i64) {
        if let Some(confirm) = self.confirm.take() {
            _ = confirm.send(revision);
        }
    }

    /// Takes in a whole response at once: a waiter may have been deleted along with its holder.
    fn deleted(&mut self, events: &[Event]) {
        self.waits.update(&self.name, |wait| {
            for stored in events.iter().filter_map(Event::kv) {
                if let Some(gone) = wait.line.delete(stored.key(), stored.mod_revision()) {
                    wait.waiters.wake(gone, Wake::Recheck);
                }
            }
            wait.ring_front();
        });
    }

    fn is_idle(&self) -> bool {
        let idle_since = self.waits.update(&self.name, |wait| wait.idle_since);
        idle_since
            .flatten()
            .is_some_and(|since| since.elapsed() >= LINGER)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.waits.update(&self.name, |wait| {
            wait.watch = None;
            wait.line = Line::default();
            wait.waiters.wake_all();
        });
    }
}

/// Watches one claim alone. `None` if it has gone already, or the watch was refused.
pub(crate) async fn deletion_of(
    entry: &Entry,
    connection: &Connection,
) -> Result<Option<impl Future<Output = Wake> + use<>>> {
    let ((confirm, confirmed), (notify, deleted)) = (oneshot::channel(), oneshot::channel());
    connection.watches.add(Box::new(KeyWatcher {
        key: entry.key.clone(),
        confirm: Some(confirm),
        notify: Some(notify),
    }));
    if confirmed.await.is_err() {
        return Ok(None);
    }
    let stored = connection.read(entry.key.clone(), None).await?;
    let is_there = stored.entries.iter().any(|it| it.token == entry.token);
    Ok(is_there.then(|| deleted.map(|_| Wake::Recheck)))
}

struct KeyWatcher {
    key: Vec<u8>,
    confirm: Option<oneshot::Sender<()>>,
    /// Dropping it wakes the waiter.
    notify: Option<oneshot::Sender<()>>,
}

impl Watcher for KeyWatcher {
    fn prefix(&self) -> Vec<u8> {
        self.key.clone()
    }

    fn confirm(&mut self, _: i64) {
        if let Some(confirm) = self.confirm.take() {
            _ = confirm.send(());
        }
    }

    fn deleted(&mut self, _: &[Event]) {
        self.notify = None;
    }

    fn is_idle(&self) -> bool {
        self.notify.as_ref().is_none_or(oneshot::Sender::is_closed)
    }

    fn is_distant(&self) -> bool {
        true
    }
}

//! Wakes waiting claims. A client's waiters on one lock share one [`KnownQueue`] and one watch.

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
use crate::queue::{FAR, KnownClaim, KnownQueue};
use crate::watch::{LINGER, Watch, Watcher};

/// The locks that one client waits for. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct WatchedLocks(Arc<Mutex<HashMap<Name, WatchedLock>>>);

/// Lives while it has a [`Subscription`] or a [`LockWatcher`].
///
/// While all its waiters are far back, the watch is paused: a [`PauseWatcher`] takes its place.
#[derive(Default)]
struct WatchedLock {
    queue: KnownQueue,
    waiters: Waiters,
    subscriptions: usize,
    idle_since: Option<Instant>,
    watch: Option<Confirmation>,
    /// The last revision that the watch reported, if it is paused.
    paused_at: Option<i64>,
    /// The deletions since a waiter was added, or since a pause was last considered.
    quiet_deletions: usize,
}

/// Gives the revision after which a watch reports every deletion.
type Confirmation = Shared<oneshot::Receiver<i64>>;

impl WatchedLock {
    /// Whether every deletion since the queue was read is reported.
    fn is_up_to_date(&self) -> bool {
        let confirmed = self.watch.as_ref().and_then(Shared::peek);
        matches!(confirmed, Some(&Ok(since)) if since <= self.queue.read_at())
    }

    /// Pauses the watch if it is not needed before some claim has gone, and returns that claim's key.
    fn pause(&mut self, revision: i64) -> Option<Vec<u8>> {
        // A new waiter would only start the watch again, so wait until none has come for a while.
        if self.quiet_deletions < FAR || !self.is_up_to_date() {
            return None;
        }
        self.quiet_deletions = 0;
        let waiters = self.waiters.claims().iter().map(Claim::id).collect();
        let key = self.queue.far_ahead_of(&waiters)?.key.clone();
        (self.watch, self.paused_at) = (None, Some(revision));
        Some(key)
    }

    /// For when deletions may have been missed.
    fn start_over(&mut self) {
        (self.watch, self.paused_at) = (None, None);
        self.queue = KnownQueue::default();
        self.waiters.wake_all();
    }

    fn wake_holders(&self) {
        if !self.waiters.is_empty() {
            (self.queue.front()).for_each(|(id, wake)| self.waiters.wake(id, wake));
        }
    }
}

impl WatchedLocks {
    /// Looks at what is known of a lock's queue, if this client waits for the lock.
    pub(crate) fn peek<T>(&self, name: &Name, look: impl FnOnce(&KnownQueue) -> T) -> Option<T> {
        self.0.lock().get(name).map(|lock| look(&lock.queue))
    }

    /// Takes in a read of the lock, and wakes the waiters that it shows to hold or to be gone.
    pub(crate) fn apply(&self, name: &Name, snapshot: &Snapshot) {
        self.update(name, |lock| {
            for gone in lock.queue.apply(snapshot) {
                lock.waiters.wake(gone, Wake::Recheck);
            }
            lock.wake_holders();
        });
    }

    pub(crate) fn subscribe(&self, name: &Name) -> Subscription {
        let mut locks = self.0.lock();
        let lock = locks.entry(name.clone()).or_default();
        lock.subscriptions += 1;
        lock.idle_since = None;
        Subscription {
            locks: self.clone(),
            name: name.clone(),
        }
    }

    fn update<T>(&self, name: &Name, change: impl FnOnce(&mut WatchedLock) -> T) -> Option<T> {
        let mut locks = self.0.lock();
        let lock = locks.get_mut(name)?;
        let outcome = change(lock);
        if lock.subscriptions == 0 && lock.watch.is_none() {
            locks.remove(name);
            let needed = 2 * locks.len();
            locks.shrink_to(needed);
        }
        Some(outcome)
    }
}

/// Keeps a lock among the watched ones, for one waiter.
pub(crate) struct Subscription {
    locks: WatchedLocks,
    name: Name,
}

impl Subscription {
    /// Makes sure that the lock is watched, and that its queue was read after the watch began.
    ///
    /// A watch from a past revision would need no second read, but etcd catches those up only ten
    /// times a second, and not at all once that revision is compacted.
    pub(crate) async fn catch_up(&self, connection: &Connection, prefix: &[u8]) -> Result<()> {
        let since = self.confirmed_watch(connection, prefix).await?;
        if self.with(|lock| lock.queue.read_at()) < since {
            let snapshot = connection.read(prefix.to_owned(), None).await?;
            self.locks.apply(&self.name, &snapshot);
        }
        Ok(())
    }

    /// Ends when the claim holds or is deleted, or when the watch ends.
    pub(crate) fn into_wakeup(self, claim: &Claim, stored: KnownClaim) -> SubscribedWakeup {
        let wakeup = self.with(|lock| {
            let wakeup = lock.waiters.register(claim);
            let token = stored.token;
            lock.quiet_deletions = 0;
            lock.queue.add(stored);
            if !lock.is_up_to_date() || !lock.queue.has(token) {
                lock.waiters.wake(claim.id(), Wake::Recheck);
            }
            lock.wake_holders();
            wakeup
        });
        SubscribedWakeup {
            wakeup,
            _subscription: self,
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
        Err(Error::unavailable("it did not confirm a watch"))
    }

    fn watch(&self, connection: &Connection, prefix: &[u8]) -> Confirmation {
        let mut confirm = None;
        let confirmation = self.with(|lock| {
            if lock.paused_at.is_some() {
                lock.start_over();
            }
            let watch = lock.watch.get_or_insert_with(|| {
                let (sender, receiver) = oneshot::channel();
                confirm = Some(sender);
                receiver.shared()
            });
            watch.clone()
        });
        if let Some(confirm) = confirm {
            let watcher = LockWatcher {
                locks: self.locks.clone(),
                name: self.name.clone(),
                is_replaced: false,
            };
            connection.watches.add(Watch::new(prefix, watcher, confirm));
        }
        confirmation
    }

    fn with<T>(&self, change: impl FnOnce(&mut WatchedLock) -> T) -> T {
        (self.locks.update(&self.name, change)).expect("a subscription keeps its lock")
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.with(|lock| {
            lock.subscriptions -= 1;
            lock.idle_since = (lock.subscriptions == 0).then(Instant::now);
        });
    }
}

/// One waiter's wake-up. It keeps its subscription until it is dropped, also after it has ended.
pub(crate) struct SubscribedWakeup {
    wakeup: Wakeup,
    _subscription: Subscription,
}

impl Future for SubscribedWakeup {
    type Output = Wake;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Wake> {
        self.wakeup.poll_unpin(cx)
    }
}

/// Watches all of a lock's claims. Dropping it sends the lock's waiters back to the store.
struct LockWatcher {
    locks: WatchedLocks,
    name: Name,
    is_replaced: bool,
}

impl Watcher for LockWatcher {
    /// Takes in a whole response at once: a waiter may have been deleted along with its holder.
    fn deleted(&mut self, events: &[Event]) -> Option<Watch> {
        let revision = events.last()?.kv()?.mod_revision();
        let far_ahead = self.locks.update(&self.name, |lock| {
            for stored in events.iter().filter_map(Event::kv) {
                if let Some(gone) = lock.queue.delete(stored.key(), stored.mod_revision()) {
                    lock.waiters.wake(gone, Wake::Recheck);
                }
            }
            lock.wake_holders();
            lock.quiet_deletions += events.len();
            lock.pause(revision)
        })??;
        self.is_replaced = true;
        let watcher = PauseWatcher {
            locks: self.locks.clone(),
            name: self.name.clone(),
            paused_at: revision,
        };
        Some(Watch::after(revision, &far_ahead, watcher))
    }

    fn is_idle(&self) -> bool {
        let idle_since = self.locks.update(&self.name, |lock| lock.idle_since);
        idle_since
            .flatten()
            .is_some_and(|since| since.elapsed() >= LINGER)
    }
}

impl Drop for LockWatcher {
    fn drop(&mut self) {
        if !self.is_replaced {
            self.locks.update(&self.name, WatchedLock::start_over);
        }
    }
}

/// Watches one claim far ahead of a lock's waiters, and sends them back to the store when it goes.
struct PauseWatcher {
    locks: WatchedLocks,
    name: Name,
    paused_at: i64,
}

impl PauseWatcher {
    /// `None` if the pause has ended.
    fn during_pause<T>(&self, change: impl FnOnce(&mut WatchedLock) -> T) -> Option<T> {
        let is_paused = |lock: &WatchedLock| lock.paused_at == Some(self.paused_at);
        (self.locks).update(&self.name, |lock| is_paused(lock).then(|| change(lock)))?
    }
}

impl Watcher for PauseWatcher {
    /// The known queue is kept, so that the waiters share one read once the lock is watched again.
    fn deleted(&mut self, _: &[Event]) -> Option<Watch> {
        self.during_pause(|lock| {
            lock.paused_at = None;
            lock.waiters.wake_all();
        });
        None
    }

    fn is_idle(&self) -> bool {
        self.during_pause(|_| ()).is_none()
    }

    fn is_far_back(&self) -> bool {
        true
    }
}

impl Drop for PauseWatcher {
    fn drop(&mut self) {
        self.during_pause(WatchedLock::start_over);
    }
}

/// Watches one claim alone. `None` if it has gone already, or the watch was refused.
pub(crate) async fn deletion_of(
    entry: &Entry,
    connection: &Connection,
) -> Result<Option<impl Future<Output = Wake> + use<>>> {
    let ((confirm, confirmed), (notify, deleted)) = (oneshot::channel(), oneshot::channel());
    let watch = Watch::new(&entry.key, ClaimWatcher(Some(notify)), confirm);
    connection.watches.add(watch);
    if confirmed.await.is_err() {
        return Ok(None);
    }
    let stored = connection.read(entry.key.clone(), None).await?;
    let is_there = stored.entries.iter().any(|it| it.token == entry.token);
    Ok(is_there.then(|| deleted.map(|_| Wake::Recheck)))
}

/// Dropping the sender wakes the waiter.
struct ClaimWatcher(Option<oneshot::Sender<()>>);

impl Watcher for ClaimWatcher {
    fn deleted(&mut self, _: &[Event]) -> Option<Watch> {
        self.0 = None;
        None
    }

    fn is_idle(&self) -> bool {
        self.0.as_ref().is_none_or(oneshot::Sender::is_closed)
    }

    fn is_far_back(&self) -> bool {
        true
    }
}

//! The handle through which a program takes locks.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::lock::Lock;
use super::owner::Owner;
use super::pending_releases::WaitBeforeExit;
use super::shared::Shared;
use super::ticket::Ticket;
use super::ticket_requests::TicketRequests;
use super::watch_poller::WatchPoller;
use crate::{Limits, Result};

/// Takes locks in one store.
///
/// Get one from `distlock::connect`, or from [`Client::new`] if you have made the store yourself. Make
/// one per process and clone it. Clones share their connections, and the watchdog: the thread that
/// renews their locks.
///
/// # Share a client between tasks
///
/// ```
/// # use distlock_core::{Client, MemoryStore};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> distlock_core::Result<()> {
/// # let locks = Client::new(MemoryStore::new())?;
/// let mut tasks = tokio::task::JoinSet::new();
/// for worker in 0..3 {
///     let locks = locks.clone();
///     tasks.spawn(async move {
///         let guard = locks.lock("report").acquire().await?;
///         println!("worker {worker} has its turn");
///         guard.release().await
///     });
/// }
/// for outcome in tasks.join_all().await {
///     outcome?;
/// }
/// # Ok(()) }
/// ```
///
/// # At exit
///
/// A `main` that returns early leaves no lock behind. The thread that drops the last clone waits for
/// the releases of dropped guards, unless the store answers none for 2 s. In async code that wait is
/// put off until the thread ends. Guards that outlive the client keep their locks.
#[derive(Clone)]
pub struct Client {
    pub(super) shared: Arc<Shared>,
    pub(super) watch_poller: Arc<WatchPoller>,
    pub(super) _wait_before_exit: Arc<WaitBeforeExit>,
}

impl Client {
    /// Names a lock to take. Nothing is sent until a method such as [`Lock::acquire`] is awaited.
    ///
    /// A lock needs no creating. See [`Name`](crate::Name) for what a name can be.
    ///
    /// # Lock each order apart
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let _first = locks.lock("order/1").acquire().await?;
    /// assert!(locks.lock("order/1").try_acquire().await?.is_none());
    /// assert!(locks.lock("order/2").try_acquire().await?.is_some());
    /// # Ok(()) }
    /// ```
    pub fn lock(&self, name: impl AsRef<str>) -> Lock {
        self.lock_all([name])
    }

    /// Names several locks to take: all or none, within one wait, and lost as soon as any one is.
    ///
    /// Callers cannot deadlock each other, in whatever order they list the names.
    ///
    /// # Transfer between two accounts
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let both = locks.lock_all(["account/2", "account/1"]).acquire().await?;
    /// for (name, token) in both.tokens() {
    ///     println!("writing to {name} with token {token}");
    /// }
    /// both.release().await?;
    /// # Ok(()) }
    /// ```
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Lock {
        Lock::new(self.shared.clone(), None, names)
    }

    /// A new [`Owner`], for locks that are taken again while they are held.
    pub fn owner(&self) -> Owner {
        Owner::holding(self.shared.clone(), [])
    }

    /// Restarts a [`Ticket`]'s lease, and says how long its lock is now sure to stay held. That is a
    /// little under the lease, or what is left of the maximum hold.
    ///
    /// [`Guard::into_ticket`](crate::Guard::into_ticket) has an example.
    ///
    /// # Errors
    ///
    /// - [`Lost`](crate::ErrorKind::Lost) if the ticket is stale: it ran out, was released, or is past
    ///   its maximum hold. Of several names, none is then renewed.
    /// - [`Invalid`](crate::ErrorKind::Invalid) if the store lacks the ticket's lock, and is of another
    ///   kind, namespace or address than the one that issued it.
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if the store does not answer.
    ///
    /// # Cancel safety
    ///
    /// If this fails or is cancelled, the lock keeps at least the time it had.
    pub async fn renew_ticket(&self, ticket: &Ticket) -> Result<Duration> {
        TicketRequests::new(&self.shared).renew(ticket).await
    }

    /// Releases a ticket's lock, which stays taken for what is left of its minimum hold.
    ///
    /// The errors are those of [`renew_ticket`](Self::renew_ticket). If one of several names is lost,
    /// the rest are still released. Nothing goes on in the background: if the store cannot be
    /// reached or this is cancelled, call it again, or leave the lock to expire.
    pub async fn release_ticket(&self, ticket: &Ticket) -> Result<()> {
        TicketRequests::new(&self.shared).release(ticket).await
    }

    /// What the store can do. A client that connects lazily has [provisional](Limits::provisional)
    /// limits until it has connected.
    pub fn limits(&self) -> Limits {
        self.shared.requests.store.limits()
    }

    /// Releases every lock of this client and its clones, and waits until the store has done so.
    ///
    /// Guards and waiters get [`Lost`](crate::ErrorKind::Lost), and new acquisitions are refused.
    /// Watches and campaigns end. Tickets keep their locks.
    ///
    /// # Errors
    ///
    /// An error means that some lock is left to expire.
    ///
    /// # Cancel safety
    ///
    /// If this is cancelled, the releases go on.
    ///
    /// # Free everything before the process exits
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let guard = locks.lock("report").acquire().await?;
    /// locks.shutdown().await?;
    /// assert!(!guard.is_held());
    /// # Ok(()) }
    /// ```
    pub async fn shutdown(&self) -> Result<()> {
        let Shared {
            claims, timeout, ..
        } = &*self.shared;
        claims.pending_releases.take_failure();
        claims.close();
        claims.pending_releases.finished(*timeout).await?;
        if let Some(watchdog) = &self.shared.watchdog {
            watchdog.disconnected().await;
        }
        claims.pending_releases.take_failure().map_or(Ok(()), Err)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("label", &self.shared.label)
            .finish_non_exhaustive()
    }
}

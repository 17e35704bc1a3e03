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
use crate::{Limits, Result};

/// Takes locks in one store. Make one per process and clone it: clones share their connections and
/// their watchdog.
///
/// A `main` that returns early leaves no lock behind: the thread that drops the last clone waits
/// for the releases of dropped guards, unless the store answers none for 2 s. In async code that
/// wait is put off until the thread ends. Guards that outlive the client keep their locks.
#[derive(Clone)]
pub struct Client {
    pub(super) shared: Arc<Shared>,
    pub(super) _wait_before_exit: Arc<WaitBeforeExit>,
}

impl Client {
    /// Names a lock to take. See [`Name`](crate::Name) for what a name can be.
    pub fn lock(&self, name: impl AsRef<str>) -> Lock {
        self.lock_all([name])
    }

    /// Names several locks to take: all or none, within one wait, and lost as soon as any one is.
    ///
    /// Callers cannot deadlock each other, in whatever order they list the names.
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Lock {
        Lock::new(self.shared.clone(), None, names)
    }

    /// A new owner, for locks that are taken again while they are held.
    pub fn owner(&self) -> Owner {
        Owner::holding(self.shared.clone(), [])
    }

    /// Restarts a ticket's lease, and says how long its lock is now sure to stay held. That is a
    /// little under the lease, or what is left of the maximum hold.
    ///
    /// The error is [`Lost`](crate::ErrorKind::Lost) if the ticket is stale: it ran out, was
    /// released, or is past its maximum hold. Of several names, none is then renewed. It is
    /// [`Invalid`](crate::ErrorKind::Invalid) if the store lacks the ticket's lock, and is of another
    /// kind, namespace or address than the one that issued it. If this fails or is cancelled, the
    /// lock keeps at least the time it had.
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

    /// Ends every hold and every wait of this client and its clones, releases their claims, and waits
    /// for that. Guards and waiters get [`Lost`](crate::ErrorKind::Lost), and new acquisitions are
    /// refused. Tickets keep their locks.
    ///
    /// An error means that some claim is left to expire. If this is cancelled, the releases go on.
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

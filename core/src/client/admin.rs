//! For operators: whether the store answers, who holds a lock, and how to get it back.

use std::time::Duration;

use tokio::time::Instant;

use super::admission::Class;
use super::claims::shut_down;
use super::client::Client;
use super::requests::Answer;
use crate::backend::{Claim, Release, Released};
use crate::name::check_text;
use crate::{ClaimStatus, DistLock, LockStatus, Mode, Name, Result, Token};

/// The first try may only find out that an idle connection was closed.
const HEALTH_TRIES: u64 = 2;

impl Client {
    /// Whether the store answers, and lets this client use its locks.
    ///
    /// It does not ride out an outage: it fails after a second try, and within the client's
    /// [timeout](crate::ClientBuilder::timeout).
    ///
    /// # Errors
    ///
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if the store cannot be reached.
    /// - [`Denied`](crate::ErrorKind::Denied) if it refuses the login or its rights.
    /// - [`Invalid`](crate::ErrorKind::Invalid) after a [`shutdown`](Self::shutdown).
    ///
    /// # Cancel safety
    ///
    /// It is one small request that takes no lock and changes nothing, so it is safe to cancel.
    ///
    /// # Answer a readiness probe
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let status = if locks.health().await.is_ok() { 200 } else { 503 };
    /// assert_eq!(status, 200);
    /// # Ok(()) }
    /// ```
    pub async fn health(&self) -> Result<()> {
        let (requests, until) = (&self.shared.requests, Instant::now() + self.shared.timeout);
        if self.shared.claims.is_closed() {
            return Err(shut_down());
        }
        // A ping needs no rights, and a store need not have one. A release must reach every store.
        let (name, lease) = (Name::new("distlock-health")?, Claim::MAX_WAITING_LEASE);
        let unsent = Claim::new(name, Mode::Exclusive, lease, self.shared.label.clone());
        let probe = Release::new(unsent, Duration::ZERO);
        let request = |_| requests.store.release(&probe);
        let sending = requests.send_at_most(HEALTH_TRIES, Class::Release, lease, until, request);
        sending.await.map(drop)
    }

    /// Who holds a lock and who waits for it. Cancelling this changes nothing.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if the store does not answer within the client's
    /// [timeout](crate::ClientBuilder::timeout). A lock that was never taken is free, and no error.
    ///
    /// # Find who holds a stuck lock
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// # let _hung = locks.lock("deploy").acquire().await?;
    /// for holder in locks.status("deploy").await?.holders {
    ///     println!("{:?} asked for it {:?} ago", holder.label, holder.age);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn status(&self, name: impl AsRef<str>) -> Result<LockStatus> {
        let name = Name::new(name.as_ref())?;
        let status = self
            .ask(|store| store.inspect(&name))
            .await
            .map_err(|error| error.about(&name))?;
        status.value.raised_by(self.shared.token_base)
    }

    /// The locks that are held and whose names start with `prefix`, a page at a time.
    ///
    /// # Show every held order
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// # let _held = locks.lock("order/7").acquire().await?;
    /// let mut listing = locks.list("order/");
    /// while let Some(page) = listing.next_page().await? {
    ///     for lock in page {
    ///         println!("{} has {} waiters", lock.name, lock.waiters.len());
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn list(&self, prefix: impl Into<String>) -> Listing {
        Listing {
            client: self.clone(),
            prefix: prefix.into(),
            cursor: None,
            finished: false,
        }
    }

    /// Removes a lock's holders, or only the one with this token, and returns those it removed.
    ///
    /// The next waiter gets in at once, but the old holder hears only at its next renewal. So use this
    /// when it is known to be dead, or when writes are [fenced](crate::Hold::token). If the store's
    /// answer is lost, a holder that left by itself just then is returned too.
    ///
    /// # Errors
    ///
    /// As for [`status`](Self::status). With no such holder, the result is empty.
    ///
    /// # Cancel safety
    ///
    /// If this fails or is cancelled, it may have removed some of the holders.
    ///
    /// # Evict the holder that you looked at
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// # let _hung = locks.lock("deploy").acquire().await?;
    /// let seen = locks.status("deploy").await?;
    /// if let Some(token) = seen.holders.first().and_then(|holder| holder.token) {
    ///     locks.force_release("deploy", Some(token)).await?;
    /// }
    /// assert!(locks.status("deploy").await?.is_free());
    /// # Ok(()) }
    /// ```
    pub async fn force_release(
        &self,
        name: impl AsRef<str>,
        token: Option<Token>,
    ) -> Result<Vec<ClaimStatus>> {
        let LockStatus { name, holders, .. } = self.status(name).await?;
        let mut removed = Vec::new();
        // Removing by id means that a resent request cannot remove the next holder.
        for holder in holders
            .into_iter()
            .filter(|holder| token.is_none() || holder.token == token)
        {
            let answer = self
                .ask(|store| store.evict(&name, &holder.id))
                .await
                .map_err(|error| error.about(&name))?;
            if answer.value == Released::Removed || answer.resent {
                tracing::info!(lock = %name, claim = ?holder.id, "released by force");
                removed.push(holder);
            }
        }
        Ok(removed)
    }

    /// Settings of the server under which it could lose a held lock, a sentence each. Cancelling
    /// this changes nothing.
    pub async fn warnings(&self) -> Result<Vec<String>> {
        Ok(self.ask(|store| store.warnings()).await?.value)
    }

    /// Sends a request, of this store or another, with this client's timeouts and retries.
    pub(crate) async fn with_retries<T, F: Future<Output = Result<T>>>(
        &self,
        send: impl Fn() -> F,
    ) -> Result<T> {
        Ok(self.ask(|_| send()).await?.value)
    }

    async fn ask<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        send: impl Fn(&'a dyn DistLock) -> F,
    ) -> Result<Answer<T>> {
        let (requests, until) = (&self.shared.requests, Instant::now() + self.shared.timeout);
        let request = |_| send(&*requests.store);
        requests
            .send(Class::Release, Claim::MAX_WAITING_LEASE, until, request)
            .await
    }
}

/// The pages of [`Client::list`].
///
/// It is no snapshot, and the order is the store's. A lock that is held throughout is listed, on
/// some stores more than once.
#[derive(Debug)]
#[must_use = "nothing is listed until next_page is awaited"]
pub struct Listing {
    client: Client,
    prefix: String,
    cursor: Option<String>,
    finished: bool,
}

impl Listing {
    /// Some more locks, or `None` after the last. If this fails or is cancelled, the next call
    /// resumes at the same place.
    pub async fn next_page(&mut self) -> Result<Option<Vec<LockStatus>>> {
        if !self.prefix.is_empty() {
            check_text("prefix", &self.prefix, Name::MAX_BYTES)?;
        }
        while !self.finished {
            let page = self
                .client
                .ask(|store| store.list(&self.prefix, self.cursor.as_deref()))
                .await?
                .value;
            let locks: Vec<_> = page
                .locks
                .into_iter()
                .map(|lock| lock.raised_by(self.client.shared.token_base))
                .collect::<Result<_>>()?;
            (self.finished, self.cursor) = (page.next.is_none(), page.next);
            if !locks.is_empty() {
                return Ok(Some(locks));
            }
        }
        Ok(None)
    }
}

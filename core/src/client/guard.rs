//! Keeps a lock until it is released or dropped.

use std::fmt;
use std::ops::Deref;

use futures_util::future::join_all;

use super::hold::{Hold, PerName};
use super::shared::{ClaimRef, worst_of};
use super::ticket::Ticket;
use super::ticket_requests::TicketRequests;
use crate::{Error, Result};

/// A held lock, from [`Lock::acquire`](crate::Lock::acquire). It derefs to a [`Hold`], which has the
/// fencing token, and says whether the lock has been lost.
///
/// Dropping it releases the lock in the background, from any thread, and never blocks or panics. So
/// bind it to a name such as `_guard`: `let _ = ...` releases the lock at once.
///
/// A guard does not stop your code when its lock is lost. Check between steps, as below, or wait for
/// [`lost`](Hold::lost).
///
/// # Work in steps that must each finish
///
/// ```
/// # use distlock_core::{Client, MemoryStore};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> distlock_core::Result<()> {
/// # let locks = Client::new(MemoryStore::new())?;
/// let guard = locks.lock("migration").acquire().await?;
/// for step in 1..=3 {
///     guard.check()?;
///     println!("step {step}, with token {}", guard.token());
/// }
/// guard.release().await?;
/// # Ok(()) }
/// ```
#[must_use = "the lock is released when its guard is dropped"]
pub struct Guard {
    claims: PerName<ClaimRef>,
    hold: Hold,
    /// Whether a release or a drop leaves the rest of the minimum hold in the store.
    pub(super) keeps_min_hold: bool,
}

impl Guard {
    pub(super) fn new(claims: PerName<ClaimRef>, hold: Hold) -> Self {
        Self {
            claims,
            hold,
            keeps_min_hold: true,
        }
    }

    /// A view of this lock that can be moved to another task. [`Hold`] has an example.
    pub fn hold(&self) -> Hold {
        self.hold.clone()
    }

    /// Gives a [`Hold`], which does not keep the lock. A guard itself cannot be cloned.
    ///
    /// ```compile_fail
    /// #![deny(deprecated)]
    /// fn share(guard: distlock_core::Guard) {
    ///     let _not_a_guard = guard.clone();
    /// }
    /// ```
    #[deprecated(note = "this gives a `Hold`, which does not keep the lock: \
        call `hold()` if that is meant, or share the guard in an `Arc`")]
    #[allow(
        clippy::should_implement_trait,
        reason = "it shadows `Hold::clone` in order to warn"
    )]
    pub fn clone(&self) -> Hold {
        self.hold()
    }

    /// Releases the lock, and waits until the store has done so. Unlike a drop, it says whether the
    /// lock was held to the end.
    ///
    /// # Errors
    ///
    /// - [`Lost`](crate::ErrorKind::Lost) if the lock was lost before this call, so that the work may
    ///   have overlapped another holder's.
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if the store cannot be reached. The release
    ///   goes on in the background.
    ///
    /// One loss cannot be told. If a connection breaks with the release on it, and the next try
    /// finds the lock gone, either the first try or a forced release removed it. That counts as a
    /// success, unless a minimum hold should have kept the lock in the store.
    ///
    /// # Cancel safety
    ///
    /// If this is cancelled, the release goes on in the background.
    ///
    /// # Find out that the work outlasted its lock
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use distlock_core::{Client, ErrorKind, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let guard = locks.lock("report").lease(Duration::from_secs(10)).acquire().await?;
    /// tokio::time::sleep(Duration::from_secs(11)).await;
    /// assert_eq!(guard.release().await.unwrap_err().kind(), ErrorKind::Lost);
    /// # Ok(()) }
    /// ```
    pub async fn release(mut self) -> Result<()> {
        self.end();
        let within = self.hold.shared().timeout;
        if self.claims.len() == 1 {
            return self.claims.remove(0).release(within).await;
        }
        worst_of(join_all(self.claims.drain(..).map(|claim| claim.release(within))).await)
    }

    /// Like [`release`](Self::release), but ignores the [minimum hold](crate::Lock::at_least), so
    /// that work which failed can be tried again at once.
    ///
    /// Of an owner's guards on one lock, the last to go decides whether the minimum hold is kept.
    pub async fn release_now(mut self) -> Result<()> {
        self.keeps_min_hold = false;
        self.release().await
    }

    /// Restarts the [fixed lease](crate::Lock::lease), and gives the lock over to a [`Ticket`]: a line
    /// of text with which any process can renew or release it.
    ///
    /// The lock then stays taken, whatever becomes of this client or process, until the ticket is
    /// [released](crate::Client::release_ticket) or its lease runs out. Its [`Hold`]s are lost.
    ///
    /// # Errors
    ///
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the store has no
    ///   [`tickets`](crate::Limits::tickets).
    /// - [`Invalid`](crate::ErrorKind::Invalid) if the lease is not fixed, if the lock is re-entered,
    ///   or if the store vouches for less than a whole lease.
    ///
    /// # Cancel safety
    ///
    /// If this fails or is cancelled, the guard is released as by [`release_now`](Self::release_now).
    ///
    /// # Hold a lock across the steps of a deploy
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use distlock_core::{Client, MemoryStore, Ticket};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let guard = locks.lock("deploy").lease(Duration::from_secs(1800)).acquire().await?;
    /// let text = guard.into_ticket().await?.to_string();
    ///
    /// // Later, in any process.
    /// let ticket: Ticket = text.parse()?;
    /// locks.renew_ticket(&ticket).await?;
    /// locks.release_ticket(&ticket).await?;
    /// # Ok(()) }
    /// ```
    pub async fn into_ticket(mut self) -> Result<Ticket> {
        self.keeps_min_hold = false;
        let ticket = self.detach().await;
        // Whatever was not detached. If this fails, the watchdog goes on with it.
        _ = self.release().await;
        ticket
    }

    async fn detach(&mut self) -> Result<Ticket> {
        self.check_can_be_ticket()?;
        let shared = self.hold.shared();
        let entries = Vec::from_iter(self.hold.entries().cloned());
        let ticket = TicketRequests::new(shared).issue(&entries).await?;
        // A name may have been lost or re-entered while the store answered.
        self.check_can_be_ticket()?;
        let mut detached = Vec::new();
        for mut claim in std::mem::take(&mut self.claims) {
            match claim.detach() {
                true => detached.push(claim),
                false => self.claims.push(claim),
            }
        }
        let Some(kept) = self.claims.first() else {
            return Ok(ticket);
        };
        let requests = TicketRequests::new(shared);
        join_all(
            detached
                .iter()
                .map(|one| requests.withdraw(&one.entry.claim)),
        )
        .await;
        shared.claims.valid_for(&kept.entry)?;
        Err(reentered().about(kept.entry.claim.name()))
    }

    fn check_can_be_ticket(&self) -> Result<()> {
        if !self.hold.shared().claims.limits().tickets {
            let cause =
                "this store has no tickets; hold the lock in one process that keeps running";
            return Err(Error::unsupported(cause).about(self.name()));
        }
        self.check()?;
        for entry in self.hold.entries() {
            if entry.state().hold_count > 1 {
                return Err(reentered().about(entry.claim.name()));
            }
            if !entry.claim.was_asked_fixed() {
                let cause = "nothing renews a ticket in the background; acquire the lock with a \
                             fixed lease, not a ttl";
                return Err(Error::invalid(cause).about(entry.claim.name()));
            }
        }
        let lease = self.claims[0].entry.claim.lease();
        if self
            .hold
            .entries()
            .any(|entry| entry.claim.lease() != lease)
        {
            let cause = "a ticket has one lease; acquire all its names in one call";
            return Err(Error::invalid(cause).about(self.name()));
        }
        Ok(())
    }

    fn end(&self) {
        self.hold.mark_released();
        if !self.keeps_min_hold {
            self.claims.iter().for_each(ClaimRef::waive_min_hold);
        }
    }
}

fn reentered() -> Error {
    Error::invalid("a re-entered lock cannot become a ticket; release its other guards first")
}

impl Deref for Guard {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.hold
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.end();
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.hold).finish()
    }
}

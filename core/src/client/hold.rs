//! The holder's view of its locks.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{select_all, try_join_all};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::claim_state::{Ending, Event};
use super::claims::Entry;
use super::owner::Owner;
use super::shared::Shared;
use crate::backend::{Claim, StoreIdentity};
use crate::{Error, Result, Token};

/// A view of a held lock: its token, and whether it is still held.
///
/// A [`Guard`](crate::Guard) derefs to one. Clones are cheap, and do not keep the lock.
///
/// Where several names were locked at once, it is held as long as all of them are.
///
/// # Let another task see the lock
///
/// ```
/// # use distlock_core::{Client, MemoryStore};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> distlock_core::Result<()> {
/// # let locks = Client::new(MemoryStore::new())?;
/// let guard = locks.lock("export").acquire().await?;
/// let hold = guard.hold();
/// let helper = tokio::spawn(async move {
///     let why = hold.lost().await;
///     println!("stopping: {why}");
/// });
///
/// guard.release().await?;
/// helper.await.unwrap();
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Hold(Arc<Inner>);

/// An item for each of a guard's names. The usual single one takes no allocation.
pub(super) type PerName<T> = SmallVec<[T; 1]>;

struct Inner {
    shared: Arc<Shared>,
    /// At least one, in the order in which the caller listed the names.
    locks: PerName<(Arc<Entry>, Token)>,
    /// Boxed, since most holds have none.
    owner: OnceLock<Box<Owner>>,
    /// This guard has gone, though its owner may hold on through another.
    released: AtomicBool,
}

impl Hold {
    pub(super) fn new(
        shared: Arc<Shared>,
        owner: Option<Owner>,
        locks: PerName<(Arc<Entry>, Token)>,
    ) -> Self {
        let owner = owner.map(Box::new).map(OnceLock::from).unwrap_or_default();
        Self(Arc::new(Inner {
            shared,
            locks,
            owner,
            released: AtomicBool::new(false),
        }))
    }

    /// The lock's name; of several, the first listed.
    pub fn name(&self) -> &str {
        self.first().claim.name()
    }

    /// The fencing token: a number above that of every earlier holder. Of several locks, it is that of
    /// the first listed.
    ///
    /// A holder can be paused, lose its lock, and write when it wakes. To stop that, have the resource
    /// keep the highest token that it has seen. Raise that before you read, and check it in the same
    /// atomic step as the write:
    ///
    /// ```sql
    /// UPDATE accounts SET fence = :token WHERE id = 7 AND fence < :token;
    /// SELECT balance FROM accounts WHERE id = 7;
    /// UPDATE accounts SET balance = :balance WHERE id = 7 AND fence = :token;
    /// ```
    ///
    /// If the last statement matches no row, a later holder has been there.
    ///
    /// # Tell a stale holder from the next
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let stale = locks.lock("account/7").lease(Duration::from_secs(10)).acquire().await?;
    /// let next = locks.lock("account/7").acquire().await?; // once that lease has run out
    /// assert!(stale.token().get() < next.token().get());
    /// # Ok(()) }
    /// ```
    pub fn token(&self) -> Token {
        self.0.locks[0].1
    }

    /// Each name with its token, in the order listed.
    pub fn tokens(&self) -> impl Iterator<Item = (&str, Token)> {
        self.0
            .locks
            .iter()
            .map(|(entry, token)| (entry.claim.name().as_str(), *token))
    }

    /// The label under which others see this holder.
    pub fn label(&self) -> &str {
        self.first().claim.label()
    }

    /// How many guards its owner has on the lock; of several, on the first listed.
    pub fn hold_count(&self) -> u32 {
        self.first().state().hold_count
    }

    /// Whether the lock is held now. This reads the clock, not the store. Once false, always false.
    pub fn is_held(&self) -> bool {
        self.check().is_ok()
    }

    /// Like [`is_held`](Self::is_held), for use with `?`.
    ///
    /// # Errors
    ///
    /// [`Lost`](crate::ErrorKind::Lost), with the reason, once the lock is lost or released.
    pub fn check(&self) -> Result<()> {
        self.time_left().map(drop)
    }

    /// How long the lock is sure to stay held even if no renewal gets through. Zero once it is lost.
    pub fn valid_for(&self) -> Duration {
        self.time_left().unwrap_or_default()
    }

    /// Why the watchdog's latest renewal failed, if it did. The lock may still be held.
    pub fn renewal_error(&self) -> Option<Error> {
        (self.0.locks.iter()).find_map(|(entry, _)| entry.renewal_error())
    }

    /// Ends when the lock is lost or released, and says why.
    ///
    /// In an outage this fires from the client's own timer, before the store could let the next holder
    /// in. A release by force is noticed only at the next renewal.
    ///
    /// # Cancel safety
    ///
    /// Cancelling this changes nothing, so it can be a branch of `select!` in a loop.
    ///
    /// # Stop work when the lock is lost
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// # let export = || tokio::time::sleep(Duration::from_secs(60));
    /// let guard = locks.lock("export").acquire().await?;
    /// tokio::select! {
    ///     () = export() => guard.release().await?,
    ///     error = guard.lost() => return Err(error),
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn lost(&self) -> Error {
        loop {
            if let Err(error) = self.check() {
                return error;
            }
            self.expiring(Duration::ZERO).await;
        }
    }

    /// Ends when at most `warning` is left of [`valid_for`](Self::valid_for), which is the time to
    /// wind down.
    ///
    /// While renewals succeed, about two thirds of the lease are always left. So with a `warning` of up
    /// to half the lease, this ends only when they fail. Where a store grants less time than the lease,
    /// as ZooKeeper does, keep `warning` below half of that time. A lock that is released by force is
    /// lost without warning.
    ///
    /// # Cancel safety
    ///
    /// Cancelling this changes nothing.
    ///
    /// # Save a checkpoint before the lock ends
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let guard = locks.lock("import").lease(Duration::from_secs(60)).acquire().await?;
    /// guard.expiring(Duration::from_secs(10)).await;
    /// println!("saving, with {:?} left", guard.valid_for());
    /// guard.release().await?;
    /// # Ok(()) }
    /// ```
    pub async fn expiring(&self, warning: Duration) {
        let released = || self.0.released.load(Ordering::SeqCst);
        select_all(
            self.entries()
                .map(|entry| Box::pin(self.0.shared.claims.expiring(entry, warning, released))),
        )
        .await;
    }

    /// Restarts the lease now. This is how a [fixed lease](crate::Lock::lease) is extended.
    ///
    /// # Errors
    ///
    /// [`Lost`](crate::ErrorKind::Lost) if the lock is no longer held, and
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if the store does not answer.
    ///
    /// # Cancel safety
    ///
    /// If this is cancelled, or the store does not answer, the lock keeps the time it had.
    ///
    /// # Keep a lock only while the work makes progress
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// # let import = |_batch| tokio::time::sleep(Duration::from_secs(40));
    /// let guard = locks.lock("import").lease(Duration::from_secs(60)).acquire().await?;
    /// for batch in 0..5 {
    ///     import(batch).await;
    ///     guard.renew().await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn renew(&self) -> Result<()> {
        self.check()?;
        let (shared, until) = (&self.0.shared, Instant::now() + self.0.shared.timeout);
        let renewals = self.entries().map(|entry| {
            shared.claims.apply(entry, Event::LeaseRestarted);
            shared.renew(entry, Duration::ZERO, until)
        });
        try_join_all(renewals).await.map(drop)
    }

    /// The owner of this hold, through which its locks can be taken again.
    ///
    /// # Call code that takes the same lock
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let outer = locks.lock("order/7").acquire().await?;
    /// let inner = outer.owner().lock("order/7").acquire().await?;
    /// assert_eq!(inner.hold_count(), 2);
    /// # Ok(()) }
    /// ```
    pub fn owner(&self) -> Owner {
        let new = || Box::new(Owner::holding(self.0.shared.clone(), self.entries()));
        Owner::clone(self.0.owner.get_or_init(new))
    }

    /// How long the lock is valid just after a renewal. A grant that was announced starts with less.
    pub(super) fn full_validity(&self) -> Duration {
        let each = self.entries().map(|entry| entry.state().full_validity());
        each.min().unwrap_or_default()
    }

    /// Runs the work, and drops it if the lock is lost first.
    pub(super) async fn while_held<F: Future>(&self, work: F) -> Result<F::Output> {
        let (mut work, mut lost) = (pin!(work), pin!(self.lost()));
        poll_fn(|cx| match lost.as_mut().poll(cx) {
            Poll::Ready(error) => Poll::Ready(Err(error)),
            // The clock is read too: after a stall, the work can wake before the timer fires.
            Poll::Pending => self.check().map_or_else(
                |error| Poll::Ready(Err(error)),
                |()| work.as_mut().poll(cx).map(Ok),
            ),
        })
        .await
    }

    /// For authors of backends: each claim with its token as the store has it, without the token base.
    pub fn stored_claims(&self) -> impl Iterator<Item = (&Claim, Token)> {
        let base = self.0.shared.token_base;
        (self.0.locks.iter())
            .map(move |(entry, token)| (&entry.claim, Token::new(token.get() - base)))
    }

    /// For authors of backends: which store granted this hold.
    pub fn store_identity(&self) -> Option<StoreIdentity> {
        self.0.shared.requests.store.identity()
    }

    pub(super) fn mark_released(&self) {
        self.0.released.store(true, Ordering::SeqCst);
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    fn first(&self) -> &Entry {
        &self.0.locks[0].0
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.0.locks.iter().map(|(entry, _)| entry)
    }

    fn time_left(&self) -> Result<Duration> {
        let left = self.entries().try_fold(Duration::MAX, |left, entry| {
            let its = self.0.shared.claims.valid_for(entry)?;
            Ok::<_, Error>(left.min(its.unwrap_or_default()))
        })?;
        if self.0.released.load(Ordering::SeqCst) {
            return Err(self.first().lost(Ending::Released));
        }
        Ok(left)
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold")
            .field("tokens", &self.tokens().collect::<Vec<_>>())
            .field("valid_for", &self.valid_for())
            .finish()
    }
}

//! The trait that a store implements.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::runtime::Handle;

use super::marker::no_markers;
use super::{
    Acquired, Claim, Limits, Marker, Page, Release, Released, Renewal, Renewed, StoreIdentity,
};
use crate::{Error, LockStatus, Name, Result};

/// The most that [`DistLock::inspect_many`] is given.
pub(crate) const NAMES_PER_READ: usize = 250;

/// A store of locks. Implement it to keep locks in a server that distlock does not know. To take
/// locks, use a [`Client`].
///
/// A [claim](Claim) is one request for a lock, with an id that is never reused. A lock is a named
/// first-come, first-served queue of claims, and [`holders`] says which of them hold. The three
/// required methods give a correct exclusive lock. The client does the rest: deadlines, retries, the
/// watchdog, reentrancy and clean-up after cancellation.
///
/// # Errors and cancellation
///
/// Each method is one exchange with the store, and:
///
/// - is **safe to send twice, and late**: it never moves a deadline earlier (but see
///   [`Release::keep_for`]) and never touches another live claim;
/// - may be **cancelled** at any `.await`, which is how the client bounds it in time;
/// - does not resend what may have arrived. It fails as [`Unavailable`], and the client resends;
/// - counts a validity from the start of the call: the claim must live at least that long. A store
///   may give less than the lease asked for, if the validity says so.
///
/// The watchdog starts the renewals that are due together at the same moment, so a [`Batcher`]
/// turns them into few round trips.
///
/// # Write a store
///
/// A map stands in for the server here. What is done under its mutex, a real store must do in one
/// atomic step, and by its own clock. The `distlock-conformance` crate tests the result.
///
/// ```
/// use std::collections::HashMap;
/// use std::sync::{Mutex, MutexGuard};
///
/// use distlock_core::backend::{
///     Acquired, Claim, ClaimId, Grant, Release, Released, Renewal, Renewed, async_trait,
/// };
/// use distlock_core::{Client, DistLock, Name, Result, Token};
/// use tokio::time::Instant;
///
/// #[derive(Default)]
/// struct MapStore(Mutex<Server>);
///
/// #[derive(Default)]
/// struct Server {
///     holders: HashMap<Name, Holder>,
///     last_token: i64,
/// }
///
/// struct Holder {
///     id: ClaimId,
///     token: Token,
///     expires: Instant,
/// }
///
/// impl MapStore {
///     /// The server, without the claims that have expired.
///     fn server(&self) -> MutexGuard<'_, Server> {
///         let mut server = self.0.lock().unwrap();
///         server.holders.retain(|_, holder| holder.expires > Instant::now());
///         server
///     }
/// }
///
/// #[async_trait]
/// impl DistLock for MapStore {
///     async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
///         let Server { holders, last_token } = &mut *self.server();
///         let expires = Instant::now() + claim.lease();
///         let holder = holders.entry(claim.name().clone()).or_insert_with(|| {
///             *last_token += 1;
///             Holder { id: claim.id(), token: Token::new(*last_token), expires }
///         });
///         // A request that is sent twice finds its own claim, and gets the same token.
///         if holder.id != claim.id() {
///             return Ok(Acquired::Busy);
///         }
///         holder.expires = holder.expires.max(expires);
///         Ok(Acquired::Granted(Grant::new(holder.token, claim.lease())))
///     }
///
///     async fn renew(&self, Renewal { claim, token, .. }: &Renewal) -> Result<Renewed> {
///         Ok(match self.server().holders.get_mut(claim.name()) {
///             Some(holder) if holder.id == claim.id() && holder.token == *token => {
///                 holder.expires = holder.expires.max(Instant::now() + claim.lease());
///                 Renewed::ValidFor(claim.lease())
///             }
///             _ => Renewed::Gone,
///         })
///     }
///
///     async fn release(&self, Release { claim, .. }: &Release) -> Result<Released> {
///         let holders = &mut self.server().holders;
///         if holders.get(claim.name()).is_none_or(|holder| holder.id != claim.id()) {
///             return Ok(Released::Gone);
///         }
///         holders.remove(claim.name());
///         Ok(Released::Removed)
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<()> {
/// let locks = Client::new(MapStore::default())?;
/// let guard = locks.lock("report").acquire().await?;
/// assert!(locks.lock("report").try_acquire().await?.is_none());
/// guard.renew().await?;
/// guard.release().await?;
/// # Ok(()) }
/// ```
///
/// # Wrapping a store
///
/// To log, rename, delay or otherwise change another store's requests, implement [`Wrapper`] and not
/// this trait. The defaults here describe a store that can do little: they would hide the inner
/// store's limits and token base, and its connection for the watchdog. An `Arc` or a `Box` of a
/// store is a store.
///
/// [`Wrapper`]: super::Wrapper
/// [`holders`]: super::holders
/// [`Batcher`]: super::Batcher
/// [`Client`]: crate::Client
/// [`Unavailable`]: crate::ErrorKind::Unavailable
#[async_trait]
pub trait DistLock: Send + Sync + 'static {
    /// Adds the claim to its lock's queue unless it is there, and says where it stands.
    ///
    /// A new claim gets its token, its expiry and a hold count of one in one atomic step. One that
    /// would have to wait is added only if it [queues](Claim::queues); a store without queues
    /// answers [`Acquired::Busy`] either way. `Busy` means that there is nothing to release, so a
    /// store that had to add the claim to find out answers [`Acquired::Queued`].
    ///
    /// A claim that is already there keeps its place, token and hold count; this is how waiters
    /// stay alive. New or not, it then lives for [`Claim::granted_lease`] if it holds, and for
    /// [`Claim::waiting_lease`] if it waits. One that was released and stays only for its minimum
    /// hold is left alone, and the answer is `Busy`.
    async fn acquire(&self, claim: &Claim) -> Result<Acquired>;

    /// Extends a holding claim to [`Claim::lease`] from now, and records its hold count.
    ///
    /// The answer is [`Renewed::Gone`] if the claim has expired, was released or has another token.
    /// A renewal never brings a claim back.
    async fn renew(&self, renewal: &Renewal) -> Result<Renewed>;

    /// Removes a claim, holding or waiting, and lets the next in.
    ///
    /// It reaches the store even for a claim that was never sent: that is how the client tells an
    /// outage from a busy lock when a wait ends, and how it checks its [health](crate::Client::health).
    /// So it is [`Denied`](crate::ErrorKind::Denied) if the login may not use the store's locks.
    async fn release(&self, release: &Release) -> Result<Released>;

    /// What this store can do. The default is exclusive locks, granted in no particular order.
    fn limits(&self) -> Limits {
        Limits::default()
    }

    /// The number that the client adds to this store's tokens: see [`Scope::token_base`](super::Scope::token_base).
    fn token_base(&self) -> i64 {
        0
    }

    /// Tells a ticket for another store, which is invalid, from a stale one, which is lost. With
    /// `None`, both are lost.
    fn identity(&self) -> Option<StoreIdentity> {
        None
    }

    /// The same store over connections of its own, for the watchdog's thread.
    ///
    /// That thread runs `runtime`, and makes every call on the handle returned, so connections
    /// opened on first use work while the caller's runtime is blocked or gone. With `None`, the
    /// watchdog calls `self`. This method must not block.
    fn for_watchdog(&self, _runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        None
    }

    /// Makes one cheap round trip that changes nothing, over the connection that would renew `name`.
    ///
    /// The client calls it on the [watchdog's handle](Self::for_watchdog) before it hands out its
    /// first guard, so that no guard depends on a connection that is yet to be made.
    async fn ping(&self, _name: &Name) -> Result<()> {
        Ok(())
    }

    /// Called when a request went unanswered: gives up the present connections, so that the next
    /// request dials afresh. It must not block, and may be called outside any runtime.
    fn reconnect(&self) {}

    /// A lock's live claims.
    async fn inspect(&self, _name: &Name) -> Result<LockStatus> {
        Err(Error::unsupported(
            "this store cannot show who holds a lock",
        ))
    }

    /// Like [`inspect`](Self::inspect) for each of up to 250 different names, in their order. The
    /// client calls it a few times a second for the locks that it watches.
    ///
    /// The default calls `inspect` for all at once. Override it if those calls share no round trip.
    /// An error about one lock goes in that lock's place. A claim's `time_left` may be left out.
    async fn inspect_many(&self, names: &[Name]) -> Result<Vec<Result<LockStatus>>> {
        Ok(join_all(names.iter().map(|name| self.inspect(name))).await)
    }

    /// One page of the locks that have live claims and whose names start with `prefix`.
    ///
    /// `cursor` is `None` at first, then [`Page::next`] of the page before.
    async fn list(&self, _prefix: &str, _cursor: Option<&str>) -> Result<Page> {
        Err(Error::unsupported("this store cannot list its locks"))
    }

    /// Removes the claim that [`inspect`](Self::inspect) showed with this id, whoever made it, and
    /// lets the next in.
    async fn evict(&self, _name: &Name, _claim_id: &str) -> Result<Released> {
        Err(Error::unsupported(
            "this store cannot release a lock by force",
        ))
    }

    /// Settings of the server under which it could lose a held lock, a sentence each.
    async fn warnings(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The marker that a finished [move](crate::moving) has left in this namespace, if any.
    ///
    /// It must see every marker that was added before the call. A store needs this method and the
    /// next two only to take part in moves.
    async fn marker(&self) -> Result<Option<Marker>> {
        Err(no_markers())
    }

    /// Stores the marker with no expiry, unless the namespace has one already.
    async fn add_marker(&self, _marker: Marker) -> Result<()> {
        Err(no_markers())
    }

    /// Removes the namespace's marker, if it has one.
    async fn remove_marker(&self) -> Result<()> {
        Err(no_markers())
    }
}

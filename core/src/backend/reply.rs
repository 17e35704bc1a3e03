//! What a store answers.

use std::fmt;
use std::future::poll_fn;
use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::{LockStatus, Token};

/// The answer to [`acquire`](super::DistLock::acquire).
#[derive(Debug)]
#[non_exhaustive]
pub enum Acquired {
    /// The claim holds the lock.
    Granted(Grant),
    /// The claim waits in the queue.
    Queued(Place),
    /// The claim neither holds nor waits. A client that wants to wait asks again after a back-off.
    Busy,
}

/// The token and validity with which a claim holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// The claim's token.
    pub token: Token,
    /// How long the claim is sure to live, from the start of the call.
    pub validity: Duration,
}

impl Grant {
    /// A grant with these fields.
    pub fn new(token: Token, validity: Duration) -> Self {
        Self { token, validity }
    }
}

/// A place in the queue, and how its claim learns that its turn has come.
///
/// The client sends `acquire` again when it is woken, when `recheck_in` has passed, and in any case
/// after a third of the validity.
#[non_exhaustive]
pub struct Place {
    /// The token that the claim will hold with. Tokens rise along the queue.
    pub token: Token,
    /// How long the claim is sure to live, from the start of the call.
    pub validity: Duration,
    /// When a claim ahead could first expire, for stores that do not announce expiry.
    pub recheck_in: Option<Duration>,
    pub(crate) wake: Option<BoxFuture<'static, Wake>>,
}

impl Place {
    /// A place whose claim polls with a jittered back-off.
    pub fn new(token: Token, validity: Duration) -> Self {
        Self {
            token,
            validity,
            recheck_in: None,
            wake: None,
        }
    }

    /// Sets [`recheck_in`](Self::recheck_in).
    #[must_use]
    pub fn recheck_in(mut self, delay: Duration) -> Self {
        self.recheck_in = Some(delay);
        self
    }

    /// Has the claim sleep until `wake` ends, in place of polling.
    ///
    /// `wake` must notice whatever happens after the store gave this answer, and end with
    /// [`Wake::Recheck`] if it may have missed something. The client drops it only once the next
    /// `acquire` has returned, so a subscription that the two share stays open.
    #[must_use]
    pub fn woken_by(mut self, wake: impl Future<Output = Wake> + Send + 'static) -> Self {
        self.wake = Some(Box::pin(wake));
        self
    }

    /// What was given to [`woken_by`](Self::woken_by), so that a backend's tests can await it.
    pub fn into_wake(self) -> Option<impl Future<Output = Wake> + Send> {
        self.wake
    }

    /// Passes the claim's wake-up through `change`, if it has one. For a store that waits on others.
    pub fn map_wake(&mut self, mut change: impl FnMut(Wake) -> Wake + Send + 'static) {
        if let Some(mut wake) = self.wake.take() {
            // An async block would drop `wake` as it ends, and with it the store's subscription.
            let changed = poll_fn(move |cx| wake.as_mut().poll(cx).map(&mut change));
            self.wake = Some(Box::pin(changed));
        }
    }

    /// Takes out what [`woken_by`](Self::woken_by) put in.
    pub fn take_wake(&mut self) -> Option<BoxFuture<'static, Wake>> {
        self.wake.take()
    }
}

impl fmt::Debug for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Place")
            .field("token", &self.token)
            .field("validity", &self.validity)
            .field("recheck_in", &self.recheck_in)
            .finish_non_exhaustive()
    }
}

/// Why a waiting claim was woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wake {
    /// The claim with this token now holds, with the deadline that it had in the queue. The client
    /// may use the lock without another request.
    Granted(Token),
    /// Something may have changed.
    Recheck,
}

/// The answer to [`renew`](super::DistLock::renew).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Renewed {
    /// The claim is sure to live this long, from the start of the call.
    ValidFor(Duration),
    /// The claim no longer holds.
    Gone,
}

/// The answer to [`release`](super::DistLock::release) and [`evict`](super::DistLock::evict).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Released {
    /// The claim was live until now.
    Removed,
    /// There was no such live claim.
    Gone,
}

/// The answer to [`list`](super::DistLock::list).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// Some locks, or none, even if more follow.
    pub locks: Vec<LockStatus>,
    /// Where the next page starts; `None` after the last.
    pub next: Option<String>,
}

impl Page {
    /// A page with these fields.
    pub fn new(locks: Vec<LockStatus>, next: Option<String>) -> Self {
        Self { locks, next }
    }
}

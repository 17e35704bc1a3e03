//! Released items that newer ones replace.

#![allow(deprecated)]

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{Claim, ClaimId, Poller, Queue, Waiters, Wake, Wakeup};
use crate::Result;

#[doc(hidden)]
#[deprecated = "use Waiters"]
pub type Doorbells = Waiters;

#[doc(hidden)]
#[deprecated = "use Wakeup"]
pub type Doorbell = Wakeup;

#[doc(hidden)]
#[deprecated = "use Poller"]
pub type Lookout<S> = Poller<S>;

impl Waiters {
    #[doc(hidden)]
    #[deprecated = "use register"]
    pub fn install(&self, claim: &Claim) -> Wakeup {
        self.register(claim)
    }

    #[doc(hidden)]
    #[deprecated = "use wake"]
    pub fn ring(&self, id: ClaimId, wake: Wake) {
        self.wake(id, wake);
    }

    #[doc(hidden)]
    #[deprecated = "use wake_all"]
    pub fn ring_all(&self) {
        self.wake_all();
    }

    #[doc(hidden)]
    #[deprecated = "use wake_holders"]
    pub fn ring_holders(&self, queue: &Queue) {
        self.wake_holders(queue);
    }
}

/// A shared connection, opened on first use by one caller at a time.
#[deprecated = "use ManagedConnection"]
pub struct Redial<T>(Mutex<Arc<OnceCell<Arc<T>>>>);

impl<T> Redial<T> {
    /// The present connection, or a new one from `dial`. If cancelled, another caller dials.
    pub async fn get<F: Future<Output = Result<T>>>(
        &self,
        dial: impl FnOnce() -> F,
    ) -> Result<Arc<T>> {
        let cell = self.0.lock().clone();
        cell.get_or_try_init(|| async { dial().await.map(Arc::new) })
            .await
            .cloned()
    }

    /// Gives up the present connection, or the attempt to open one.
    pub fn reset(&self) {
        let given_up = std::mem::take(&mut *self.0.lock());
        drop(given_up);
    }

    /// Gives up a connection that has failed, unless a newer one has taken its place.
    pub fn discard(&self, failed: &Arc<T>) {
        let mut cell = self.0.lock();
        if cell
            .get()
            .is_some_and(|present| Arc::ptr_eq(present, failed))
        {
            *cell = Arc::default();
        }
    }
}

impl<T> Default for Redial<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> fmt::Debug for Redial<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redial")
            .field("connected", &self.0.lock().initialized())
            .finish()
    }
}

//! A shared connection that is opened on first use and can be given up.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::Result;

/// A shared connection, opened on first use by one caller at a time.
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

//! The runtime that owns the servers, whichever test uses them.

use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::OnceCell;

/// Servers outlive the runtime of the test that first used them, and so must the Docker client.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build();
    runtime.expect("the servers' runtime starts")
});

/// Runs work to its end on the servers' own runtime, even if the caller gives up.
///
/// Each case has a runtime that ends with it, so start and stop every [`Node`](super::Node) here.
pub async fn in_background<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    RUNTIME.spawn(work).await?
}

/// Servers that start on first use, from any thread or runtime, and go when this is dropped.
pub struct OnDemand<T: Send + Sync + 'static> {
    /// A failed start is kept too, so that a hundred cases do not each wait for it again.
    started: Arc<OnceCell<Result<Arc<T>>>>,
}

impl<T: Send + Sync + 'static> OnDemand<T> {
    /// The servers. The first call runs `start` [in the background](in_background).
    pub async fn get(
        &self,
        start: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Arc<T>> {
        let started = self.started.clone();
        in_background(async move {
            let start = || async { start.await.map(Arc::new) };
            match started.get_or_init(start).await {
                Ok(servers) => Ok(servers.clone()),
                Err(cause) => Err(anyhow!("{cause:#}")),
            }
        })
        .await
    }
}

impl<T: Send + Sync + 'static> Default for OnDemand<T> {
    fn default() -> Self {
        let started = Arc::default();
        Self { started }
    }
}

impl<T: Send + Sync + 'static> Drop for OnDemand<T> {
    fn drop(&mut self) {
        // Dropping a container blocks, and needs a runtime.
        if self.started.initialized() {
            let started = std::mem::take(&mut self.started);
            RUNTIME.spawn_blocking(move || drop(started));
        }
    }
}

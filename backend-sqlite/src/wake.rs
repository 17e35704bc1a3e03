//! How waiters learn of other processes' releases. Those of their own client wake them directly.

use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{Queue, QueueReader, async_trait};
use distlock_core::{Error, Name, Result, Token};
use sqlx::SqliteConnection;
use sqlx::sqlite::SqliteConnectOptions;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use crate::connection::OpenFile;
use crate::error::Failure;
use crate::layout::{self, HEAD};

/// Reads one namespace, on a connection that neither waits for writers nor delays them.
#[derive(Clone)]
pub(crate) struct Reader {
    options: SqliteConnectOptions,
    pub(crate) namespace: Arc<str>,
    file: Arc<Mutex<Option<OpenFile>>>,
}

impl Reader {
    pub(crate) fn new(options: SqliteConnectOptions, namespace: Arc<str>) -> Self {
        Self {
            // Only the writer can make a new file ready.
            options: options.create_if_missing(false),
            namespace,
            file: Arc::default(),
        }
    }

    /// The queues of those locks that have rows, by name.
    pub(crate) async fn queues(&self, names: &[Name]) -> Result<Vec<(Name, Result<Queue>)>> {
        let mut connection = self.connection().await?;
        let locks = layout::load(&mut connection, &self.namespace, names, usize::MAX, &[]).await;
        let now = layout::now();
        let locks = locks.map_err(|failure| self.explain(failure))?;
        let queue = |(name, rows): (_, Result<_>)| (name, rows.map(|it| Queue::new(it, now)));
        Ok(locks.into_iter().map(queue).collect())
    }

    async fn heads(&self, names: &[Name]) -> Result<Vec<Queue>, Failure> {
        let (mut connection, namespace) = (self.connection().await?, &self.namespace);
        let mut locks = layout::load(&mut connection, namespace, names, HEAD, &[]).await?;
        layout::extend_heads(&mut connection, namespace, &mut locks, &[], layout::now()).await?;
        let now = layout::now();
        Ok(locks
            .into_values()
            .flatten()
            .map(|rows| Queue::new(rows, now))
            .collect())
    }

    pub(crate) async fn names(
        &self,
        prefix: &str,
        after: &str,
        limit: u16,
    ) -> Result<Vec<Option<Name>>> {
        let mut connection = self.connection().await?;
        let names = layout::names(&mut connection, &self.namespace, prefix, after, limit).await;
        names.map_err(|failure| self.explain(failure))
    }

    pub(crate) async fn connection(&self) -> Result<MappedMutexGuard<'_, SqliteConnection>> {
        let mut kept = self.file.lock().await;
        if let Some(stale) = kept.take_if(|file| file.is_stale(&self.options)) {
            stale.close_stale().await;
        }
        let file = match kept.take() {
            Some(file) => file,
            None => (OpenFile::open(&self.options).await).map_err(|why| self.explain(why))?,
        };
        Ok(MutexGuard::map(kept, |kept| {
            &mut kept.insert(file).connection
        }))
    }

    /// Never waits for a read, whose caller's runtime may be blocked.
    pub(crate) async fn close_if_stale(&self) {
        if let Ok(mut kept) = self.file.try_lock()
            && let Some(stale) = kept.take_if(|file| file.is_stale(&self.options))
        {
            stale.close_stale().await;
        }
    }

    pub(crate) fn explain(&self, failure: Failure) -> Error {
        failure.at(self.options.get_filename())
    }
}

#[async_trait]
impl QueueReader for Reader {
    const BUSY_PAUSE: Duration = Duration::from_millis(1);
    const IDLE_PAUSE: Duration = Duration::from_millis(40);
    const FAR_PAUSE: Duration = Duration::from_millis(750);
    const NEAR_TURNS: f64 = (HEAD - 1) as f64;

    async fn look(&self, names: Vec<Name>) -> Result<Vec<Queue>> {
        (self.heads(&names).await).map_err(|failure| self.explain(failure))
    }

    async fn turns_ahead(&self, name: &Name, token: Token) -> Result<f64> {
        let mut connection = self.connection().await?;
        let turns = layout::turns_ahead(&mut connection, &self.namespace, name, token).await;
        turns.map_err(|failure| self.explain(failure))
    }
}

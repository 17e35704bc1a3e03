//! The two connections to the file: one writes, one reads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::{Error, Result};
use sqlx::sqlite::{SqliteConnectOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, SqliteConnection};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, MutexGuard, OnceCell, oneshot};

use crate::error::{Failure, from_io};
use crate::layout;

/// How long to wait for another process to finish writing.
const PATIENCE: Duration = Duration::from_millis(4500);

/// SQLite's own waiting backs off to 100 ms, which starves whoever has waited longest. So it gets
/// only this long at a time.
const BUSY_TIMEOUT: Duration = Duration::from_millis(3);

/// Work to do on the writing connection. It is started again if the file was busy.
pub(crate) trait Write: Send + Sync + 'static {
    type Output: Send;

    async fn run(&self, connection: &mut SqliteConnection) -> Result<Self::Output, Failure>;
}

/// The file, and this client's connections to it.
#[derive(Debug)]
pub(crate) struct Database {
    options: SqliteConnectOptions,
    writer: Mutex<Option<SqliteConnection>>,
    reader: OnceCell<Mutex<SqliteConnection>>,
}

impl Database {
    pub(crate) async fn open(options: SqliteConnectOptions) -> Result<Arc<Self>> {
        // Connections opened later must find the same file after a change of directory.
        let given = options.get_filename();
        let path = std::path::absolute(given).map_err(|why| from_io(why, given))?;
        let options = options
            .filename(path)
            .shared_cache(false)
            .synchronous(SqliteSynchronous::Full)
            .pragma("fullfsync", "ON")
            .busy_timeout(BUSY_TIMEOUT)
            .disable_statement_logging();
        let database = Arc::new(Self {
            options,
            writer: Mutex::default(),
            reader: OnceCell::new(),
        });
        database.write(layout::Install).await?;
        Ok(database)
    }

    /// Runs `work` on a blocking thread. On the caller's runtime, a task that blocked in the
    /// middle of the transaction would keep every other process out of the file.
    pub(crate) async fn write<W: Write>(self: &Arc<Self>, work: W) -> Result<W::Output> {
        let (reply_to, reply) = oneshot::channel();
        let (database, runtime) = (self.clone(), Handle::current());
        let deadline = Instant::now() + PATIENCE;
        tokio::task::spawn_blocking(move || {
            let mut slot = database.writer.blocking_lock();
            while !reply_to.is_closed() {
                match runtime.block_on(database.try_write(&mut slot, &work)) {
                    Err(failure) if failure.is_busy() && Instant::now() < deadline => {
                        std::thread::sleep(Duration::from_millis(1));
                    }
                    outcome => {
                        _ = reply_to.send(outcome);
                        return;
                    }
                }
            }
        });
        let outcome = (reply.await).map_err(|_| Error::unavailable("the runtime shut down"))?;
        outcome.map_err(|failure| self.explain(failure))
    }

    async fn try_write<W: Write>(
        &self,
        slot: &mut Option<SqliteConnection>,
        work: &W,
    ) -> Result<W::Output, Failure> {
        let mut connection = match slot.take() {
            Some(connection) => connection,
            None => self.options.connect().await?,
        };
        let outcome = work.run(&mut connection).await;
        // Any other failure closes the connection, which rolls back what it had begun.
        if outcome.as_ref().err().is_none_or(Failure::is_busy) {
            *slot = Some(connection);
        }
        outcome
    }

    /// The reading connection, which neither waits for writers nor delays them.
    pub(crate) async fn reader(&self) -> Result<MutexGuard<'_, SqliteConnection>> {
        let options = self.options.clone().busy_timeout(PATIENCE);
        let open = || async { options.connect().await.map(Mutex::new) };
        match self.reader.get_or_try_init(open).await {
            Ok(reader) => Ok(reader.lock().await),
            Err(error) => Err(self.explain(error.into())),
        }
    }

    pub(crate) fn explain(&self, failure: Failure) -> Error {
        failure.at(self.options.get_filename())
    }
}

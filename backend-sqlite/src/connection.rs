//! The file, and a connection that takes turns with other processes to write to it.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::{Error, Result};
use sqlx::sqlite::{SqliteConnectOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, Executor, SqliteConnection};

use crate::error::{Failure, from_io};
use crate::files::{Identity, Paths};
use crate::layout;

/// How often an idle client looks whether its files are still there. Until it closes those that
/// are not, it can keep other clients out.
pub(crate) const CHECK_FILES_EVERY: Duration = Duration::from_secs(1);

/// Sets what the locks depend on.
pub(crate) fn configure(options: SqliteConnectOptions) -> Result<SqliteConnectOptions> {
    // Connections opened later must find the same file after a change of directory.
    let given = options.get_filename();
    let path = std::path::absolute(given).map_err(|why| from_io(why, given))?;
    Ok(options
        .filename(path)
        .shared_cache(false)
        .synchronous(SqliteSynchronous::Full)
        .pragma("fullfsync", "ON")
        // In KiB. The system caches the file too, and another connection's write empties this cache.
        .pragma("cache_size", "-256")
        // Each size of batch is a statement of its own, and the large ones are rarely used twice.
        .statement_cache_capacity(16)
        .busy_timeout(Duration::from_millis(500))
        .disable_statement_logging())
}

/// A connection, and the files that it opened.
pub(crate) struct OpenFile {
    pub(crate) connection: SqliteConnection,
    paths: Paths,
    identity: Arc<Identity>,
}

impl OpenFile {
    pub(crate) async fn open(options: &SqliteConnectOptions) -> Result<Self, Failure> {
        let given = options.get_filename();
        let paths = Paths::resolve(given);
        paths.require_one_path()?;
        // Even a user who may only read would create these, as their own, and shut the others out.
        if !paths.with_suffix("-shm").exists() {
            paths.require_rights()?;
        }
        let deadline = Instant::now() + 2 * CHECK_FILES_EVERY;
        while Identity::read(given, &paths).overlaps_stale_connection() {
            if Instant::now() > deadline {
                return Err(Failure::Refused(Error::unavailable(format!(
                    "{given:?} or its -wal or -shm file was deleted, and is still in use"
                ))));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(Self {
            connection: options.connect().await?,
            identity: Identity::read(given, &paths).register(),
            paths,
        })
    }

    /// True once one of its files is deleted or replaced. SQLite would go on using it, alone.
    pub(crate) fn is_stale(&self, options: &SqliteConnectOptions) -> bool {
        Identity::read(options.get_filename(), &self.paths) != *self.identity
    }

    /// Waits until SQLite has let go of the files, which a drop does not.
    pub(crate) async fn close_stale(self) {
        // The last connection to close copies its log into the database and deletes the log at the
        // path. That would undo what others have granted since, and their rivals would never hear.
        // A read-only connection cannot do it, so one is kept open to be the last.
        let mut last = None;
        if self.identity.has_other_log(&self.paths) {
            let options = SqliteConnectOptions::new().filename(self.paths.with_suffix(""));
            last = options.read_only(true).connect().await.ok();
        }
        if let Some(last) = &mut last {
            // Even a read that fails leaves it with a shared lock.
            _ = last.execute("SELECT 1 FROM sqlite_schema").await;
        }
        for connection in [Some(self.connection), last].into_iter().flatten() {
            _ = connection.close().await;
        }
    }
}

/// A connection for writing. Dropping it rolls back whatever it has begun.
pub(crate) struct Session {
    pub(crate) file: OpenFile,
    /// SQLite's writers poll for their turn, and one can starve for seconds. On this file's lock
    /// they queue in the kernel instead. It is only for order: SQLite's own locks still exclude.
    turn: File,
}

impl Session {
    /// Opens the file, and makes it ready for locks unless it is.
    pub(crate) async fn open(options: &SqliteConnectOptions) -> Result<Self, Failure> {
        let given = options.get_filename();
        let paths = Paths::resolve(given);
        if paths.has_orphaned_index() {
            remove_orphaned_index(&paths)?;
        }
        let file = OpenFile::open(options).await?;
        let turn = open_turn(&paths)?;
        let mut session = Self { file, turn };
        // Checked out of turn, so that connecting does not time out behind a crowd of writers.
        if !layout::is_installed(&mut session.file.connection).await? {
            session.in_turn(layout::install).await?;
        }
        // A new database has had no log until now.
        session.file.identity = Identity::read(given, &paths).register();
        Ok(session)
    }

    /// Blocks the thread until other processes have had their turn, then does `work`.
    pub(crate) async fn in_turn<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut SqliteConnection) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.turn.lock().map_err(sqlx::Error::Io)?;
        let outcome = work(&mut self.file.connection).await;
        self.turn.unlock().map_err(sqlx::Error::Io)?;
        outcome
    }
}

/// SQLite discards the log of a deleted database, but would trust its index while others have it open.
fn remove_orphaned_index(paths: &Paths) -> Result<(), Failure> {
    // A new index is made in turn too, so this cannot remove one.
    let turn = open_turn(paths)?;
    turn.lock().map_err(sqlx::Error::Io)?;
    if paths.has_orphaned_index() {
        let index = paths.with_suffix("-shm");
        std::fs::remove_file(&index).map_err(|why| from_io(why, &index))?;
    }
    Ok(turn.unlock().map_err(sqlx::Error::Io)?)
}

/// Read-only, so that it works whichever user created the file.
fn open_turn(paths: &Paths) -> Result<File> {
    let path = paths.with_suffix("-turn");
    let opened = match File::create_new(&path) {
        Err(why) if why.kind() == io::ErrorKind::AlreadyExists => File::open(&path),
        created => created,
    };
    opened.map_err(|why| from_io(why, &path))
}

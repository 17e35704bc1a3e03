//! The file, and a connection that takes turns with other processes to write to it.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use distlock_core::Result;
use sqlx::sqlite::{SqliteConnectOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, SqliteConnection};

use crate::error::{Failure, from_io};
use crate::files::Paths;
use crate::layout;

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
        .busy_timeout(Duration::from_millis(500))
        .disable_statement_logging())
}

/// A connection, and the file that it opened.
pub(crate) struct OpenFile {
    pub(crate) connection: SqliteConnection,
    identity: Option<(u64, u64)>,
}

impl OpenFile {
    pub(crate) async fn open(options: &SqliteConnectOptions) -> Result<Self, Failure> {
        Paths::resolve(options.get_filename()).require_one_path()?;
        Ok(Self {
            connection: options.connect().await?,
            identity: identity(options),
        })
    }

    /// False once the file is deleted or replaced. SQLite would go on using it, alone.
    pub(crate) fn is_at_its_path(&self, options: &SqliteConnectOptions) -> bool {
        identity(options) == self.identity
    }
}

#[cfg(unix)]
fn identity(options: &SqliteConnectOptions) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;

    let file = options.get_filename().metadata().ok()?;
    Some((file.dev(), file.ino()))
}

/// Elsewhere, an open file cannot be deleted.
#[cfg(not(unix))]
fn identity(_: &SqliteConnectOptions) -> Option<(u64, u64)> {
    None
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
        let file = OpenFile::open(options).await?;
        let path = Paths::resolve(options.get_filename()).with_suffix("-turn");
        let turn = open_for_locking(&path).map_err(|why| from_io(why, &path))?;
        let mut session = Self { file, turn };
        session.in_turn(layout::install).await?;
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

/// Read-only, so that it works whichever user created the file.
fn open_for_locking(path: &Path) -> io::Result<File> {
    match File::create_new(path) {
        Err(why) if why.kind() == io::ErrorKind::AlreadyExists => File::open(path),
        created => created,
    }
}

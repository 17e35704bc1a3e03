//! Connections, and the packets that travel over them.

use std::fmt::{Display, Write};
use std::time::Duration;

use distlock_core::{Error, Result};
use futures_util::TryStreamExt;
use sqlx::mysql::{MySqlConnectOptions, MySqlRow};
use sqlx::{AssertSqlSafe, ConnectOptions, Either, Executor, MySqlConnection, Row};

use crate::error::{from_driver, is_missing_table};
use crate::layout::{SCHEMA, VERSION};

const CONNECT_TIMEOUT: Duration = Duration::from_millis(4500);

/// Pins every server default that could change what our statements do.
const SESSION: &str = "SET SESSION sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION',
        autocommit = 1, completion_type = 'NO_CHAIN', innodb_lock_wait_timeout = 1,
        sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = 18446744073709551615;
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED, READ WRITE";

/// An assignment for `SET`, which fails and so ends its packet if the server is read-only.
///
/// `read_only` does not stop a privileged account, and outside stored programs MySQL has no
/// conditional `SIGNAL`. Otherwise it sets what [`SESSION`] does. MariaDB 12 gives a word, not 0.
pub(crate) const REQUIRE_WRITABLE: &str =
    "sql_big_selects = IF(CONCAT(@@global.read_only) IN ('0', 'OFF'), 'ON', 'read_only')";

const READ_VERSION: &str = "SELECT MAX(version) FROM distlock_layout";
const FIND_TABLES: &str = "SELECT 1 FROM distlock_claims, distlock_tokens LIMIT 0";

/// How to reach the server. It has no `Debug`, because the driver's would show the password.
pub(crate) struct Server(MySqlConnectOptions);

impl Server {
    pub(crate) fn new(options: MySqlConnectOptions) -> Self {
        // An update that matches a row must count, even if it changes nothing.
        Self(options.found_rows(true).disable_statement_logging())
    }

    /// The server and the database, without the login.
    pub(crate) fn address(&self) -> String {
        let database = self.0.get_database().unwrap_or_default();
        match self.0.get_socket() {
            Some(socket) => format!("{}/{database}", socket.display()),
            None => format!("{}:{}/{database}", self.0.get_host(), self.0.get_port()),
        }
    }

    /// A new connection, to a database whose tables are ready.
    pub(crate) async fn dial(&self) -> Result<MySqlConnection> {
        let (connection, version) = tokio::time::timeout(CONNECT_TIMEOUT, self.open())
            .await
            .map_err(|_| Error::unavailable("MySQL did not answer in time"))?
            .map_err(from_driver)?;
        if version > VERSION {
            return Err(Error::unsupported(format!(
                "the tables have layout version {version}, and this client knows only {VERSION}: \
                 upgrade distlock"
            )));
        }
        Ok(connection)
    }

    async fn open(&self) -> sqlx::Result<(MySqlConnection, i64)> {
        let mut connection = self.0.connect().await?;
        let greeting = format!("{SESSION}; SET {REQUIRE_WRITABLE}; {READ_VERSION}; {FIND_TABLES}");
        if let Some(version) = read_version(&mut connection, greeting).await? {
            return Ok((connection, version));
        }
        let version = read_version(&mut connection, READ_VERSION.into()).await?;
        if version <= Some(VERSION) {
            connection.execute(SCHEMA).await?;
        }
        Ok((connection, version.unwrap_or(VERSION)))
    }
}

/// `None` if it is not there, or any table in `sql` is missing.
async fn read_version(connection: &mut MySqlConnection, sql: String) -> sqlx::Result<Option<i64>> {
    match connection.fetch_all(AssertSqlSafe(sql)).await {
        Ok(rows) => (rows.first()).map_or(Ok(None), |row| row.try_get_unchecked(0)),
        Err(error) if is_missing_table(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Statements that go to the server together. It runs them in order, and stops at an error.
#[derive(Default)]
pub(crate) struct Packet {
    sql: String,
    statements: usize,
}

/// Where in a packet's outcomes to find that of one statement.
pub(crate) type Position = usize;

/// What one statement did.
pub(crate) struct Outcome {
    pub(crate) rows_matched: u64,
    pub(crate) rows: Vec<MySqlRow>,
}

impl Packet {
    /// Adds a statement. Any text from outside must be in it as [`Hex`](crate::layout::Hex).
    pub(crate) fn push(&mut self, statement: impl Display) -> Position {
        _ = write!(self.sql, "{statement};");
        self.statements += 1;
        self.statements - 1
    }

    /// One round trip. After an error, a transaction may be left open.
    pub(crate) async fn send(self, connection: &mut MySqlConnection) -> sqlx::Result<Vec<Outcome>> {
        let mut outcomes = Vec::with_capacity(self.statements);
        if self.statements == 0 {
            return Ok(outcomes);
        }
        let mut rows = Vec::new();
        let mut results = connection.fetch_many(AssertSqlSafe(self.sql));
        while let Some(result) = results.try_next().await? {
            match result {
                Either::Right(row) => rows.push(row),
                Either::Left(end) => outcomes.push(Outcome {
                    rows_matched: end.rows_affected(),
                    rows: std::mem::take(&mut rows),
                }),
            }
        }
        if outcomes.len() != self.statements {
            let problem = "the server did not answer each statement of a packet";
            return Err(sqlx::Error::Protocol(problem.into()));
        }
        Ok(outcomes)
    }
}

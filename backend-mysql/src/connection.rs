//! Dialling, and the packets that travel over a connection.

use std::fmt::{Display, Write};
use std::io;

use distlock_core::backend::sql::{TlsCache, check_layout_version};
use distlock_core::backend::{Credentials, Dialer, TlsOptions, async_trait};
use distlock_core::{Error, Result};
use futures_util::{FutureExt, TryStreamExt};
use parking_lot::Mutex;
use sqlx::mysql::{MySqlConnectOptions, MySqlRow, MySqlSslMode};
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection as _, Either, Executor, MySqlConnection, Row,
};
use tokio::runtime::Handle;

use crate::error::{from_driver, is_contention, is_missing_table, vitess};
use crate::layout::{SCHEMA, VERSION};
use crate::named_locks::NamedLocks;

/// Pins every server default that could change what our statements do. The wait for a table is
/// long enough for another client to create it, and shorter than a dial may take.
const SESSION: &str = "SET SESSION sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION',
        autocommit = 1, completion_type = 'NO_CHAIN',
        innodb_lock_wait_timeout = 1, lock_wait_timeout = 4,
        sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = 18446744073709551615;
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED, READ WRITE";

/// The server keeps a connection that waits for a table, even after the client has closed it.
const SHORT_TABLE_WAIT: &str = "SET SESSION lock_wait_timeout = 1";

/// An assignment for `SET`, which fails and so ends its packet if the server is read-only.
///
/// `read_only` does not stop a privileged account, and outside stored programs MySQL has no
/// conditional `SIGNAL`. Otherwise it sets what [`SESSION`] does. MariaDB 12 gives a word, not 0.
pub(crate) const REQUIRE_WRITABLE: &str =
    "sql_big_selects = IF(CONCAT(@@global.read_only) IN ('0', 'OFF'), 'ON', 'read_only')";

const READ_VERSIONS: &str = "SELECT MAX(version), @@version FROM distlock_layout";
const FIND_TABLES: &str = "SELECT 1 FROM distlock_claims, distlock_tokens LIMIT 0";

/// It has no `Debug`, because the driver's would show the password.
pub(crate) struct MySqlDialer {
    options: MySqlConnectOptions,
    tls: Option<TlsOptions>,
    tls_cache: TlsCache<MySqlConnectOptions>,
}

impl MySqlDialer {
    pub(crate) fn new(options: MySqlConnectOptions, tls: Option<TlsOptions>) -> Self {
        // An update that matches a row must count, even if it changes nothing.
        let options = options.found_rows(true).disable_statement_logging();
        Self {
            options,
            tls,
            tls_cache: TlsCache::default(),
        }
    }

    /// The server and the database, without the login.
    pub(crate) fn address(&self) -> String {
        let options = &self.options;
        let database = options.get_database().unwrap_or_default();
        match options.get_socket() {
            Some(socket) => format!("{}/{database}", socket.display()),
            None => format!("{}:{}/{database}", options.get_host(), options.get_port()),
        }
    }

    pub(crate) fn ssl_mode(&self) -> MySqlSslMode {
        self.options.get_ssl_mode()
    }

    /// The options, with the certificate files as they are now.
    fn current_options(&self) -> Result<MySqlConnectOptions> {
        let Some(tls) = &self.tls else {
            // Setting the mode makes the driver read its own files again.
            return Ok(self.options.clone().ssl_mode(self.ssl_mode()));
        };
        self.tls_cache.get(tls, |files| {
            let mut options = self.options.clone();
            if let Some(ca) = &files.ca {
                options = options.ssl_ca_from_pem(ca.clone().into());
            }
            if let Some((cert, key)) = &files.cert_and_key {
                options = options.ssl_client_cert_from_pem(cert);
                options = options.ssl_client_key_from_pem(key);
            }
            options
        })
    }
}

#[async_trait]
impl Dialer for MySqlDialer {
    type Connection = Connection;

    fn server(&self) -> String {
        format!("MySQL at {}", self.address())
    }

    async fn dial(&self, credentials: Credentials) -> Result<Connection> {
        let mut options = self.current_options()?;
        if let Some(user) = credentials.user() {
            options = options.username(user);
        }
        if let Some(password) = credentials.expose_password() {
            options = options.password(password);
        }
        let connection = Connection {
            driver: Mutex::new(Some(options.connect().await.map_err(from_driver)?)),
            named_locks: Mutex::default(),
            runtime: Handle::current(),
        };
        let set_up = format!(
            "{SESSION}; SET {REQUIRE_WRITABLE}; {READ_VERSIONS}; {FIND_TABLES}; {SHORT_TABLE_WAIT}"
        );
        if !connection.finds_layout(&set_up).await? {
            // A newer layout may lack one of our tables, and must be refused as it is.
            connection.finds_layout(READ_VERSIONS).await?;
            let create = format!("{SCHEMA} {READ_VERSIONS}; {SHORT_TABLE_WAIT}");
            connection.finds_layout(&create).await?;
        }
        Ok(connection)
    }

    /// A new connection would wait for the same locks.
    fn is_broken_by(&self, error: &Error) -> bool {
        !is_contention(error)
    }
}

/// A connection to a database whose tables are ready. It carries one packet at a time.
pub(crate) struct Connection {
    /// Empty while in use, and for good once an exchange has been cut.
    driver: Mutex<Option<MySqlConnection>>,
    pub(crate) named_locks: Mutex<NamedLocks>,
    /// The runtime that drives its socket.
    pub(crate) runtime: Handle,
}

/// What one statement did.
pub(crate) struct Outcome {
    pub(crate) rows_matched: u64,
    pub(crate) rows: Vec<MySqlRow>,
}

impl Connection {
    /// One round trip. After an error, a transaction may be left open.
    pub(crate) async fn run(&self, sql: impl Into<String>) -> sqlx::Result<Vec<Outcome>> {
        let driver = self.driver.lock().take();
        let mut driver = driver.ok_or(io::Error::from(io::ErrorKind::NotConnected))?;
        let (mut outcomes, mut rows) = (Vec::new(), Vec::new());
        let results = driver.fetch_many(AssertSqlSafe(sql.into()));
        let ended = results.try_for_each(|result| {
            match result {
                Either::Right(row) => rows.push(row),
                Either::Left(end) => outcomes.push(Outcome {
                    rows_matched: end.rows_affected(),
                    rows: std::mem::take(&mut rows),
                }),
            }
            std::future::ready(Ok(()))
        });
        let ended = ended.await;
        if matches!(ended, Ok(()) | Err(sqlx::Error::Database(_))) {
            *self.driver.lock() = Some(driver);
        }
        ended.map(|()| outcomes)
    }

    pub(crate) async fn send(&self, packet: Packet) -> Result<Vec<Outcome>> {
        if packet.statements == 0 {
            return Ok(Vec::new());
        }
        let outcomes = self.run(packet.sql).await.map_err(from_driver)?;
        if outcomes.len() != packet.statements {
            return Err(Error::unavailable(
                "it did not answer each statement of a packet; a proxy must allow several in one",
            ));
        }
        Ok(outcomes)
    }

    /// Runs statements with [`READ_VERSIONS`] among them. False if a table or the version is missing.
    async fn finds_layout(&self, sql: &str) -> Result<bool> {
        let outcomes = match self.run(sql).await {
            Err(error) if is_missing_table(&error) => return Ok(false),
            outcomes => outcomes.map_err(from_driver)?,
        };
        let Some(row) = outcomes.iter().find_map(|outcome| outcome.rows.first()) else {
            return Ok(false);
        };
        let server: &str = row.try_get_unchecked(1).map_err(from_driver)?;
        if server.contains("Vitess") || server.contains("PlanetScale") {
            return Err(vitess());
        }
        match row.try_get_unchecked(0).map_err(from_driver)? {
            Some(version) => check_layout_version(version, VERSION).map(|()| true),
            None => Ok(false),
        }
    }
}

impl Drop for Connection {
    /// Without `COM_QUIT` the server counts an aborted client. An idle socket takes it at once.
    fn drop(&mut self) {
        if let Some(driver) = self.driver.get_mut().take() {
            _ = driver.close().now_or_never();
        }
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

impl Packet {
    /// Adds a statement. Any text from outside must be in it as [`Hex`](crate::layout::Hex).
    pub(crate) fn push(&mut self, statement: impl Display) -> Position {
        _ = write!(self.sql, "{statement};");
        self.statements += 1;
        self.statements - 1
    }

    pub(crate) fn extend(&mut self, statements: impl IntoIterator<Item = String>) {
        for statement in statements {
            self.push(statement);
        }
    }
}

//! Finds the primary, logs in, makes sure of the tables, and runs transactions.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use distlock_core::backend::sql::{self, TlsCache};
use distlock_core::backend::{Certificates, Credentials, Dialer, TlsOptions, async_trait};
use distlock_core::{Error, ErrorKind, Result};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use sqlx::postgres::{PgConnectOptions, PgRow, PgSslMode};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection as _, Either, Executor, PgConnection};
use tokio::time::timeout;

use crate::error::{from_driver, is_missing_layout, not_understood, read_only, standby};
use crate::layout::{DDL, Prepared, Schema, VERSION, column};

/// How long each of several servers has to answer before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(200);

/// Whether the server is a standby, the session read-only, and the connection direct. A pooler
/// passes start-up parameters on with `SET` or not at all, so only on a direct connection is their
/// source `client`.
const DESCRIBE_SESSION: &str = "SELECT pg_is_in_recovery(), \
    current_setting('transaction_read_only')::boolean, \
    (SELECT bool_and(source = 'client') FROM pg_settings \
     WHERE name IN ('application_name', 'DateStyle'))";

const READ_VERSION: &str = "SELECT max(version) FROM distlock_layout";
const FIND_OTHER_OBJECTS: &str = "SELECT 'distlock_write'::regproc, 'distlock_read'::regproc, \
    'distlock_acquire'::regproc, 'distlock_release'::regproc, 'distlock_admit'::regproc \
    FROM distlock_claims, distlock_tokens, distlock_markers LIMIT 0";

/// `IF NOT EXISTS` fails if two sessions race. The key is `distlock` in ASCII.
const ONE_CREATOR_AT_A_TIME: &str = "SET LOCAL lock_timeout = '4s'; \
    SET LOCAL synchronous_commit = on; SET LOCAL client_min_messages = warning; \
    SELECT pg_advisory_xact_lock(x'646973746c6f636b'::bigint)";

/// It has no `Debug`, because the driver's would show the password.
pub(crate) struct PostgresDialer {
    servers: Vec<PgConnectOptions>,
    tls: Option<TlsOptions>,
    tls_cache: TlsCache<Vec<PgConnectOptions>>,
    pub(crate) schema: Schema,
    /// Which server a dial tries first.
    preferred: Arc<AtomicUsize>,
}

impl PostgresDialer {
    pub(crate) fn new(
        servers: Vec<PgConnectOptions>,
        tls: Option<TlsOptions>,
        schema: Schema,
    ) -> Self {
        let adapt = |options: PgConnectOptions| {
            let name = options
                .get_application_name()
                .unwrap_or("distlock")
                .to_owned();
            // PgBouncer refuses the driver's `extra_float_digits`.
            (options.application_name(&name).extra_float_digits(None)).disable_statement_logging()
        };
        Self {
            servers: servers.into_iter().map(adapt).collect(),
            tls,
            tls_cache: TlsCache::default(),
            schema,
            preferred: Arc::default(),
        }
    }

    /// Each server and its database, without the login.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = String> {
        self.servers.iter().map(address)
    }

    pub(crate) fn ssl_mode(&self) -> PgSslMode {
        self.servers[0].get_ssl_mode()
    }

    pub(crate) async fn options_for_login(
        &self,
        server: usize,
        credentials: &Credentials,
    ) -> Result<PgConnectOptions> {
        let mut options = match &self.tls {
            Some(tls) => {
                let apply =
                    |files: &_| Vec::from_iter(self.servers.iter().map(|it| with_files(it, files)));
                self.tls_cache.get(tls, apply)?.swap_remove(server)
            }
            // Setting the mode makes the driver read its own files again.
            None => self.servers[server].clone().ssl_mode(self.ssl_mode()),
        };
        if let Some(user) = credentials.user() {
            options = options.username(user);
        }
        if let Some(password) = credentials.expose_password() {
            options = options.password(password);
        }
        if let Some(name) = self.tls.as_ref().and_then(TlsOptions::server_name) {
            // The driver verifies its host, and dials another only if given that as an IP address.
            let host = options.get_host().trim_matches(['[', ']']).to_owned();
            let found = tokio::net::lookup_host((host, 0)).await;
            let found = found.map_err(|why| from_driver(why.into()))?;
            let ip = found
                .map(|address| address.ip())
                .min()
                .ok_or_else(not_understood)?;
            options = options.host(name).hostaddr(ip);
        }
        Ok(options)
    }

    async fn dial_one(&self, server: usize, credentials: &Credentials) -> Result<Connection> {
        let options = self.options_for_login(server, credentials).await?;
        let mut connection = Connection {
            driver: Mutex::new(Some(options.connect().await.map_err(from_driver)?)),
            // These settings end with the transaction, which is the whole message.
            prelude: format!(
                "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '1s'; \
                 SET LOCAL search_path = {}, pg_temp;",
                self.schema.quoted()
            ),
            server,
            prepared: None,
            preferred: None,
        };
        let session = connection
            .run(DESCRIBE_SESSION)
            .await
            .map_err(from_driver)?;
        let session = session.first().and_then(|it| it.rows.first());
        let session = session.ok_or_else(not_understood)?;
        if column(session, 0)? {
            return Err(standby());
        }
        if column(session, 1)? {
            return Err(read_only());
        }
        connection.prepared = column::<bool>(session, 2)?.then(Prepared::new);
        connection.ensure_layout(&self.schema).await?;
        Ok(connection)
    }
}

fn with_files(options: &PgConnectOptions, files: &Certificates) -> PgConnectOptions {
    let mut options = options.clone();
    if let Some(ca) = &files.ca {
        options = options.ssl_root_cert_from_pem(ca.clone().into());
    }
    if let Some((cert, key)) = &files.cert_and_key {
        options = options
            .ssl_client_cert_from_pem(cert)
            .ssl_client_key_from_pem(key);
    }
    options
}

fn address(options: &PgConnectOptions) -> String {
    let host = match options.get_socket() {
        Some(directory) => directory.display().to_string(),
        None => options.get_host().to_owned(),
    };
    let database = options.get_database().unwrap_or_default();
    format!("{host}:{}/{database}", options.get_port())
}

#[async_trait]
impl Dialer for PostgresDialer {
    type Connection = Connection;

    fn server(&self) -> String {
        format!("PostgreSQL at {}", sql::comma_separated(self.addresses()))
    }

    async fn dial(&self, credentials: Credentials) -> Result<Connection> {
        let (first, count) = (self.preferred.load(Relaxed), self.servers.len());
        let mut untried = (first..first + count).map(|turn| turn % count);
        let (mut attempts, mut failures) = (FuturesUnordered::new(), Vec::new());
        loop {
            if let Some(server) = untried.next() {
                attempts.push(
                    self.dial_one(server, &credentials)
                        .map(move |it| (server, it)),
                );
            }
            match timeout(HEAD_START, attempts.next()).await {
                Ok(Some((server, Ok(mut connection)))) => {
                    self.preferred.store(server, Relaxed);
                    connection.preferred = Some(self.preferred.clone());
                    return Ok(connection);
                }
                Ok(Some((server, Err(error)))) => {
                    failures.push((address(&self.servers[server]), error))
                }
                Ok(None) => return Err(combine(failures)),
                Err(_still_trying) => {}
            }
        }
    }
}

/// One error that has each server's cause, and the kind of the one that the user can best act on.
fn combine(mut failures: Vec<(String, Error)>) -> Error {
    if failures.len() == 1 {
        return failures.remove(0).1;
    }
    let cause = |(address, error): &(String, Error)| {
        let text = format!("{error:#}").replacen(&error.kind().to_string(), address, 1);
        format!("({text})")
    };
    let causes = Vec::from_iter(failures.iter().map(cause)).join(" ");
    let mut kinds = failures.iter().map(|(_, error)| error.kind());
    let kind = kinds.find(|&kind| kind != ErrorKind::Unavailable);
    let error = Error::new(
        kind.unwrap_or(ErrorKind::Unavailable),
        format!("no host serves {causes}"),
    );
    match failures.iter().any(|(_, error)| error.is_server_full()) {
        true => error.with_server_full(),
        false => error,
    }
}

/// A connection to a primary whose tables are ready. It runs one transaction at a time.
pub(crate) struct Connection {
    /// Empty while in use, and for good once an exchange has been cut.
    driver: Mutex<Option<PgConnection>>,
    prelude: String,
    /// Which of the dialer's servers it leads to.
    pub(crate) server: usize,
    /// Only if no pooler is in between.
    pub(crate) prepared: Option<Prepared>,
    /// The dialer's preferred server. Only the connection that won its dial has it, and moves it on.
    preferred: Option<Arc<AtomicUsize>>,
}

/// What one statement did.
pub(crate) struct Statement {
    pub(crate) rows_affected: u64,
    pub(crate) rows: Vec<PgRow>,
}

impl Connection {
    pub(crate) fn is_direct(&self) -> bool {
        self.prepared.is_some()
    }

    /// Runs statements as one transaction, in one round trip. The server commits it by itself, or
    /// rolls it back after an error.
    pub(crate) async fn run(&self, sql: &str) -> sqlx::Result<Vec<Statement>> {
        const IN_PRELUDE: usize = 3;
        let statements = self.run_without_prelude([&self.prelude, sql].concat());
        Ok(statements.await?.into_iter().skip(IN_PRELUDE).collect())
    }

    /// For a statement that is [prepared](Prepared). It is still one message of the simple protocol:
    /// a client that stalled amid the extended protocol's messages would keep its rows locked.
    pub(crate) async fn run_without_prelude(&self, sql: String) -> sqlx::Result<Vec<Statement>> {
        let driver = self.driver.lock().take();
        let mut driver = driver.ok_or(io::Error::from(io::ErrorKind::NotConnected))?;
        let (mut statements, mut rows) = (Vec::new(), Vec::new());
        let results = driver.fetch_many(AssertSqlSafe(sql));
        let ended = results.try_for_each(|result| {
            match result {
                Either::Right(row) => rows.push(row),
                Either::Left(end) => statements.push(Statement {
                    rows_affected: end.rows_affected(),
                    rows: std::mem::take(&mut rows),
                }),
            }
            std::future::ready(Ok(()))
        });
        let ended = ended.await;
        if matches!(ended, Ok(()) | Err(sqlx::Error::Database(_))) {
            *self.driver.lock() = Some(driver);
        }
        ended.map(|()| statements)
    }

    async fn ensure_layout(&self, schema: &Schema) -> Result<()> {
        let set_up = self.prepared.as_ref().map(|it| it.set_up(schema));
        let set_up = set_up.unwrap_or_default();
        let find = format!("{READ_VERSION}; {FIND_OTHER_OBJECTS}; {set_up}");
        if self.finds_layout(&find).await? {
            return Ok(());
        }
        // A newer layout may lack one of our tables, and must be refused as it is.
        self.finds_layout(READ_VERSION).await?;
        // Were the schema missing, `pg_temp` would get the tables.
        let only_there = format!("SET LOCAL search_path = {}", schema.quoted());
        match self
            .run(&format!("{ONE_CREATOR_AT_A_TIME}; {only_there}; {DDL}"))
            .await
        {
            Ok(_) => self.finds_layout(&find).await.map(drop),
            // Another account may have been first, and then we may not replace its functions.
            Err(_) if matches!(self.finds_layout(&find).await, Ok(true)) => Ok(()),
            Err(error) => Err(from_driver(error)),
        }
    }

    /// Runs statements that begin with [`READ_VERSION`]. False if anything is missing.
    async fn finds_layout(&self, sql: &str) -> Result<bool> {
        let statements = match self.run(sql).await {
            Err(error) if is_missing_layout(&error) => return Ok(false),
            statements => statements.map_err(from_driver)?,
        };
        let row = statements.first().and_then(|it| it.rows.first());
        match column(row.ok_or_else(not_understood)?, 0)? {
            Some(version) => sql::check_layout_version(version, VERSION).map(|()| true),
            None => Ok(false),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // A primary that has lost its synchronous standby still takes logins, but never commits.
        // So the next dial prefers another server.
        if let Some(preferred) = &self.preferred {
            _ = preferred.compare_exchange(self.server, self.server + 1, Relaxed, Relaxed);
        }
        // Without a `Terminate` message, a pooler or a server with TLS logs an error. Writing it to
        // an idle socket does not wait.
        if let Some(driver) = self.driver.get_mut().take() {
            _ = driver.close().now_or_never();
        }
    }
}

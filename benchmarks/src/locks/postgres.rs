//! The baselines on PostgreSQL. Both have a connection for each task.

use anyhow::{Result, ensure};
use async_trait::async_trait;
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, PgConnection};

use super::{LEASE, Library, Mutex, POLL};

/// How statements are sent.
#[derive(Clone, Copy)]
pub(crate) enum Protocol {
    Prepared,
    /// For a pooler, which may mix up its clients' prepared statements.
    Text,
}

fn options(url: &str) -> Result<PgConnectOptions> {
    // PgBouncer refuses this start-up parameter.
    Ok(url.parse::<PgConnectOptions>()?.extra_float_digits(None))
}

/// A row for each name, made beforehand, and one `UPDATE` each way.
pub(crate) struct LeaseRow {
    options: PgConnectOptions,
    protocol: Protocol,
}

impl LeaseRow {
    pub(crate) async fn create(url: &str, protocol: Protocol) -> Result<Self> {
        let create = "CREATE TABLE IF NOT EXISTS lease_rows (
            name bytea PRIMARY KEY, owner bigint, expires_at timestamptz)";
        let options = options(url)?;
        let mut connection = options.connect().await?;
        sqlx::raw_sql(create).execute(&mut connection).await?;
        connection.close().await?;
        Ok(Self { options, protocol })
    }
}

#[async_trait]
impl Library for LeaseRow {
    const NAME: &str = "lease row";

    async fn connect(&self, names: &[String]) -> Result<Vec<Box<dyn Mutex>>> {
        let mut mutexes: Vec<Box<dyn Mutex>> = Vec::new();
        for name in names {
            let name = format!("'\\x{}'::bytea", hex::encode(name));
            let (owner, lease) = (fastrand::u32(..), LEASE.as_secs());
            let mut session = Session {
                connection: self.options.connect().await?,
                protocol: self.protocol,
            };
            let insert = format!("INSERT INTO lease_rows VALUES ({name}) ON CONFLICT DO NOTHING");
            session.rows_affected(&insert).await?;
            mutexes.push(Box::new(RowMutex {
                session,
                take: format!(
                    "UPDATE lease_rows SET owner = {owner}, expires_at = now() + '{lease} s'
                    WHERE name = {name} AND (owner IS NULL OR expires_at < now())"
                ),
                free: format!(
                    "UPDATE lease_rows SET owner = NULL WHERE name = {name} AND owner = {owner}"
                ),
            }));
        }
        Ok(mutexes)
    }
}

struct Session {
    connection: PgConnection,
    protocol: Protocol,
}

impl Session {
    async fn rows_affected(&mut self, statement: &str) -> Result<u64> {
        let (statement, connection) = (AssertSqlSafe(statement), &mut self.connection);
        let done = match self.protocol {
            Protocol::Prepared => sqlx::query(statement).execute(connection).await?,
            Protocol::Text => sqlx::raw_sql(statement).execute(connection).await?,
        };
        Ok(done.rows_affected())
    }
}

struct RowMutex {
    session: Session,
    take: String,
    free: String,
}

#[async_trait]
impl Mutex for RowMutex {
    async fn lock(&mut self) -> Result<()> {
        while self.session.rows_affected(&self.take).await? == 0 {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    async fn unlock(&mut self) -> Result<()> {
        let freed = self.session.rows_affected(&self.free).await?;
        ensure!(freed == 1, "the lock was lost");
        Ok(())
    }
}

/// PostgreSQL's own lock on a number. It has no lease and no token, and writes nothing.
pub(crate) struct AdvisoryLock {
    options: PgConnectOptions,
}

impl AdvisoryLock {
    pub(crate) fn new(url: &str) -> Result<Self> {
        let options = options(url)?;
        Ok(Self { options })
    }
}

#[async_trait]
impl Library for AdvisoryLock {
    const NAME: &str = "advisory lock";

    async fn connect(&self, names: &[String]) -> Result<Vec<Box<dyn Mutex>>> {
        let mut mutexes: Vec<Box<dyn Mutex>> = Vec::new();
        for name in names {
            let mut connection = self.options.connect().await?;
            let hash = sqlx::query_scalar("SELECT hashtextextended($1, 0)").bind(name);
            let key = hash.fetch_one(&mut connection).await?;
            mutexes.push(Box::new(AdvisoryMutex { connection, key }));
        }
        Ok(mutexes)
    }
}

struct AdvisoryMutex {
    connection: PgConnection,
    key: i64,
}

#[async_trait]
impl Mutex for AdvisoryMutex {
    async fn lock(&mut self) -> Result<()> {
        let lock = sqlx::query("SELECT pg_advisory_lock($1)").bind(self.key);
        lock.execute(&mut self.connection).await?;
        Ok(())
    }

    async fn unlock(&mut self) -> Result<()> {
        let unlock = sqlx::query_scalar("SELECT pg_advisory_unlock($1)").bind(self.key);
        let held: bool = unlock.fetch_one(&mut self.connection).await?;
        ensure!(held, "the lock was lost");
        Ok(())
    }
}

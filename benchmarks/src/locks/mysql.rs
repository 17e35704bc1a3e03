//! The baselines on MySQL. Both use prepared statements, on a connection for each task.

use anyhow::{Result, ensure};
use async_trait::async_trait;
use sqlx::{Connection, MySqlConnection};

use super::{LEASE, Library, Mutex, POLL};

/// A row for each name, made beforehand, and one `UPDATE` each way.
pub(crate) struct LeaseRow {
    url: String,
}

impl LeaseRow {
    pub(crate) async fn create(url: &str) -> Result<Self> {
        let create = "CREATE TABLE IF NOT EXISTS lease_rows (
            name VARBINARY(64) PRIMARY KEY, owner BIGINT, expires_at DATETIME(6))";
        let mut connection = MySqlConnection::connect(url).await?;
        sqlx::query(create).execute(&mut connection).await?;
        connection.close().await?;
        Ok(Self { url: url.into() })
    }
}

#[async_trait]
impl Library for LeaseRow {
    const NAME: &str = "lease row";

    async fn connect(&self, names: &[String]) -> Result<Vec<Box<dyn Mutex>>> {
        let mut mutexes: Vec<Box<dyn Mutex>> = Vec::new();
        for name in names {
            let mut connection = MySqlConnection::connect(&self.url).await?;
            let insert = sqlx::query("INSERT IGNORE INTO lease_rows (name) VALUES (?)");
            insert.bind(name).execute(&mut connection).await?;
            mutexes.push(Box::new(RowMutex {
                connection,
                name: name.clone(),
                owner: fastrand::i64(..),
            }));
        }
        Ok(mutexes)
    }
}

struct RowMutex {
    connection: MySqlConnection,
    name: String,
    owner: i64,
}

#[async_trait]
impl Mutex for RowMutex {
    async fn lock(&mut self) -> Result<()> {
        let take = "UPDATE lease_rows
            SET owner = ?, expires_at = UTC_TIMESTAMP(6) + INTERVAL ? SECOND
            WHERE name = ? AND (owner IS NULL OR expires_at < UTC_TIMESTAMP(6))";
        loop {
            let query = sqlx::query(take).bind(self.owner).bind(LEASE.as_secs());
            let taken = query.bind(&self.name).execute(&mut self.connection).await?;
            if taken.rows_affected() == 1 {
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn unlock(&mut self) -> Result<()> {
        let free = sqlx::query("UPDATE lease_rows SET owner = NULL WHERE name = ? AND owner = ?");
        let free = free.bind(&self.name).bind(self.owner);
        let freed = free.execute(&mut self.connection).await?;
        ensure!(freed.rows_affected() == 1, "the lock was lost");
        Ok(())
    }
}

/// MySQL's own named lock. It has no lease and no token, and writes nothing.
pub(crate) struct GetLock {
    url: String,
}

impl GetLock {
    pub(crate) fn new(url: String) -> Self {
        Self { url }
    }
}

#[async_trait]
impl Library for GetLock {
    const NAME: &str = "GET_LOCK";

    async fn connect(&self, names: &[String]) -> Result<Vec<Box<dyn Mutex>>> {
        let mut mutexes: Vec<Box<dyn Mutex>> = Vec::new();
        for name in names {
            mutexes.push(Box::new(NamedMutex {
                connection: MySqlConnection::connect(&self.url).await?,
                name: name.clone(),
            }));
        }
        Ok(mutexes)
    }
}

struct NamedMutex {
    connection: MySqlConnection,
    name: String,
}

impl NamedMutex {
    async fn call(&mut self, statement: &'static str) -> Result<()> {
        let query = sqlx::query_scalar(statement).bind(&self.name);
        let answer: Option<i64> = query.fetch_one(&mut self.connection).await?;
        ensure!(answer == Some(1), "{statement} gave {answer:?}");
        Ok(())
    }
}

#[async_trait]
impl Mutex for NamedMutex {
    async fn lock(&mut self) -> Result<()> {
        self.call("SELECT GET_LOCK(?, -1)").await
    }

    async fn unlock(&mut self) -> Result<()> {
        self.call("SELECT RELEASE_LOCK(?)").await
    }
}

//! A file in a temporary directory.

use std::path::{Path, PathBuf};

use anyhow::Result;
use distlock_conformance::{Fixture, Hook};
use distlock_core::backend::async_trait;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, SqliteConnection};
use tempfile::TempDir;
use tokio::sync::OnceCell;

#[derive(Default)]
pub(crate) struct TempFile(OnceCell<TempDir>);

impl TempFile {
    async fn path(&self) -> Result<PathBuf> {
        let directory = self.0.get_or_try_init(|| async { TempDir::new() }).await?;
        Ok(directory.path().join("locks.db"))
    }
}

/// Opens a file as another program would.
pub(crate) async fn open(path: &Path) -> Result<SqliteConnection> {
    let options = SqliteConnectOptions::new().filename(path);
    Ok(options.create_if_missing(true).connect().await?)
}

#[async_trait]
impl Fixture for TempFile {
    async fn url(&self, namespace: &str) -> Result<String> {
        let path = self.path().await?;
        Ok(format!("sqlite://{}?namespace={namespace}", path.display()))
    }

    fn offers(&self, hook: Hook) -> bool {
        matches!(hook, Hook::StoredItems | Hook::Erase)
    }

    async fn stored_items(&self, namespace: &str) -> Result<u64> {
        let mut file = open(&self.path().await?).await?;
        let count = sqlx::query_scalar("SELECT count(*) FROM distlock_claims WHERE namespace = ?");
        Ok(count.bind(namespace).fetch_one(&mut file).await?)
    }

    async fn erase(&self, namespace: &str, name: &str) -> Result<()> {
        let path = self.path().await?;
        let mut file = open(&path).await?;
        // Without a turn, a writer can starve while the other cases keep the file busy.
        let turn = std::fs::File::open(path.with_extension("db-turn"))?;
        turn.lock()?;
        let delete = sqlx::query("DELETE FROM distlock_claims WHERE namespace = ? AND name = ?");
        delete.bind(namespace).bind(name).execute(&mut file).await?;
        Ok(())
    }
}

//! A SQL table that refuses a holder who was paused past its lease.
//!
//! No lock can stop a paused process from writing when it wakes. The table can, by remembering the
//! highest token it has seen. Here it is in SQLite; the statements are plain SQL.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result};
use distlock::Token;
use sqlx::{Connection, SqliteConnection};

#[tokio::main]
async fn main() -> Result<()> {
    let locks = distlock::connect(env::var("DISTLOCK_URL").context("set DISTLOCK_URL")?).await?;
    let db = &mut SqliteConnection::connect("sqlite::memory:").await?;
    sqlx::raw_sql(
        "CREATE TABLE accounts (id INT PRIMARY KEY, balance BIGINT NOT NULL, fence BIGINT NOT NULL);
         INSERT INTO accounts VALUES (7, 100, 0)",
    )
    .execute(&mut *db)
    .await?;

    let slow = locks
        .lock("account/7")
        .lease(Duration::from_secs(2))
        .acquire()
        .await?;
    let seen_by_slow = read_balance(db, slow.token()).await?;

    // The slow holder stalls here, its lease runs out, and the next one gets in.
    let next = locks.lock("account/7").acquire().await?;
    let seen_by_next = read_balance(db, next.token()).await?;
    println!(
        "next holder: {}",
        write_balance(db, next.token(), seen_by_next + 20).await?
    );
    println!(
        "stale holder: {}",
        write_balance(db, slow.token(), seen_by_slow - 50).await?
    );

    println!("balance: {}", read_balance(db, next.token()).await?);
    Ok(next.release().await?)
}

/// Raises the fence before reading, so that an earlier holder cannot write after this read.
async fn read_balance(db: &mut SqliteConnection, token: Token) -> Result<i64> {
    sqlx::query("UPDATE accounts SET fence = ? WHERE id = 7 AND fence < ?")
        .bind(token.get())
        .bind(token.get())
        .execute(&mut *db)
        .await?;
    Ok(
        sqlx::query_scalar("SELECT balance FROM accounts WHERE id = 7")
            .fetch_one(db)
            .await?,
    )
}

/// Checks the token and writes in one statement.
async fn write_balance(
    db: &mut SqliteConnection,
    token: Token,
    balance: i64,
) -> Result<&'static str> {
    let update = sqlx::query("UPDATE accounts SET balance = ? WHERE id = 7 AND fence = ?")
        .bind(balance)
        .bind(token.get())
        .execute(db)
        .await?;
    Ok(if update.rows_affected() == 1 {
        "written"
    } else {
        "refused"
    })
}

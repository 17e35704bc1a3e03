//! A PostgreSQL transaction that cannot commit after its lock has passed to another holder.
//!
//! Run it, and stop it with Ctrl-Z while it waits for Enter. Run a second one to its end, and then
//! resume the first: its write is refused, though the table has no column for a token.

use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result};
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Row, raw_sql};

#[tokio::main]
async fn main() -> Result<()> {
    let url = env::var("DISTLOCK_URL").context("set DISTLOCK_URL")?;
    let locks = distlock::connect(&url).await?;
    // With this setting and `raw_sql`, our own connection works through PgBouncer too.
    let options = url.parse::<PgConnectOptions>()?.extra_float_digits(None);
    let mut db = options.connect().await?;

    let lock = locks.lock("account/7").ttl(Duration::from_secs(5));
    let guard = lock.acquire().await?;
    raw_sql(
        "CREATE TABLE IF NOT EXISTS accounts (id int PRIMARY KEY, balance bigint NOT NULL);
         INSERT INTO accounts VALUES (7, 100) ON CONFLICT DO NOTHING",
    )
    .execute(&mut db)
    .await?;

    let mut transaction = db.begin().await?;
    // Nobody else gets the lock from here to the end of the transaction. If we stall for a whole
    // lease, the server ends the transaction.
    distlock::postgres::fence(&mut transaction, &guard).await?;
    let read = raw_sql("SELECT balance FROM accounts WHERE id = 7");
    let balance: i64 = read.fetch_one(&mut *transaction).await?.try_get(0)?;

    println!("press Enter within 5 s to add 20 to {balance}");
    io::stdin().read_line(&mut String::new())?;

    let write = format!("UPDATE accounts SET balance = {balance} + 20 WHERE id = 7");
    (raw_sql(AssertSqlSafe(write))
        .execute(&mut *transaction)
        .await)
        .context("the write was refused")?;
    transaction.commit().await?;
    println!("committed {}", balance + 20);
    Ok(guard.release().await?)
}

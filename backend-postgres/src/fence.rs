//! Ties a lock to the application's own transaction.

use distlock_core::backend::sql::comma_separated;
use distlock_core::moving::TwoStores;
use distlock_core::{Error, ErrorKind, Hold, Result};
use sqlx::{AssertSqlSafe, Executor, Postgres, Transaction};

use crate::error::{from_driver, is_deleted_row, is_missing_layout, not_understood};
use crate::layout::{Schema, column};
use crate::store::KIND;

const IDLE_TIMEOUT: &str = "idle_in_transaction_session_timeout";

/// Keeps every successor of `hold` out until `transaction` ends, or fails as
/// [`Lost`](ErrorKind::Lost) if the lock is gone. Roll the transaction back after any error.
///
/// So the transaction cannot commit after another holder has begun, however long this process is
/// paused. It must be on the database that has the locks. Renewals and other locks go on meanwhile.
///
/// Call this after the lock is acquired and the transaction begun, and outside any savepoint that
/// may be rolled back.
///
/// A transaction that never ends would keep the lock for ever. So unless the session has an
/// `idle_in_transaction_session_timeout`, this sets it to the lock's lease for this transaction.
///
/// ```no_run
/// # async fn bill(locks: distlock_core::Client, pool: sqlx::PgPool) -> anyhow::Result<()> {
/// let guard = locks.lock("invoice/42").acquire().await?;
/// let mut transaction = pool.begin().await?;
/// distlock_postgres::fence(&mut transaction, &guard).await?;
/// sqlx::raw_sql("UPDATE invoices SET billed = true WHERE id = 42")
///     .execute(&mut *transaction)
///     .await?;
/// transaction.commit().await?;
/// guard.release().await?;
/// # Ok(()) }
/// ```
pub async fn fence(transaction: &mut Transaction<'_, Postgres>, hold: &Hold) -> Result<()> {
    let identity = hold.store_identity();
    if identity
        .as_ref()
        .is_some_and(|it| it.kind() == TwoStores::KIND)
    {
        return Err(Error::unsupported(
            "during a move, a fence would keep a successor out of one store only; have the table \
             check the lock's token, or move with a stop",
        ));
    }
    let identity = identity.filter(|it| it.kind() == KIND);
    let Some(schema) = identity.as_ref().and_then(|it| it.schema()) else {
        return Err(Error::invalid(
            "only a lock that is held in PostgreSQL can fence a transaction; for other stores, \
             have the table check the lock's token",
        ));
    };
    hold.check()?;
    let claims = Vec::from_iter(hold.stored_claims());
    let keys = (claims.iter()).map(|(claim, token)| format!("('{}',{token})", claim.id()));
    let lease = claims.iter().map(|(claim, _)| claim.lease()).min();
    let timeout = lease.unwrap_or_default().as_millis().min(i32::MAX as u128);
    // This row lock conflicts with a delete, and not with a renewal. Above READ COMMITTED the
    // snapshot may lack the latest renewal, so there `hold.check()` replaces the test of the expiry.
    let sql = format!(
        "SELECT set_config('{IDLE_TIMEOUT}', '{timeout}', true) \
         WHERE current_setting('{IDLE_TIMEOUT}') = '0'; \
         SELECT count(*) FROM (SELECT FROM {}.distlock_claims \
         WHERE (id, token) IN ({}) AND hold_count > 0 AND (expires_at > clock_timestamp() \
         OR current_setting('transaction_isolation') <> 'read committed') FOR KEY SHARE) AS fenced",
        Schema::new(schema)?.quoted(),
        comma_separated(keys),
    );
    let rows = match transaction.fetch_all(AssertSqlSafe(sql)).await {
        Ok(rows) => rows,
        // The row was deleted after the transaction's snapshot.
        Err(cause) if is_deleted_row(&cause) => return Err(lost(hold).with_source(cause)),
        Err(cause) if is_missing_layout(&cause) => {
            let message = "the transaction is not on the database that has the locks";
            return Err(Error::invalid(message).with_source(cause));
        }
        Err(cause) => return Err(from_driver(cause)),
    };
    let fenced: i64 = column(rows.last().ok_or_else(not_understood)?, 0)?;
    match fenced == claims.len() as i64 {
        true => Ok(()),
        false => Err(lost(hold)),
    }
}

fn lost(hold: &Hold) -> Error {
    let message = "the transaction does not find its claim: it was released by force or has \
                   expired, or the transaction's snapshot is older than the lock";
    Error::new(ErrorKind::Lost, message).about(hold.name())
}

//! The settings that `distlock check` warns of.

use distlock_core::Result;
use distlock_core::backend::sql::comma_separated;
use sqlx::postgres::PgSslMode;

use crate::batch::{Batches, select};
use crate::error::not_understood;
use crate::layout::column;

/// Conditions in SQL, and what each means. An account without `pg_monitor` sees that a standby is
/// there, but not its state. One that is disconnected shows only by its slot.
const RISKS: &[(&str, &str)] = &[
    (
        "current_setting('fsync') = 'off'",
        "fsync is off: a crash of the machine can lose a held lock",
    ),
    (
        "current_setting('full_page_writes') = 'off'",
        "full_page_writes is off: a crash of the machine can lose a held lock, unless the storage \
         never tears a page",
    ),
    (
        "EXISTS (SELECT FROM pg_class WHERE relpersistence <> 'p' \
         AND oid IN ('distlock_claims'::regclass, 'distlock_tokens'::regclass))",
        "distlock's tables are unlogged: a crash or a failover loses every held lock",
    ),
    (
        "EXISTS (SELECT FROM pg_stat_replication WHERE sync_state IN ('async', 'potential') \
         OR current_setting('synchronous_standby_names') = '') \
         OR current_setting('synchronous_standby_names') = '' \
         AND EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical')",
        "the server has an asynchronous standby: promoting one that lags can lose a held lock",
    ),
    (
        "current_setting('synchronous_standby_names') <> '' \
         AND (SELECT count(*) > 1 AND count(*) FILTER (WHERE sync_state IS NULL \
         OR sync_state = 'quorum') > 0 FROM pg_stat_replication)",
        "the server has several standbys, and a commit may not wait for all: promoting any but the \
         most advanced can lose a held lock",
    ),
    (
        "EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = 'distlock_claims'::regclass)",
        "distlock's tables subscribe to another server's: each grants locks beside the other",
    ),
    (
        "current_setting('autovacuum') = 'off' OR current_setting('track_counts') = 'off'",
        "autovacuum does not run: distlock's tables grow until they are vacuumed",
    ),
];

pub(crate) async fn warnings(batches: &Batches) -> Result<Vec<String>> {
    let conditions = comma_separated(RISKS.iter().map(|(condition, _)| condition));
    let rows = select(batches, format!("SELECT {conditions}")).await?;
    let row = rows.first().ok_or_else(not_understood)?;
    let mut warnings = Vec::new();
    for (at, &(_, warning)) in RISKS.iter().enumerate() {
        if column(row, at)? {
            warnings.push(warning.to_owned());
        }
    }
    let ssl_mode = batches.carrier().connection.dialer().ssl_mode();
    if matches!(ssl_mode, PgSslMode::Require) {
        let warning = "the server's certificate is not verified: another server can pose as it";
        warnings.push(warning.to_owned());
    }
    Ok(warnings)
}

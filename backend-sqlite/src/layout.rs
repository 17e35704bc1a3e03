//! The tables, and claims as their rows.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime};

use distlock_core::backend::{ClaimId, QueuedClaim, holders};
use distlock_core::{Error, Mode, Name, Token};
use sqlx::error::BoxDynError;
use sqlx::sqlite::SqliteRow;
use sqlx::{Executor, FromRow, QueryBuilder, Row, Sqlite, SqliteConnection};

use crate::error::Failure;

const VERSION: i64 = 1;
const SELECT_META: &str = "SELECT version, last_token FROM distlock_meta;";

/// Well below SQLite's limit on the parameters of one statement.
const NAMES_PER_SELECT: usize = 500;

/// How many rows of a queue are read at first.
pub(crate) const HEAD: usize = 4;

const COLUMNS: &str = "name, id, token, mode, label, hold_count, queued_at, expires_at";

/// Stored claims of some locks, live or not, in order. A lock without any has no entry.
///
/// A row that cannot be parsed may be a holder's, so it fails its lock, and no other.
pub(crate) type Locks = BTreeMap<Name, Result<Vec<QueuedClaim>, Error>>;

/// Whether the file is ready for locks. This only reads.
pub(crate) async fn is_installed(connection: &mut SqliteConnection) -> Result<bool, Failure> {
    let installed = "SELECT count(*) FROM sqlite_schema, pragma_journal_mode
                     WHERE name = 'distlock_meta' AND journal_mode = 'wal'";
    let installed = sqlx::query_scalar(installed)
        .fetch_one(&mut *connection)
        .await?;
    if installed {
        last_token(&connection.fetch_one(SELECT_META).await?)?;
    }
    Ok(installed)
}

/// Makes a file ready for locks, unless it is.
pub(crate) async fn install(connection: &mut SqliteConnection) -> Result<(), Failure> {
    let journal = sqlx::query_scalar::<_, String>("PRAGMA journal_mode = WAL");
    if journal.fetch_one(&mut *connection).await? != "wal" {
        let problem = "locks need a file that can be shared in WAL mode";
        return Err(Error::unsupported(problem).into());
    }
    let installed = "SELECT count(*) FROM sqlite_schema WHERE name = 'distlock_meta'";
    if !(sqlx::query_scalar::<_, bool>(installed).fetch_one(&mut *connection)).await? {
        let schema = concat!("BEGIN IMMEDIATE;", include_str!("schema.sql"), "COMMIT");
        connection.execute(schema).await?;
    }
    last_token(&connection.fetch_one(SELECT_META).await?).map(drop)
}

/// Fails if the layout is newer than this client.
fn last_token(meta: &SqliteRow) -> Result<i64, Failure> {
    let (version, last_token) = <(i64, i64)>::from_row(meta)?;
    if version > VERSION {
        return Err(Failure::Refused(Error::unsupported(format!(
            "the file has layout version {version}, and this client knows only {VERSION}: \
             upgrade distlock"
        ))));
    }
    Ok(last_token)
}

/// The host's clock, to the microsecond, as the rows keep it.
pub(crate) fn now() -> Duration {
    duration(micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()))
}

pub(crate) fn micros(time: Duration) -> i64 {
    time.as_micros().try_into().unwrap_or(i64::MAX)
}

fn duration(micros: i64) -> Duration {
    Duration::from_micros(micros.try_into().unwrap_or_default())
}

/// Locks the file for writing, and reads the last token given out, and of each of these locks the
/// first [`HEAD`] rows and those with these ids.
///
/// This and [`Changes::commit`] are one call to the driver each, because every call is a trip to
/// its thread while other processes wait.
pub(crate) async fn begin(
    connection: &mut SqliteConnection,
    namespace: &str,
    names: &[Name],
    ids: &[ClaimId],
) -> Result<(i64, Locks), Failure> {
    let mut sql = QueryBuilder::new(format!("BEGIN IMMEDIATE; {SELECT_META}"));
    push_select(&mut sql, namespace, names, HEAD, ids);
    let rows = sql.build().fetch_all(connection).await?;
    let (meta, claims) = rows.split_first().ok_or(sqlx::Error::RowNotFound)?;
    Ok((last_token(meta)?, locks(claims)?))
}

/// Reads the first `length` rows of each of these locks, and those with these ids.
pub(crate) async fn load(
    connection: &mut SqliteConnection,
    namespace: &str,
    names: &[Name],
    length: usize,
    ids: &[ClaimId],
) -> Result<Locks, Failure> {
    let mut rows = Vec::new();
    for names in names.chunks(NAMES_PER_SELECT) {
        let mut sql = QueryBuilder::new("");
        push_select(&mut sql, namespace, names, length, ids);
        rows.extend(sql.build().fetch_all(&mut *connection).await?);
    }
    locks(&rows)
}

/// Reads longer heads, until each is its whole queue or has a claim that waits even if those with
/// these ids leave. All claims past such a head wait, so the rows that were not read decide nothing.
pub(crate) async fn extend_heads(
    connection: &mut SqliteConnection,
    namespace: &str,
    locks: &mut Locks,
    ids: &[ClaimId],
    now: Duration,
) -> Result<(), Failure> {
    let has_waiter = |head: &[QueuedClaim]| {
        let staying = (head.iter()).filter(|it| it.expires_at > now && !ids.contains(&it.id));
        holders(staying.clone().map(|claim| claim.mode)) < staying.count()
    };
    let mut length = HEAD;
    let mut names: Vec<_> = locks.keys().cloned().collect();
    loop {
        names.retain(|name| {
            let head = locks
                .get(name)
                .and_then(|rows| rows.as_ref().ok()?.get(..length));
            head.is_some_and(|head| !has_waiter(head))
        });
        if names.is_empty() {
            return Ok(());
        }
        length *= 8;
        (names.iter()).for_each(|name| _ = locks.remove(name));
        locks.extend(load(connection, namespace, &names, length, ids).await?);
    }
}

/// `names` must be distinct, and not empty.
fn push_select(
    sql: &mut QueryBuilder<Sqlite>,
    namespace: &str,
    names: &[Name],
    length: usize,
    ids: &[ClaimId],
) {
    sql.push("WITH heads (lock, last) AS MATERIALIZED (SELECT column1, ")
        .push("(SELECT max(token) FROM (SELECT token FROM distlock_claims WHERE namespace = ")
        .push_bind(namespace)
        .push(" AND name = column1 ORDER BY token LIMIT ")
        // In the text, because SQLite plans a statement again whenever a limit is bound.
        .push(i64::try_from(length).unwrap_or(i64::MAX))
        .push(")) FROM (")
        .push_values(names, |mut row, name| _ = row.push_bind(name.as_str()))
        .push(format_args!(
            ")) SELECT {COLUMNS} FROM heads CROSS JOIN distlock_claims"
        ))
        .push(" WHERE namespace = ")
        .push_bind(namespace)
        .push(" AND name = lock AND (token <= last");
    if !ids.is_empty() {
        let mut list = sql.push(" OR id IN (").separated(",");
        (ids.iter()).for_each(|id| _ = list.push_bind(id.to_string()));
        sql.push(")");
    }
    sql.push(")");
}

/// Does [`QueueReader::turns_ahead`](distlock_core::backend::QueueReader::turns_ahead).
pub(crate) async fn turns_ahead(
    connection: &mut SqliteConnection,
    namespace: &str,
    name: &Name,
    token: Token,
) -> Result<f64, Failure> {
    // It stops at 1,000, to bound the cost. A waiter that far back polls at its slowest anyway.
    let turns = sqlx::query_scalar(
        "SELECT total(1.0 / max(mode, 1)) FROM (
             SELECT mode FROM distlock_claims
             WHERE namespace = ? AND name = ? AND token < ? AND expires_at > ? AND mode <> -1
             LIMIT 1000)",
    )
    .bind(namespace)
    .bind(name.as_str())
    .bind(token.get())
    .bind(micros(now()));
    Ok(turns.fetch_one(connection).await?)
}

fn locks(rows: &[SqliteRow]) -> Result<Locks, Failure> {
    let mut locks = Locks::new();
    for row in rows {
        // The name is one that was asked for, and the token is the row's id, so both are sound.
        let name = Name::new(row.try_get::<&str, _>(0)?)?;
        let token: i64 = row.try_get(2)?;
        match (locks.entry(name).or_insert(Ok(Vec::new())), claim(row)) {
            (Ok(claims), Ok(claim)) => claims.push(claim),
            (lock, Err(why)) => {
                let problem = format!(
                    "the lock's row in distlock_claims with token {token} cannot be parsed; delete it"
                );
                *lock = Err(Error::invalid(problem).with_source(why));
            }
            (Err(_), Ok(_)) => {}
        }
    }
    (locks.values_mut().flatten()).for_each(|claims| claims.sort_by_key(|claim| claim.token));
    Ok(locks)
}

fn claim(row: &SqliteRow) -> Result<QueuedClaim, BoxDynError> {
    let (_, id, token, mode, label, hold_count, queued_at, expires_at) =
        <(&str, &str, _, _, _, _, _, _)>::from_row(row)?;
    let (token, mode) = (Token::new(token), Mode::from_code(mode));
    let mut claim = QueuedClaim::new(id.parse()?, token, mode, duration(expires_at));
    claim.label = label;
    claim.hold_count = hold_count;
    claim.queued_at = duration(queued_at);
    Ok(claim)
}

/// What a transaction has to write.
#[derive(Default)]
pub(crate) struct Changes {
    /// Set if tokens were asked for.
    pub(crate) last_token: Option<i64>,
    stored: Vec<(Name, QueuedClaim)>,
    deleted: Vec<i64>,
}

impl Changes {
    /// Adds what differs between a lock's rows and its claims.
    pub(crate) fn add(&mut self, name: &Name, rows: Vec<QueuedClaim>, claims: &[QueuedClaim]) {
        let mut rows: HashMap<_, _> = rows.into_iter().map(|row| (row.token, row)).collect();
        for claim in claims {
            if rows.remove(&claim.token).as_ref() != Some(claim) {
                self.stored.push((name.clone(), claim.clone()));
            }
        }
        self.deleted.extend(rows.into_keys().map(Token::get));
    }

    pub(crate) async fn commit(
        self,
        connection: &mut SqliteConnection,
        namespace: &str,
        now: Duration,
    ) -> sqlx::Result<()> {
        let mut sql = QueryBuilder::<Sqlite>::new("");
        if !self.deleted.is_empty() {
            sql.push("DELETE FROM distlock_claims WHERE token IN (SELECT value FROM json_each(")
                .push_bind(format!("{:?}", self.deleted))
                .push("));");
        }
        if !self.stored.is_empty() {
            sql.push("REPLACE INTO distlock_claims ")
                .push_values(self.stored, |mut row, (name, claim)| {
                    row.push_bind(claim.token.get())
                        .push_bind(namespace)
                        .push_bind(name.as_str())
                        .push_bind(claim.id.to_string())
                        .push_bind(claim.mode.code())
                        .push_bind(claim.label)
                        .push_bind(claim.hold_count)
                        .push_bind(micros(claim.queued_at))
                        .push_bind(micros(claim.expires_at));
                })
                .push(";");
        }
        if let Some(last_token) = self.last_token {
            // Whoever adds claims also deletes expired ones of any lock, more than a batch can add.
            sql.push("UPDATE distlock_meta SET last_token = ")
                .push_bind(last_token)
                .push("; DELETE FROM distlock_claims WHERE token IN ")
                .push("(SELECT token FROM distlock_claims WHERE expires_at <= ")
                .push_bind(micros(now))
                .push(" LIMIT 1000);");
        }
        let commit = sql.push("COMMIT").build();
        commit.execute(connection).await.map(drop)
    }
}

/// Up to `limit` names that start with `prefix` and sort after `after`. `None` is one that no lock
/// can have.
pub(crate) async fn names(
    connection: &mut SqliteConnection,
    namespace: &str,
    prefix: &str,
    after: &str,
    limit: u16,
) -> Result<Vec<Option<Name>>, Failure> {
    // No name holds the byte 1, and no UTF-8 holds the byte 255.
    let names: Vec<Vec<u8>> = sqlx::query_scalar(
        "SELECT DISTINCT name FROM distlock_claims
         WHERE namespace = ?1 AND name >= max(?2, ?3 || char(1)) AND name < ?2 || x'ff'
         ORDER BY name LIMIT ?4",
    )
    .bind(namespace)
    .bind(prefix)
    .bind(after)
    .bind(limit)
    .fetch_all(connection)
    .await?;
    let parse = |name: &Vec<u8>| Name::new(str::from_utf8(name).ok()?).ok();
    Ok(names.iter().map(parse).collect())
}

//! The tables, and claims as their rows.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use distlock_core::backend::QueuedClaim;
use distlock_core::{Error, Mode, Name, Token};
use sqlx::{Connection, Executor, QueryBuilder, SqliteConnection};

use crate::connection::Write;
use crate::error::Failure;

const VERSION: i64 = 1;

/// Well below SQLite's limit on the parameters of one statement.
const NAMES_PER_SELECT: usize = 500;

/// The stored claims of some locks, live or not. A lock without any has no entry.
pub(crate) type Locks = BTreeMap<Name, Vec<QueuedClaim>>;

/// Makes a file ready for locks, unless it is.
pub(crate) struct Install;

impl Write for Install {
    type Output = ();

    async fn run(&self, connection: &mut SqliteConnection) -> Result<(), Failure> {
        let journal: String = sqlx::query_scalar("PRAGMA journal_mode = WAL")
            .fetch_one(&mut *connection)
            .await?;
        if journal != "wal" {
            let problem = "locks need a file that can be shared in WAL mode";
            return Err(Error::unsupported(problem).into());
        }
        let installed = "SELECT count(*) FROM sqlite_schema WHERE name = 'distlock_meta'";
        if !(sqlx::query_scalar::<_, bool>(installed).fetch_one(&mut *connection)).await? {
            let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
            transaction.execute(include_str!("schema.sql")).await?;
            transaction.commit().await?;
        }
        last_token(connection).await.map(drop)
    }
}

/// The last token given out. Fails if the layout is newer than this client.
pub(crate) async fn last_token(connection: &mut SqliteConnection) -> Result<i64, Failure> {
    let (version, last_token): (i64, i64) =
        sqlx::query_as("SELECT version, last_token FROM distlock_meta")
            .fetch_one(connection)
            .await?;
    if version > VERSION {
        return Err(Failure::Refused(Error::unsupported(format!(
            "the file's layout has version {version}, and this client knows only {VERSION}: upgrade distlock"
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

pub(crate) async fn load(
    connection: &mut SqliteConnection,
    namespace: &str,
    names: &[Name],
) -> Result<Locks, Failure> {
    type Row = (String, String, i64, i64, String, u32, i64, i64);
    let mut locks = Locks::new();
    for names in names.chunks(NAMES_PER_SELECT) {
        let mut select = QueryBuilder::new(
            "SELECT name, id, token, mode, label, hold_count, queued_at, expires_at
             FROM distlock_claims WHERE namespace = ",
        );
        select.push_bind(namespace).push(" AND name IN (");
        let mut list = select.separated(", ");
        (names.iter()).for_each(|name| _ = list.push_bind(name.as_str()));
        let rows = select.push(")").build_query_as::<Row>();
        for (name, id, token, mode, label, hold_count, queued_at, expires_at) in
            rows.fetch_all(&mut *connection).await?
        {
            let (token, mode) = (Token::new(token), Mode::from_code(mode));
            let mut claim = QueuedClaim::new(id.parse()?, token, mode, duration(expires_at));
            claim.label = label;
            claim.hold_count = hold_count;
            claim.queued_at = duration(queued_at);
            locks.entry(Name::new(&name)?).or_default().push(claim);
        }
    }
    Ok(locks)
}

/// Up to `limit` names that start with `prefix` and sort after `after`.
pub(crate) async fn names(
    connection: &mut SqliteConnection,
    namespace: &str,
    prefix: &str,
    after: &str,
    limit: u16,
) -> Result<Vec<Name>, Failure> {
    // No name holds the byte 1, and no UTF-8 holds the byte 255.
    let names: Vec<String> = sqlx::query_scalar(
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
    names.iter().map(|name| Ok(Name::new(name)?)).collect()
}

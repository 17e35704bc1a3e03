//! The statements that call the functions of `schema.sql`, and the rows that they return.
//!
//! Values travel inside the statement, since bound parameters are not safe behind every pooler. So
//! any text from outside is written as hex.

use std::collections::BTreeSet;
use std::time::Duration;

use distlock_core::backend::sql::{self, comma_separated};
use distlock_core::backend::{Claim, ClaimId, Queue, QueuedClaim, Release, Renewal};
use distlock_core::{Error, Mode, Name, Result, Token};
use sqlx::postgres::PgRow;
use sqlx::{Decode, Postgres, Row};

use crate::error::{from_driver, not_understood};

pub(crate) const DDL: &str = include_str!("schema.sql");
pub(crate) const VERSION: i64 = 1;

pub(crate) const ROWS_PER_SWEEP: usize = 1000;

/// The schema that has the tables.
#[derive(Clone, Debug)]
pub(crate) struct Schema(String);

impl Schema {
    /// The server would cut a longer name short.
    const MAX_BYTES: usize = 63;

    pub(crate) fn new(name: &str) -> Result<Self> {
        if name.is_empty() || name.len() > Self::MAX_BYTES || name.contains(char::is_control) {
            return Err(Error::invalid(
                "a schema's name has 1 to 63 bytes, and no control characters",
            ));
        }
        if matches!(name, "$user" | "pg_temp") {
            return Err(Error::invalid(format!(
                "{name} is not the same schema for every client; name one with schema=NAME"
            )));
        }
        Ok(Self(name.to_owned()))
    }

    pub(crate) fn name(&self) -> &str {
        &self.0
    }

    pub(crate) fn quoted(&self) -> String {
        format!("\"{}\"", self.0.replace('"', "\"\""))
    }
}

pub(crate) fn bytea(bytes: impl AsRef<[u8]>) -> String {
    format!("E'\\\\x{}'::bytea", hex::encode(bytes))
}

/// What a connection that has its session to itself prepares, so that a lone request is one short
/// statement.
pub(crate) struct Prepared {
    /// Part of the statements' names. Should a pooler go unnoticed, they fail in another session,
    /// and never run without their settings.
    key: u64,
}

impl Prepared {
    pub(crate) fn new() -> Self {
        let key = fastrand::u64(..);
        Self { key }
    }

    /// Gives the session the settings that `distlock_write` and its transaction would have.
    pub(crate) fn set_up(&self, schema: &Schema) -> String {
        format!(
            "SET default_transaction_isolation = 'read committed'; SET lock_timeout = '1s'; \
             SET search_path = {}, pg_temp; \
             SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; \
             SET jit = off; SET plan_cache_mode = force_generic_plan; DEALLOCATE ALL; \
             PREPARE acquire_{key} AS SELECT distlock_acquire($1,$2,$3,$4,$5,$6,$7,$8,$9); \
             PREPARE release_{key} AS SELECT distlock_release($1,$2,$3,$4,$5,$6)",
            schema.quoted(),
            key = self.key,
        )
    }
}

/// One request for `distlock_write`.
pub(crate) enum Write {
    Acquire(Claim),
    Renew(Renewal),
    Release(Release),
    Evict(Name, ClaimId),
}

impl Write {
    /// All clients lock rows in this order, so that they do not deadlock.
    pub(crate) fn row(&self) -> (&Name, ClaimId) {
        match self {
            Self::Acquire(claim)
            | Self::Renew(Renewal { claim, .. })
            | Self::Release(Release { claim, .. }) => (claim.name(), claim.id()),
            Self::Evict(name, id) => (name, *id),
        }
    }

    /// The action, and the arguments of its function from the name on.
    fn fields(&self, counter: u16) -> (&'static str, Vec<Field<'_>>) {
        let (name, id) = self.row();
        let mut fields = vec![Field::Bytes(name.as_bytes()), Field::plain(id)];
        // The owner of an evicted claim or a ticket could renew a claim that came back after a
        // crash, and a minimum hold could be cut short. So those removals are durable.
        let mut release = |keep_for: Duration, may_be_anothers: bool| {
            fields.extend([
                Field::plain(counter),
                Field::plain(keep_for.as_micros()),
                Field::plain(may_be_anothers || !keep_for.is_zero()),
            ]);
            "release"
        };
        let action = match self {
            Self::Release(it) => release(it.keep_for, it.claim.is_from_ticket()),
            Self::Evict(..) => release(Duration::ZERO, true),
            Self::Acquire(claim) => {
                fields.extend([
                    Field::plain(counter),
                    Field::plain(claim.granted_lease().as_micros()),
                    Field::plain(claim.waiting_lease().as_micros()),
                    Field::plain(claim.queues()),
                    Field::plain(claim.mode().code()),
                    Field::Bytes(claim.label().as_bytes()),
                ]);
                "acquire"
            }
            Self::Renew(renewal) => {
                fields.extend([
                    Field::plain(renewal.token),
                    Field::plain(renewal.claim.lease().as_micros()),
                    Field::plain(renewal.hold_count),
                ]);
                "renew"
            }
        };
        (action, fields)
    }
}

enum Field<'a> {
    /// Text from outside.
    Bytes(&'a [u8]),
    /// It needs no escaping.
    Plain(String),
}

impl Field<'_> {
    /// How many an acquire has, which is the most.
    const MOST: usize = 8;

    fn plain(value: impl ToString) -> Self {
        Self::Plain(value.to_string())
    }

    fn into_argument(self) -> String {
        match self {
            Self::Bytes(bytes) => bytea(bytes),
            Self::Plain(text) => format!("'{text}'"),
        }
    }

    fn into_array_element(self) -> String {
        match self {
            Self::Bytes(bytes) => format!("\"{}\"", hex::encode(bytes)),
            Self::Plain(text) => text,
        }
    }
}

/// The answer to one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Granted(Token),
    Queued(Token),
    /// Queued behind a claim that has expired, but that a fence keeps.
    Fenced(Token),
    Busy,
    Done,
    Gone,
}

impl Outcome {
    /// Also gives the waiters of this process that the request has let in.
    pub(crate) fn parse(answer: &str) -> Result<(Self, impl Iterator<Item = (ClaimId, Token)>)> {
        let (outcome, handed_over) = answer.split_once(',').unwrap_or((answer, ""));
        let (word, token) = outcome.split_once(' ').unwrap_or((outcome, ""));
        let token = || token.parse().map_err(|_| not_understood());
        let outcome = match word {
            "granted" => Self::Granted(token()?),
            "queued" => Self::Queued(token()?),
            "fenced" => Self::Fenced(token()?),
            "busy" => Self::Busy,
            "done" => Self::Done,
            "gone" => Self::Gone,
            _ => return Err(not_understood()),
        };
        Ok((outcome, handed_over.split(',').filter_map(parse_hand_off)))
    }
}

/// Which claim now holds, from an answer or a notification.
pub(crate) fn parse_hand_off(text: &str) -> Option<(ClaimId, Token)> {
    let (id, token) = text.split_once(' ')?;
    Some((id.parse().ok()?, token.parse().ok()?))
}

/// Builds the statements for one namespace.
#[derive(Clone, Debug)]
pub(crate) struct Namespace(String);

impl Namespace {
    pub(crate) fn new(namespace: Option<&str>) -> Self {
        Self(namespace.unwrap_or_default().to_owned())
    }

    pub(crate) fn literal(&self) -> String {
        bytea(&self.0)
    }

    /// The statement that applies requests, which are in the order of their [rows](Write::row).
    pub(crate) fn write(&self, writes: &[&Write]) -> String {
        let mut counters = BTreeSet::new();
        let requests = comma_separated(writes.iter().map(|write| {
            let counter = sql::token_counter(&self.0, write.row().0);
            if !matches!(write, Write::Renew(_)) {
                counters.insert(counter);
            }
            let (action, fields) = write.fields(counter);
            // The rows of an SQL array must be of one length.
            let padding = ",0".repeat(Field::MOST - fields.len());
            let fields = comma_separated(fields.into_iter().map(Field::into_array_element));
            format!("{{{action},{fields}{padding}}}")
        }));
        format!(
            "SELECT distlock_write({},'{{{}}}','{{{requests}}}')",
            self.literal(),
            comma_separated(counters),
        )
    }

    /// The statement that applies one acquire or release, and needs no other before it.
    pub(crate) fn write_prepared(&self, prepared: &Prepared, write: &Write) -> String {
        let (action, fields) = write.fields(sql::token_counter(&self.0, write.row().0));
        let arguments = comma_separated(fields.into_iter().map(Field::into_argument));
        format!(
            "EXECUTE {action}_{}({},{arguments})",
            prepared.key,
            self.literal()
        )
    }

    /// The statement that reads the first `most` claims of each lock, or all.
    pub(crate) fn read(&self, names: &[Name], most: Option<usize>) -> String {
        format!(
            "SELECT * FROM distlock_read({},ARRAY[{}]::bytea[],{})",
            self.literal(),
            comma_separated(names.iter().map(|name| bytea(name.as_bytes()))),
            most.map_or("NULL".to_owned(), |most| most.to_string()),
        )
    }
}

/// Deletes expired rows of names that nobody touches again, in every namespace. It waits for no
/// lock, so it can follow a write. A waiter may get in through it, so it must be durable.
///
/// Rows are locked in the order of the `FROM`. The counter comes first, or its holder would find the
/// claim locked, and take that for a fence.
pub(crate) fn sweep() -> String {
    format!(
        "SET LOCAL synchronous_commit = on; SET LOCAL enable_seqscan = on; \
         DELETE FROM distlock_claims WHERE ctid = ANY (ARRAY(\
         SELECT claim.ctid FROM distlock_tokens JOIN distlock_claims claim USING (counter) \
         WHERE expires_at <= statement_timestamp() LIMIT {ROWS_PER_SWEEP} FOR UPDATE SKIP LOCKED))"
    )
}

/// Sorts the rows of a [read](Namespace::read) of this many locks by their lock.
pub(crate) fn rows_by_lock(locks: usize, rows: &[PgRow]) -> Result<Vec<Vec<&PgRow>>> {
    let mut rows_by_lock = vec![Vec::new(); locks];
    for row in rows {
        let index = (column::<i64>(row, 0)? as usize).wrapping_sub(1);
        let lock = rows_by_lock.get_mut(index);
        lock.ok_or_else(not_understood)?.push(row);
    }
    Ok(rows_by_lock)
}

/// One lock's queue. A row with a bad id counts as a claim, as it does in `distlock_write`.
pub(crate) fn queue(rows: &[&PgRow]) -> Result<Queue> {
    let claims = rows.iter().map(|row| claim(row)).collect::<Result<_>>()?;
    Ok(Queue::new(claims, sql::READ_AT))
}

pub(crate) fn claim_id(row: &PgRow) -> Result<ClaimId> {
    let id: &str = column(row, 1)?;
    id.parse().map_err(|_| sql::unparsable_row(id))
}

fn claim(row: &PgRow) -> Result<QueuedClaim> {
    const NOBODY: &str = "00000000-0000-0000-0000-000000000000:0";
    let moment = |at| column(row, at).map(|micros: f64| sql::moment(micros as i64));
    let id = claim_id(row).or_else(|_| NOBODY.parse())?;
    let (token, mode) = (
        Token::new(column(row, 2)?),
        Mode::from_code(column(row, 3)?),
    );
    let mut claim = QueuedClaim::new(id, token, mode, moment(7)?);
    claim.hold_count = column::<i64>(row, 4)?.try_into().unwrap_or(u32::MAX);
    claim.label = String::from_utf8_lossy(&hex_column(row, 5)?).into_owned();
    claim.queued_at = moment(6)?;
    Ok(claim)
}

pub(crate) fn column<'r, T: Decode<'r, Postgres>>(row: &'r PgRow, at: usize) -> Result<T> {
    row.try_get_unchecked(at).map_err(from_driver)
}

/// Bytes are selected as hex, because `bytea_output` can change how the server writes them.
pub(crate) fn hex_column(row: &PgRow, at: usize) -> Result<Vec<u8>> {
    hex::decode(column::<&str>(row, at)?).map_err(|_| not_understood())
}

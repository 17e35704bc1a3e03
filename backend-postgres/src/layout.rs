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
    format!("decode('{}','hex')", hex::encode(bytes))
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

    /// Whether a crash must not undo it. The owner of an evicted claim or a ticket could renew a
    /// claim that came back, and a minimum hold could be cut short.
    fn is_durable_removal(&self) -> bool {
        match self {
            Self::Release(release) => release.claim.is_from_ticket() || !release.keep_for.is_zero(),
            Self::Evict(..) => true,
            Self::Acquire(_) | Self::Renew(_) => false,
        }
    }

    /// The request as a row of an SQL array. Such rows must be of one length, so zeros pad them.
    fn fields(&self, counter: u16) -> String {
        let (name, id) = self.row();
        let name = hex::encode(name.as_bytes());
        let release = |keep_for: Duration| {
            format!("{{release,{name},{id},{},0,0,0,0,0}}", keep_for.as_micros())
        };
        match self {
            Self::Acquire(claim) => format!(
                "{{acquire,{name},{id},{},{},{},{},{counter},\"{}\"}}",
                claim.granted_lease().as_micros(),
                claim.waiting_lease().as_micros(),
                claim.queues(),
                claim.mode().code(),
                hex::encode(claim.label()),
            ),
            Self::Renew(renewal) => format!(
                "{{renew,{name},{id},{},{},{},0,0,0}}",
                renewal.claim.lease().as_micros(),
                renewal.token,
                renewal.hold_count,
            ),
            Self::Release(request) => release(request.keep_for),
            Self::Evict(..) => release(Duration::ZERO),
        }
    }
}

/// A row from `distlock_write`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Granted(Token),
    Queued(Token),
    /// Queued behind a claim that has expired, but that a fence keeps.
    Fenced(Token),
    Busy,
    Done,
    Gone,
    /// Answers no request: a waiter of this process now holds.
    HandedOver(ClaimId, Token),
}

impl Outcome {
    pub(crate) fn parse(row: &PgRow) -> Result<Self> {
        let token = || column(row, 2).map(Token::new);
        Ok(match column(row, 0)? {
            "granted" => Self::Granted(token()?),
            "queued" => Self::Queued(token()?),
            "fenced" => Self::Fenced(token()?),
            "busy" => Self::Busy,
            "done" => Self::Done,
            "gone" => Self::Gone,
            "handed over" => Self::HandedOver(column::<&str>(row, 1)?.parse()?, token()?),
            _ => return Err(not_understood()),
        })
    }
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
            write.fields(counter)
        }));
        format!(
            "SELECT * FROM distlock_write({},'{{{}}}','{{{requests}}}',{})",
            self.literal(),
            comma_separated(counters),
            writes.iter().any(|write| write.is_durable_removal()),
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
        "SET LOCAL synchronous_commit = on; DELETE FROM distlock_claims WHERE ctid = ANY (ARRAY(\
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

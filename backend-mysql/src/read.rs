//! Reads queues, and of a long one no more than is needed.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use distlock_core::backend::sql::{READ_AT, comma_separated, moment, unparsable_row};
use distlock_core::backend::{ClaimId, Queue, QueuedClaim};
use distlock_core::{Mode, Name, Result, Token};
use sqlx::Row;
use sqlx::mysql::MySqlRow;

use crate::connection::{Outcome, Packet, Position};
use crate::error::from_driver;
use crate::layout::{Hex, NOW, Namespace};

/// How many claims make the head of a queue.
pub(crate) const HEAD: usize = 24;

/// With more names than this, one statement for whole queues is cheaper than one for each head.
const MAX_HEADS: usize = 8;

/// How much of a queue to read, at least.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    Head,
    HeadAnd(ClaimId),
    Whole,
}

/// What was read of one queue, all at one moment.
#[derive(Debug)]
pub(crate) struct View {
    pub(crate) queue: Queue,
    /// Whether claims past the head may be missing.
    pub(crate) partial: bool,
    /// The rows that the queue leaves out.
    pub(crate) expired: Vec<ClaimId>,
}

impl View {
    /// Past the head there are gaps. They make no difference only if the head has a waiter, so
    /// otherwise the claims past it are left out.
    fn of_head(mut claims: Vec<QueuedClaim>) -> Self {
        claims.sort_by_key(|claim| claim.token);
        let partial = claims.len() >= HEAD;
        if claims.len() > HEAD && queue(claims[..HEAD].to_vec()).split().1.is_empty() {
            claims.truncate(HEAD);
        }
        Self {
            partial,
            ..Self::of_whole(claims)
        }
    }

    fn of_whole(claims: Vec<QueuedClaim>) -> Self {
        let expired = claims.iter().filter(|claim| claim.expires_at <= READ_AT);
        Self {
            expired: expired.map(|claim| claim.id).collect(),
            queue: queue(claims),
            partial: false,
        }
    }

    /// Whether claims that were not read might hold too.
    pub(crate) fn may_hide_holders(&self) -> bool {
        self.partial && self.queue.split().1.is_empty()
    }

    /// The claim whose release lets a waiter in, unless it may be one that was not read.
    pub(crate) fn last_in_the_way_of(&self, waiter: ClaimId) -> Option<ClaimId> {
        let id = self.queue.last_in_the_way_of(waiter)?;
        let (holding, waiting) = self.queue.split();
        let mut before_the_gaps = holding.iter().chain(waiting).take(HEAD - 1);
        (!self.partial || before_the_gaps.any(|claim| claim.id == id)).then_some(id)
    }
}

/// The reads of one packet.
#[derive(Default)]
pub(crate) struct Reads {
    wanted: BTreeMap<Name, Vec<Extent>>,
    selects: Vec<Select>,
}

struct Select {
    position: Position,
    names: Vec<Name>,
    view: fn(Vec<QueuedClaim>) -> View,
}

impl Reads {
    pub(crate) fn want(&mut self, name: &Name, extent: Extent) {
        self.wanted.entry(name.clone()).or_default().push(extent);
    }

    pub(crate) fn push_to(&mut self, packet: &mut Packet, namespace: &Namespace) {
        let many = self.wanted.len() > MAX_HEADS;
        let mut whole = Vec::new();
        for (name, extents) in std::mem::take(&mut self.wanted) {
            if many || extents.contains(&Extent::Whole) {
                whole.push(name);
                continue;
            }
            self.selects.push(Select {
                position: packet.push(select_head(namespace, &name, &extents)),
                names: vec![name],
                view: View::of_head,
            });
        }
        if !whole.is_empty() {
            self.selects.push(Select {
                position: packet.push(select_whole(namespace, &whole, "")),
                names: whole,
                view: View::of_whole,
            });
        }
    }

    /// A view for each name that was wanted, or why its rows cannot be parsed.
    pub(crate) fn views(self, outcomes: &[Outcome]) -> HashMap<Name, Result<Arc<View>>> {
        let mut views = HashMap::new();
        for select in self.selects {
            let rows = &outcomes[select.position].rows;
            for (name, claims) in by_name(select.names, rows) {
                views.insert(name, claims.map(select.view).map(Arc::new));
            }
        }
        views
    }
}

fn select(more_columns: &str) -> String {
    format!(
        "SELECT name, id, token, mode, hold_count, \
         TIMESTAMPDIFF(MICROSECOND, {NOW}, expires_at) AS time_left{more_columns} \
         FROM distlock_claims"
    )
}

fn select_head(namespace: &Namespace, name: &Name, extents: &[Extent]) -> String {
    let (select, lock) = (select(""), namespace.lock(name));
    let head = format!("{select} FORCE INDEX (by_token) WHERE {lock} ORDER BY token LIMIT {HEAD}");
    let ids = comma_separated(extents.iter().filter_map(|extent| match extent {
        Extent::HeadAnd(id) => Some(format!("'{id}'")),
        _ => None,
    }));
    if ids.is_empty() {
        return head;
    }
    format!("({head}) UNION ({select} FORCE INDEX (PRIMARY) WHERE {lock} AND id IN ({ids}))")
}

fn select_whole(namespace: &Namespace, names: &[Name], more_columns: &str) -> String {
    format!(
        "{} FORCE INDEX (PRIMARY) WHERE {} AND name IN ({})",
        select(more_columns),
        namespace.all(),
        comma_separated(names.iter().map(|name| Hex(name.as_str()))),
    )
}

/// Does [`QueueReader::turns_ahead`](distlock_core::backend::QueueReader::turns_ahead).
pub(crate) fn select_turns_ahead(namespace: &Namespace, name: &Name, token: Token) -> String {
    // It stops at 1,000, to bound the cost. A waiter that far back polls at its slowest anyway.
    format!(
        "SELECT COALESCE(SUM(1e0 / GREATEST(mode, 1)), 0e0) FROM (\
         SELECT mode FROM distlock_claims FORCE INDEX (by_token) \
         WHERE {} AND token < {token} AND expires_at > {NOW} AND mode <> -1 LIMIT 1000) AS ahead",
        namespace.lock(name),
    )
}

/// Whole queues, with what only people need: labels and ages.
pub(crate) fn select_described(namespace: &Namespace, names: &[Name]) -> String {
    let columns = format!(", label, TIMESTAMPDIFF(MICROSECOND, {NOW}, queued_at)");
    select_whole(namespace, names, &columns)
}

/// Sorts selected rows into the claims of each name. A row that cannot be parsed may be a holder's,
/// so it fails its lock, and no other.
pub(crate) fn by_name(
    names: Vec<Name>,
    rows: &[MySqlRow],
) -> Vec<(Name, Result<Vec<QueuedClaim>>)> {
    let mut rows_by_name = HashMap::<_, Vec<_>>::new();
    for row in rows {
        rows_by_name.entry(bytes(row, 0)).or_default().push(row);
    }
    let parse = |row| {
        let id = || String::from_utf8_lossy(bytes(row, 1));
        claim(row).map_err(|why| unparsable_row(&id()).with_source(why))
    };
    let with_claims = |name: Name| {
        let rows = rows_by_name
            .get(name.as_bytes())
            .cloned()
            .unwrap_or_default();
        (name, rows.into_iter().map(parse).collect())
    };
    names.into_iter().map(with_claims).collect()
}

pub(crate) fn queue(claims: Vec<QueuedClaim>) -> Queue {
    Queue::new(claims, READ_AT)
}

fn claim(row: &MySqlRow) -> Result<QueuedClaim> {
    let number = |column| row.try_get_unchecked::<i64, _>(column).map_err(from_driver);
    let (token, mode) = (Token::new(number(2)?), Mode::from_code(number(3)?));
    let mut claim = QueuedClaim::new(text(row, 1)?.parse()?, token, mode, moment(number(5)?));
    claim.hold_count = number(4)?.try_into().unwrap_or(u32::MAX);
    if row.len() > 6 {
        claim.label = String::from_utf8_lossy(bytes(row, 6)).into_owned();
        claim.queued_at = moment(number(7)?);
    }
    Ok(claim)
}

pub(crate) fn text(row: &MySqlRow, column: usize) -> Result<&str> {
    row.try_get_unchecked(column).map_err(from_driver)
}

/// A column that is binary and never null.
pub(crate) fn bytes(row: &MySqlRow, column: usize) -> &[u8] {
    row.try_get_unchecked(column).unwrap_or_default()
}

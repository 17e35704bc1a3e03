//! Deletes expired rows: those in a claim's way, and those of names that nobody touches again.
//!
//! One packet finds them without taking locks, and a later one deletes them by their keys. A
//! `DELETE` that searched for them would queue behind every transaction that it met.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::mysql::MySqlRow;

use crate::layout::{NOW, RowKey};
use crate::read::bytes;

const SEARCH_EVERY: Duration = Duration::from_secs(1);

/// More than a batch can add.
const ROWS_PER_SEARCH: usize = 1000;

#[derive(Default)]
pub(crate) struct Sweeper(Mutex<State>);

#[derive(Default)]
struct State {
    found: BTreeSet<RowKey>,
    next_search: Option<Instant>,
}

impl Sweeper {
    /// A search for expired rows in every namespace, if it is time for one.
    pub(crate) fn search(&self) -> Option<String> {
        let next_search = self.0.lock().next_search;
        (next_search.is_none_or(|until| until <= Instant::now())).then(|| {
            format!(
                "SELECT namespace, name, id FROM distlock_claims FORCE INDEX (by_expiry) \
                 WHERE expires_at <= {NOW} LIMIT {ROWS_PER_SEARCH}"
            )
        })
    }

    /// Keeps what a search found.
    pub(crate) fn found(&self, rows: &[MySqlRow]) {
        let key = |row| RowKey::new(bytes(row, 0), bytes(row, 1), bytes(row, 2));
        *self.0.lock() = State {
            found: rows.iter().map(key).collect(),
            next_search: (rows.len() < ROWS_PER_SEARCH).then(|| Instant::now() + SEARCH_EVERY),
        };
    }

    pub(crate) fn take_found(&self) -> BTreeSet<RowKey> {
        std::mem::take(&mut self.0.lock().found)
    }
}

/// Deletes those of the rows that are still expired. A renewal that got to one first keeps it.
pub(crate) fn delete(rows: &BTreeSet<RowKey>) -> String {
    let rows: Vec<_> = rows.iter().map(RowKey::to_string).collect();
    crate::layout::delete(&format!("({}) AND expires_at <= {NOW}", rows.join(" OR ")))
}

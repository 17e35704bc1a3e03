//! Every claim that a client has yet to remove, and when the watchdog must look at each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::stake::Stake;
use crate::backend::ClaimId;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Ledger {
    book: Mutex<Book>,
    earlier_work: Notify,
}

#[derive(Default)]
struct Book {
    entries: BTreeMap<ClaimId, Entry>,
    agenda: BTreeSet<(Instant, ClaimId)>,
    /// When the watchdog will wake by itself. Most acquisitions are due later, and need not wake it.
    alarm: Option<Instant>,
    /// Of all claims since there were last none.
    least_lease: Duration,
    closed: bool,
}

struct Entry {
    stake: Arc<Stake>,
    due: Option<Instant>,
}

impl Ledger {
    pub(super) fn add(&self, stake: &Arc<Stake>) -> Result<()> {
        let mut book = self.book.lock();
        if book.closed {
            return Err(Error::invalid("the client was shut down"));
        }
        let lease = stake.claim.waiting_lease();
        if book.entries.is_empty() || lease < book.least_lease {
            book.least_lease = lease;
        }
        book.entries.insert(
            stake.claim.id(),
            Entry {
                stake: stake.clone(),
                due: None,
            },
        );
        Ok(())
    }

    /// Puts a claim on the agenda for when it is next due.
    pub(super) fn schedule(&self, stake: &Stake) {
        let id = stake.claim.id();
        let book = &mut *self.book.lock();
        let Some(entry) = book.entries.get_mut(&id) else {
            return;
        };
        if let Some(due) = std::mem::replace(&mut entry.due, stake.due()) {
            book.agenda.remove(&(due, id));
        }
        let Some(due) = entry.due else { return };
        book.agenda.insert((due, id));
        if book.alarm.is_none_or(|alarm| due < alarm) {
            book.alarm = Some(due);
            self.earlier_work.notify_one();
        }
    }

    /// True for the one caller that took the claim out.
    pub(super) fn remove(&self, stake: &Stake) -> bool {
        let id = stake.claim.id();
        let mut book = self.book.lock();
        let Some(entry) = book.entries.remove(&id) else {
            return false;
        };
        if let Some(due) = entry.due {
            book.agenda.remove(&(due, id));
        }
        true
    }

    /// Refuses new claims from now on, and returns those there are.
    pub(super) fn close(&self) -> Vec<Arc<Stake>> {
        let mut book = self.book.lock();
        book.closed = true;
        self.earlier_work.notify_one();
        book.entries
            .values()
            .map(|entry| entry.stake.clone())
            .collect()
    }

    /// How many claims there are, and a lease that none is shorter than.
    pub(super) fn load(&self) -> (usize, Duration) {
        let book = self.book.lock();
        (book.entries.len(), book.least_lease)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.book.lock().closed
    }

    /// Waits for claims to fall due, and takes up to `most` off the agenda. `None` once closed.
    pub(super) async fn next_due(&self, most: usize) -> Option<Vec<Arc<Stake>>> {
        loop {
            let alarm = {
                let mut book = self.book.lock();
                if book.closed {
                    return None;
                }
                let now = Instant::now();
                let due: Vec<_> = std::iter::from_fn(|| book.pop_due(now))
                    .take(most)
                    .collect();
                if !due.is_empty() {
                    return Some(due);
                }
                // An alarm whose claim has left stays set, or each short hold would wake the thread.
                let first_due = book.agenda.first().map(|&(due, _)| due);
                book.alarm = book
                    .alarm
                    .filter(|&alarm| alarm > now)
                    .into_iter()
                    .chain(first_due)
                    .min();
                book.alarm
            };
            match alarm {
                Some(alarm) => _ = timeout_at(alarm, self.earlier_work.notified()).await,
                None => self.earlier_work.notified().await,
            }
        }
    }
}

impl Book {
    fn pop_due(&mut self, now: Instant) -> Option<Arc<Stake>> {
        self.agenda.first().filter(|&&(due, _)| due <= now)?;
        let (_, id) = self.agenda.pop_first()?;
        let entry = self.entries.get_mut(&id)?;
        entry.due = None;
        Some(entry.stake.clone())
    }
}

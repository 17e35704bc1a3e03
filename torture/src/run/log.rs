//! Merges the records of all processes by time, and feeds them to the checker.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::history::{Event, Moment, Record, Terms};
use crate::{Checker, Verdict};

/// How many records from before the first violation are kept as evidence.
const RECORDS_KEPT: usize = 200_000;

#[derive(Clone)]
pub(crate) struct Log(Arc<Mutex<State>>);

struct State {
    /// Records that another process may yet report something earlier than.
    pending: Vec<Record>,
    /// For each worker process that has been started: nothing earlier than this can come from it.
    reported: Vec<Moment>,
    checker: Checker,
    latest: VecDeque<Record>,
}

impl Log {
    pub(super) fn new(terms: Terms) -> Self {
        Self(Arc::new(Mutex::new(State {
            pending: Vec::new(),
            reported: Vec::new(),
            checker: Checker::new(terms),
            latest: VecDeque::new(),
        })))
    }

    /// Records an event of this process.
    pub(crate) fn add(&self, event: Event) -> Moment {
        let (mut state, at) = (self.0.lock(), Moment::now());
        state.pending.push(Record { at, event });
        at
    }

    /// For a process that is about to start.
    pub(super) fn source(&self) -> Source {
        let reported = &mut self.0.lock().reported;
        reported.push(Moment::now());
        Source(self.clone(), reported.len() - 1)
    }

    /// Checks all records up to the time that every process has reported on.
    pub(super) fn check(&self) {
        let state = &mut *self.0.lock();
        let known = state
            .reported
            .iter()
            .copied()
            .fold(Moment::now(), Moment::min);
        // A paused worker holds everything back, and there is no use in sorting that again and again.
        if state.pending.first().is_some_and(|it| it.at >= known) {
            return;
        }
        // The sort is stable, which keeps the order within a process.
        state.pending.sort_by_key(|record| record.at);
        let ready = state.pending.partition_point(|record| record.at < known);
        for record in state.pending.drain(..ready) {
            let is_clean = state.checker.verdict().violations.first.is_empty();
            state.checker.note(&record);
            if is_clean {
                if state.latest.len() == RECORDS_KEPT {
                    state.latest.pop_front();
                }
                state.latest.push_back(record);
            }
        }
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&Checker) -> T) -> T {
        read(&self.0.lock().checker)
    }

    /// The verdict, and the last records up to the first violation.
    pub(super) fn finish(&self) -> (Verdict, Vec<Record>) {
        self.check();
        let mut state = self.0.lock();
        (
            state.checker.finish(),
            std::mem::take(&mut state.latest).into(),
        )
    }
}

/// Where one process's records go. Dropping it says that there are no more.
pub(super) struct Source(Log, usize);

impl Source {
    pub(super) fn add(&self, records: Vec<Record>) {
        let mut state = self.0.0.lock();
        if let Some(last) = records.last() {
            state.reported[self.1] = last.at;
        }
        state.pending.extend(records);
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.0.0.lock().reported[self.1] = Moment::NEVER;
    }
}

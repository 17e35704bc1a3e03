//! The check that a lock excludes while it is being measured.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// What one lock protects. It notices when two tasks are inside.
#[derive(Default)]
pub(crate) struct Room {
    inside: AtomicU64,
    overlaps: AtomicU64,
}

impl Room {
    pub(crate) fn enter(&self) {
        if self.inside.fetch_add(1, SeqCst) > 0 {
            self.overlaps.fetch_add(1, SeqCst);
        }
    }

    pub(crate) fn leave(&self) {
        self.inside.fetch_sub(1, SeqCst);
    }

    pub(crate) fn overlaps(&self) -> u64 {
        self.overlaps.load(SeqCst)
    }
}

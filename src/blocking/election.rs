//! Elections from a plain thread.

use std::future::ready;
use std::ops::Deref;

use tokio::task::block_in_place;

use super::{Hold, Lock};
use crate::Result;

impl Lock {
    /// Stands for election until the client is shut down: see [`crate::Lock::campaign`].
    ///
    /// A thread cannot be stopped from outside, so the work must return once
    /// [`Term::is_ending`]. Returning earlier resigns.
    pub fn campaign(self, mut work: impl FnMut(&Term)) -> Result<()> {
        let Self { lock, driver } = self;
        driver.block_on(lock.campaign(|term| {
            let hold = Hold {
                hold: crate::Hold::clone(&term),
                driver: driver.clone(),
            };
            // Outside the runtime, so that the work can make blocking calls.
            block_in_place(|| work(&Term { term, hold }));
            ready(())
        }))
    }
}

/// One leader's time in office: see [`crate::Term`].
#[derive(Clone, Debug)]
pub struct Term {
    term: crate::Term,
    hold: Hold,
}

impl Term {
    /// Blocks until it is time to wind down and return.
    pub fn ending(&self) {
        self.hold.driver.block_on(self.term.ending());
    }

    /// Whether it is time to wind down and return.
    pub fn is_ending(&self) -> bool {
        self.term.is_ending()
    }
}

impl Deref for Term {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.hold
    }
}

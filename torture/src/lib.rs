//! Worker processes contend for locks while a seeded schedule breaks them, their links and the
//! servers. [`run()`] records what happens, and a [`Checker`] judges the records as they come.

mod check;
mod config;
mod fault;
pub mod history;
mod register;
mod run;
mod schedule;
mod summary;
mod timeline;
mod worker;

pub use crate::check::{Breach, Checker, Counts, Finding, Findings, Verdict};
pub use crate::config::{Config, Pace, Store};
pub use crate::fault::{Fault, Loss, ServerAction, ServerTarget, WorkerAction};
pub use crate::run::{Outcome, run};
pub use crate::summary::{TABLE_HEAD, summary, table_row, with_commas};
pub use crate::timeline::timeline;
pub use crate::worker::work;

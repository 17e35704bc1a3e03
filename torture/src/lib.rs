//! Worker processes contend for locks while a seeded schedule breaks them, their links and the
//! servers. [`run()`] records what happens, and [`check()`] judges the record.

mod check;
mod fault;
pub mod history;
mod register;
mod run;
mod schedule;
mod summary;
mod timeline;
mod worker;

pub use crate::check::{Breach, Finding, Verdict, check};
pub use crate::fault::{Fault, Loss, ServerAction, ServerTarget, WorkerAction};
pub use crate::run::{Config, Store, run};
pub use crate::summary::summary;
pub use crate::timeline::timeline;
pub use crate::worker::work;

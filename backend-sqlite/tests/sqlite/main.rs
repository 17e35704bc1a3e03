//! The conformance suite on SQLite, and the cases that only it has.

mod file;
mod fixture;
mod queue;

use std::process::ExitCode;
use std::sync::Arc;

use distlock_conformance::{Suite, Target};
use distlock_sqlite::SqliteStore;

use crate::fixture::TempFile;

fn main() -> ExitCode {
    Suite::new(|url: String| async move {
        Ok(Arc::new(SqliteStore::connect(&url.parse()?).await?) as _)
    })
    .target(queue::cases(file::cases(Target::new(
        "sqlite",
        TempFile::default(),
    ))))
    .run()
}

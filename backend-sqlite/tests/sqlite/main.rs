//! The conformance suite on SQLite, and the cases that only it has.

mod file;
mod fixture;
mod queue;

use std::process::ExitCode;
use std::sync::Arc;

use distlock_conformance::{Hook, Suite, Target};
use distlock_sqlite::SqliteStore;

use crate::fixture::TempFile;

fn main() -> ExitCode {
    let lacks = Hook::all_but(&[Hook::StoredItems, Hook::Erase]);
    let target = Target::new("sqlite", TempFile::default()).lacks(&[], &lacks);
    Suite::new(|url: String| async move {
        Ok(Arc::new(SqliteStore::connect(&url.parse()?).await?) as _)
    })
    .target(queue::cases(file::cases(target)))
    .run()
}

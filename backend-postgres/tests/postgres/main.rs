//! The conformance suite on PostgreSQL, and the cases that only it has.

use std::process::ExitCode;
use std::sync::Arc;

use distlock_conformance::{Suite, Target};
use distlock_core::Error;
use distlock_postgres::PostgresStore;
use distlock_testbed::{Setup, Testbed};

/// So that the cases fit in a default server's 100 connections.
const CASES_AT_ONCE: u32 = 10;

fn main() -> ExitCode {
    let connect = |url: String| async move { Ok(Arc::new(connect(&url).await?) as _) };
    let target = |name, setup| Target::new(name, Testbed::new(setup)).cases_at_once(CASES_AT_ONCE);
    Suite::new(connect)
        .target(target("postgres", Setup::Postgres))
        .target(target("postgres-tls", Setup::PostgresTls))
        .target(target("postgres-pooler", Setup::PostgresPooler))
        .target(target("postgres-standby", Setup::PostgresStandby))
        .run()
}

async fn connect(url: &str) -> Result<PostgresStore, Error> {
    PostgresStore::connect(&url.parse()?).await
}

//! The conformance suite on MySQL and MariaDB, and the cases that only they have.

mod connections;
mod layout;
mod logins;
mod mock;
mod replica;
mod server;
mod urls;
mod waking;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use distlock_conformance::{Hook, Suite, Target};
use distlock_core::backend::Claim;
use distlock_core::{Error, Mode, Name};
use distlock_mysql::MySqlStore;
use distlock_testbed::{Setup, Testbed};

/// So that the cases fit in a default server's 151 connections.
const CASES_AT_ONCE: u32 = 14;

/// The whole suite, with its skipped cases pinned.
fn target(setup: Setup) -> Target<Testbed> {
    use Hook::*;
    Target::new(setup.name(), Testbed::new(setup))
        .lacks(
            &[],
            &[ExpiringCredentials, DeadEndpoint, KillLeader, IsolateLeader],
        )
        .cases_at_once(CASES_AT_ONCE)
}

fn main() -> ExitCode {
    let connect = |url: String| async move { Ok(Arc::new(connect(&url).await?) as _) };
    let hostile = |name, setup| {
        Target::new(
            name,
            Testbed::new(setup).with_args(server::HOSTILE_DEFAULTS),
        )
        .own_cases_only()
        .case(
            "server::defaults_change_nothing",
            server::defaults_change_nothing,
        )
        .case(
            "server::unsafe_durability_is_warned_of",
            server::unsafe_durability_is_warned_of,
        )
    };
    let own_cases = |target| {
        let target = waking::cases(server::cases(layout::cases(target)));
        logins::cases(connections::cases(target)).case(
            "urls::unverified_is_never_plain_text",
            urls::unverified_is_never_plain_text,
        )
    };
    Suite::new(connect)
        .target(own_cases(target(Setup::Mysql)))
        .target(own_cases(target(Setup::Mariadb)))
        .target(logins::tls_cases(urls::tls_cases(target(Setup::MysqlTls))))
        .target(replica::cases(
            Target::new("mysql-replica", Testbed::new(Setup::MysqlReplica)).own_cases_only(),
        ))
        .target(hostile("mysql-hostile", Setup::Mysql))
        .target(hostile("mariadb-hostile", Setup::Mariadb))
        .test(
            "urls::bad_ones_name_the_cause",
            urls::bad_ones_name_the_cause,
        )
        .test(
            "mock::clear_text_needs_verified_tls",
            mock::clear_text_needs_verified_tls,
        )
        .test(
            "mock::look_alikes_are_refused_by_name",
            mock::look_alikes_are_refused_by_name,
        )
        .run()
}

async fn connect(url: &str) -> Result<MySqlStore, Error> {
    MySqlStore::connect(&url.parse()?).await
}

async fn refusal(url: &str) -> Result<Error> {
    match connect(url).await {
        Ok(_) => bail!("connecting should have failed"),
        Err(error) => Ok(error),
    }
}

async fn sql(testbed: &Testbed, statements: &str) -> Result<String> {
    Ok(testbed.cli(&["-e", statements]).await?.trim().to_owned())
}

/// Repeats a query until it gives `expected`.
async fn await_sql(testbed: &Testbed, node: usize, query: &str, expected: &str) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        let answer = testbed.cli_on(node, &["-e", query]).await?;
        if answer.trim() == expected {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "{query} still gives {answer}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

fn claim(name: &str, mode: Mode) -> Result<Claim> {
    let lease = Duration::from_secs(30);
    Ok(Claim::new(Name::new(name)?, mode, lease, "test".into()))
}

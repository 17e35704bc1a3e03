//! The conformance suite on PostgreSQL, and the cases that only it has.

mod fence;
mod layout;
mod logins;
mod server;
mod urls;
mod waking;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use distlock_conformance::{Hook, Suite, Target};
use distlock_core::backend::Claim;
use distlock_core::{Error, ErrorKind, Mode, Name};
use distlock_postgres::PostgresStore;
use distlock_testbed::{Setup, Testbed};
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Executor, PgConnection};

/// So that the cases fit in a default server's 100 connections.
const CASES_AT_ONCE: u32 = 10;

/// Each login costs a handshake and SCRAM. With more, they miss their deadlines on a busy machine.
const TLS_CASES_AT_ONCE: u32 = 4;

/// Adds cases to a target, each named for its module and function.
macro_rules! with_cases {
    ($target:expr, $($kind:ident $module:ident::$case:ident),* $(,)?) => {
        $target$(.$kind(concat!(stringify!($module), "::", stringify!($case)), $module::$case))*
    };
}

/// The whole suite, with its skipped cases pinned.
fn target(setup: Setup) -> Target<Testbed> {
    use Hook::*;
    let lacks: &[Hook] = match setup {
        Setup::PostgresStandby => &[Pool, ExpiringCredentials, IsolateLeader],
        _ => &[
            Pool,
            ExpiringCredentials,
            DeadEndpoint,
            KillLeader,
            IsolateLeader,
        ],
    };
    Target::new(setup.name(), Testbed::new(setup))
        .lacks(&[], lacks)
        .cases_at_once(CASES_AT_ONCE)
}

fn main() -> ExitCode {
    if let Ok(url) = std::env::var(urls::ONLY_CONNECT_TO) {
        return urls::only_connect(&url);
    }
    let connect = |url: String| async move { Ok(Arc::new(connect(&url).await?) as _) };
    let direct_or_pooled = |target: Target<Testbed>| {
        with_cases!(
            target,
            case fence::keeps_a_successor_out_until_the_commit,
            case fence::fails_as_lost_once_the_lock_is_gone,
            case fence::does_not_hold_up_its_own_release,
            case layout::first_clients_race_to_create_the_tables,
            case urls::name_a_schema,
            case server::its_own_defaults_draw_no_warning,
        )
    };
    let one_server = with_cases!(
        direct_or_pooled(target(Setup::Postgres)),
        case fence::works_under_an_old_snapshot,
        case fence::refuses_another_store_or_database,
        case layout::a_newer_one_is_refused,
        case layout::a_bad_row_fails_only_its_lock,
        case layout::a_bad_row_hides_no_turn_from_a_waiter,
        case layout::a_sweep_locks_no_claim_without_its_counter,
        case layout::a_batch_of_releases_locks_its_rows_in_order,
        case layout::an_account_without_create_is_told_the_remedy,
        case layout::tables_stay_bounded_and_an_old_snapshot_loses_no_lock,
        case logins::a_hold_outlives_a_change_of_its_password,
        case logins::a_password_file_is_read_at_each_login,
        case logins::the_callback_is_called_at_each_login,
        case server::a_full_one_names_its_limit,
        case server::a_read_only_session_is_unavailable,
        case server::a_renewal_that_commits_late_keeps_the_lock,
        case server::a_table_lock_is_named,
        case urls::take_libpq_forms,
        case urls::safety_variables_are_never_ignored,
        case urls::asking_for_tls_never_gives_plain_text,
        case waking::a_listener_is_told_and_closes_when_idle,
    );
    let pooler = with_cases!(
        direct_or_pooled(target(Setup::PostgresPooler)),
        case waking::pooled_and_direct_clients_take_turns,
        case urls::a_pooler_refusal_names_the_remedy,
    );
    let tls = with_cases!(
        target(Setup::PostgresTls).cases_at_once(TLS_CASES_AT_ONCE),
        case urls::verify_the_server,
        case urls::an_authority_in_the_environment_verifies,
        case logins::certificates_are_read_at_each_login,
    );
    let standby = with_cases!(
        target(Setup::PostgresStandby),
        case server::a_standby_is_unavailable,
        case server::its_own_defaults_draw_no_warning,
        disturbing_case server::only_a_lone_release_skips_the_standby,
        disturbing_case server::an_asynchronous_standby_is_warned_of,
    );
    let hostile = Testbed::new(Setup::Postgres).with_args(server::HOSTILE_DEFAULTS);
    let hostile = with_cases!(
        Target::new("postgres-hostile", hostile).own_cases_only(),
        case server::defaults_change_nothing,
        case server::unsafe_settings_are_warned_of,
    );
    Suite::new(connect)
        .target(one_server)
        .target(tls)
        .target(pooler)
        .target(standby)
        .target(hostile)
        .test(
            "urls::bad_ones_name_the_remedy",
            urls::bad_ones_name_the_remedy,
        )
        .run()
}

async fn connect(url: &str) -> Result<PostgresStore, Error> {
    PostgresStore::connect(&url.parse()?).await
}

/// Requires connecting to fail with this kind, and with these words in its message.
async fn refused(url: &str, kind: ErrorKind, words: &str) -> Result<Error> {
    let Err(error) = connect(url).await else {
        bail!("connecting should have failed with {words:?}");
    };
    ensure!(
        error.kind() == kind && error.to_string().contains(words),
        "expected {kind} and {words:?}, but got: {error:#}"
    );
    Ok(error)
}

async fn sql(testbed: &Testbed, statements: &str) -> Result<String> {
    Ok(testbed.cli(&["-c", statements]).await?.trim().to_owned())
}

/// Repeats a query until it gives `expected`.
async fn await_sql(testbed: &Testbed, query: &str, expected: &str) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        let answer = sql(testbed, query).await?;
        if answer == expected {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "{query} still gives {answer}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// A connection such as the application has.
async fn session(url: &str) -> Result<PgConnection> {
    let options: PgConnectOptions = url.parse()?;
    Ok(options.extra_float_digits(None).connect().await?)
}

async fn run(session: &mut PgConnection, statements: &str) -> Result<()> {
    session.execute(AssertSqlSafe(statements)).await?;
    Ok(())
}

/// Creates an empty schema for one case, named as its namespace, and returns a URL for it.
async fn own_schema(cx: &distlock_conformance::Context) -> Result<String> {
    let create = format!("CREATE SCHEMA \"{}\"", cx.namespace());
    run(&mut session(cx.url()).await?, &create).await?;
    Ok(format!("{}&schema={}", cx.url(), cx.namespace()))
}

fn claim(name: &str, lease: Duration) -> Result<Claim> {
    Ok(Claim::new(
        Name::new(name)?,
        Mode::Exclusive,
        lease,
        "test".into(),
    ))
}

//! The tables, as other programs and later versions will find them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::{Context, Target};
use distlock_core::backend::{Acquired, Release};
use distlock_core::{DistLock, ErrorKind, Mode};
use distlock_testbed::Testbed;
use futures_util::future::try_join_all;

use crate::{claim, connect, refusal, sql};

pub(crate) fn cases(target: Target<Testbed>) -> Target<Testbed> {
    target
        .case("layout::a_claim_is_one_row", a_claim_is_one_row)
        .case(
            "layout::a_bad_row_fails_only_its_lock",
            a_bad_row_fails_only_its_lock,
        )
        .case(
            "layout::a_dropped_table_is_created_again",
            a_dropped_table_is_created_again,
        )
        .case(
            "layout::any_text_is_stored_as_its_bytes",
            any_text_is_stored_as_its_bytes,
        )
        .disturbing_case(
            "layout::many_clients_create_the_tables_at_once",
            many_clients_create_the_tables_at_once,
        )
        .case(
            "layout::a_newer_version_is_refused",
            a_newer_version_is_refused,
        )
        .case(
            "layout::tokens_rise_after_a_step_back_of_the_clock",
            tokens_rise_after_a_step_back_of_the_clock,
        )
        .case(
            "layout::without_tables_or_the_right_to_create_the_ddl_is_named",
            without_tables_or_the_right_to_create_the_ddl_is_named,
        )
}

/// A new database named after the case's namespace, and its URL.
pub(crate) async fn empty_database(
    cx: &Context,
    testbed: &Testbed,
    rights: &str,
) -> Result<(String, String)> {
    let name = format!("db{}", cx.namespace().replace(['-', '_'], ""));
    let create = format!("CREATE DATABASE {name}; GRANT {rights} ON {name}.* TO distlock");
    sql(testbed, &create).await?;
    let mut url = url::Url::parse(cx.url())?;
    url.set_path(&name);
    Ok((name, url.into()))
}

async fn a_claim_is_one_row(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (database, url) = empty_database(&cx, &testbed, "ALL").await?;
    let client = cx
        .connect(&url.replace(&format!("={}", cx.namespace()), "=shop"))
        .await?;
    let guard = client
        .lock("stock")
        .permits(3)
        .label("till 1")
        .acquire()
        .await?;
    let row = format!(
        "SELECT namespace, name, token, mode, hold_count, label, counter, \
         expires_at BETWEEN UTC_TIMESTAMP(6) AND UTC_TIMESTAMP(6) + INTERVAL 30 SECOND \
         FROM {database}.distlock_claims JOIN {database}.distlock_tokens ON last_token = token"
    );
    let token = guard.token();
    assert_eq!(
        sql(&testbed, &row).await?,
        format!("shop\tstock\t{token}\t3\t1\ttill 1\t1708\t1")
    );
    guard.release().await?;
    assert_eq!(sql(&testbed, &row).await?, "");
    Ok(())
}

async fn any_text_is_stored_as_its_bytes(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    const PIECES: &[&str] = &[
        "'", "\"", "\\", "`", ";", "--", "/*", "%", "_", "?", " ", "a", "A", "é", "e\u{301}", "🔒",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut name = || {
        (0..random.usize(1..6))
            .map(|_| PIECES[random.usize(..PIECES.len())])
            .collect()
    };
    let names: std::collections::BTreeSet<String> = (0..200).map(|_| name()).collect();

    let store = cx.store().await?;
    let claims = names.iter().map(|name| claim(name, Mode::Exclusive));
    let claims = claims.collect::<Result<Vec<_>>>()?;
    let answers = try_join_all(claims.iter().map(|claim| store.acquire(claim))).await?;
    assert!(
        answers
            .iter()
            .all(|answer| matches!(answer, Acquired::Granted(_)))
    );

    let namespace = cx.namespace();
    let stored = format!(
        "SELECT HEX(name) FROM distlock_claims WHERE namespace = '{namespace}' ORDER BY name"
    );
    let expected: Vec<_> = names.iter().map(hex::encode_upper).collect();
    assert_eq!(sql(&testbed, &stored).await?, expected.join("\n"));
    Ok(())
}

async fn many_clients_create_the_tables_at_once(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (_, url) = empty_database(&cx, &testbed, "ALL").await?;
    let race = || async {
        let claim = claim("x", Mode::Exclusive)?.with_queueing(false);
        anyhow::Ok(connect(&url).await?.acquire(&claim).await?)
    };
    let answers = try_join_all((0..32).map(|_| race())).await?;
    let winners = answers
        .iter()
        .filter(|answer| matches!(answer, Acquired::Granted(_)));
    assert_eq!(winners.count(), 1);
    Ok(())
}

async fn a_newer_version_is_refused(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (database, url) = empty_database(&cx, &testbed, "ALL").await?;
    connect(&url).await?;
    sql(
        &testbed,
        &format!("INSERT INTO {database}.distlock_layout VALUES (2)"),
    )
    .await?;
    let error = refusal(&url).await?;
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("version 2"), "{error}");
    Ok(())
}

async fn tokens_rise_after_a_step_back_of_the_clock(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    const A_DAY: i64 = 24 * 60 * 60 * 1_000_000;
    let (database, url) = empty_database(&cx, &testbed, "ALL").await?;
    let store = connect(&url).await?;
    let cycle = || async {
        let claim = claim("x", Mode::Exclusive)?;
        let Acquired::Granted(grant) = store.acquire(&claim).await? else {
            anyhow::bail!("a free lock was not granted");
        };
        store.release(&Release::new(claim, Duration::ZERO)).await?;
        Ok(grant.token.get())
    };
    let first = cycle().await?;
    let from_the_future =
        format!("UPDATE {database}.distlock_tokens SET last_token = last_token + {A_DAY}");
    sql(&testbed, &from_the_future).await?;
    assert_eq!(cycle().await?, first + A_DAY + 1);
    Ok(())
}

async fn without_tables_or_the_right_to_create_the_ddl_is_named(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (_, url) = empty_database(&cx, &testbed, "SELECT, INSERT, UPDATE, DELETE").await?;
    let error = refusal(&url).await?;
    assert_eq!(error.kind(), ErrorKind::Denied);
    assert!(error.to_string().contains("schema.sql"), "{error}");
    Ok(())
}

async fn a_dropped_table_is_created_again(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (database, url) = empty_database(&cx, &testbed, "ALL").await?;
    let client = cx.connect(&url).await?;
    for table in ["distlock_claims", "distlock_tokens"] {
        sql(&testbed, &format!("DROP TABLE {database}.{table}")).await?;
        client
            .lock("x")
            .wait(cx.ttl() * 5)
            .acquire()
            .await?
            .release()
            .await?;
    }
    Ok(())
}

async fn a_bad_row_fails_only_its_lock(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (database, url) = empty_database(&cx, &testbed, "ALL").await?;
    let (store, namespace) = (connect(&url).await?, cx.namespace());
    let insert = format!(
        "INSERT INTO {database}.distlock_claims VALUES \
         ('{namespace}', 'bad', 'junk', 1, 0, 1, '', '2000-01-01', '2999-01-01'), \
         ('{namespace}', X'62ff', 'junk', 2, 0, 1, '', '2000-01-01', '2999-01-01'), \
         (X'ff', X'ff', X'ff', 3, 0, 1, '', '2000-01-01', '2000-01-01')"
    );
    sql(&testbed, &insert).await?;
    let (bad, good) = (
        claim("bad", Mode::Exclusive)?,
        claim("good", Mode::Exclusive)?,
    );
    let (refused, granted) = tokio::join!(store.acquire(&bad), store.acquire(&good));
    assert!(matches!(granted?, Acquired::Granted(_)));
    let error = refused.expect_err("the bad row was passed over");
    assert!(
        error.to_string().contains("\"junk\" cannot be parsed"),
        "{error}"
    );
    let listed = store.list("", None).await?.locks;
    assert!(listed.iter().map(|lock| &lock.name).eq([good.name()]));
    Ok(())
}

//! Servers that are full, and how connections end.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use distlock_conformance::{Context, Target};
use distlock_core::{Client, Error, ErrorKind};
use distlock_testbed::Testbed;

use crate::logins::{Account, hold, outlives_its_lease};
use crate::{await_sql, connect, refusal, sql};

pub(crate) fn cases(target: Target<Testbed>) -> Target<Testbed> {
    target
        .case("connections::one_is_enough_to_hold", one_is_enough_to_hold)
        .disturbing_case(
            "connections::a_full_server_names_its_limit",
            a_full_server_names_its_limit,
        )
        .disturbing_case(
            "connections::none_counts_as_aborted",
            none_counts_as_aborted,
        )
}

fn assert_full(error: &Error, limit: &str) {
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(
        error.is_server_full() && error.to_string().contains(limit),
        "{error:#}"
    );
}

async fn one_is_enough_to_hold(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let account = Account::create(&cx, &testbed, "WITH MAX_USER_CONNECTIONS 1").await?;
    let guard = hold(&cx.connect(account.url.as_str()).await?).await?;
    assert_full(
        &refusal(account.url.as_str()).await?,
        "MAX_USER_CONNECTIONS",
    );
    outlives_its_lease(guard).await
}

async fn a_full_server_names_its_limit(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let mut stores = Vec::new();
    while stores.len() <= 151 {
        match connect(cx.url()).await {
            Ok(store) => stores.push(store),
            Err(error) => {
                assert_full(&error, "max_connections");
                // So that the server has room for whatever comes next.
                drop(stores);
                tokio::time::sleep(Duration::from_millis(300)).await;
                return Ok(());
            }
        }
    }
    bail!("the server's limit is not the default")
}

async fn none_counts_as_aborted(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let open = "SELECT COUNT(*) FROM information_schema.processlist \
                WHERE id <> CONNECTION_ID() AND db IS NOT NULL";
    await_sql(&testbed, 0, open, "0").await?;
    let aborted = "SHOW GLOBAL STATUS LIKE 'Aborted_clients'";
    let before = sql(&testbed, aborted).await?;

    // Between them, these open every kind of connection.
    let client = async || anyhow::Ok(Client::new(connect(cx.url()).await?)?);
    let (first, second) = (client().await?, client().await?);
    let guard = first.lock("x").acquire().await?;
    let release = async {
        await_sql(&testbed, 0, open, "4").await?;
        Ok(guard.release().await?)
    };
    let wait = async { anyhow::Ok(second.lock("x").acquire().await?.release().await?) };
    tokio::try_join!(release, wait)?;
    drop((first, second));

    await_sql(&testbed, 0, open, "0").await?;
    assert_eq!(sql(&testbed, aborted).await?, before);
    Ok(())
}

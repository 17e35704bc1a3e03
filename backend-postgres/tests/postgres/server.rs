//! The server's settings, its standbys, and other sessions.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use distlock_conformance::Context;
use distlock_core::backend::{Acquired, Release, Renewal, Renewed};
use distlock_core::{DistLock, ErrorKind};
use distlock_testbed::Testbed;
use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use crate::logins::Account;
use crate::{await_sql, claim, connect, own_schema, refused, run, session, sql};

const LONG: Duration = Duration::from_secs(60);

pub(crate) const HOSTILE_DEFAULTS: [&str; 10] = [
    "--default_transaction_isolation=serializable",
    "--standard_conforming_strings=off",
    "--bytea_output=escape",
    "--search_path=nowhere",
    "--timezone=Pacific/Chatham",
    "--extra_float_digits=0",
    "--synchronous_commit=off",
    "--fsync=off",
    "--full_page_writes=off",
    "--autovacuum=off",
];

pub(crate) async fn defaults_change_nothing(cx: Context, _: Arc<Testbed>) -> Result<()> {
    const NAME: &str = "'; \\ \"{é},$$";
    let contend = |_| async {
        let client = cx.client().await?;
        for _ in 0..10 {
            let guard = client.lock(NAME).acquire().await?;
            assert_eq!(
                client.status(NAME).await?.holders[0].token,
                Some(guard.token())
            );
            guard.release().await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..4).map(contend)).await?;
    let _guard = cx.client().await?.lock(NAME).acquire().await?;
    assert_eq!(cx.store().await?.list("'", None).await?.locks.len(), 1);
    Ok(())
}

pub(crate) async fn unsafe_settings_are_warned_of(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let store = connect(&own_schema(&cx).await?).await?;
    let unlog = format!(
        "ALTER TABLE \"{}\".distlock_claims SET UNLOGGED",
        cx.namespace()
    );
    sql(&testbed, &unlog).await?;
    sql(
        &testbed,
        "SELECT pg_create_physical_replication_slot('disconnected')",
    )
    .await?;
    let warnings = store.warnings().await?.join("\n");
    for words in [
        "fsync",
        "full_page_writes",
        "unlogged",
        "autovacuum",
        "asynchronous standby",
    ] {
        ensure!(warnings.contains(words), "{words} is not in: {warnings}");
    }
    Ok(())
}

pub(crate) async fn its_own_defaults_draw_no_warning(cx: Context, _: Arc<Testbed>) -> Result<()> {
    assert_eq!(cx.store().await?.warnings().await?, [""; 0]);
    Ok(())
}

pub(crate) async fn a_full_one_names_its_limit(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let url = Account::create(&cx, &testbed, "CONNECTION LIMIT 1")
        .await?
        .url;
    let client = cx.connect(url.as_str()).await?;
    let error = refused(url.as_str(), ErrorKind::Unavailable, "CONNECTION LIMIT").await?;
    ensure!(error.is_server_full());

    // One connection is enough to wait, and then to hold.
    let holder = cx
        .client()
        .await?
        .lock("x")
        .lease(cx.ttl())
        .acquire()
        .await?;
    let guard = client.lock("x").ttl(cx.ttl()).acquire().await?;
    sleep(cx.ttl()).await;
    ensure!(!holder.is_held());
    Ok(guard.release().await?)
}

pub(crate) async fn a_read_only_session_is_unavailable(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let url = format!(
        "{}&options=-c%20default_transaction_read_only%3Don",
        cx.url()
    );
    refused(
        &url,
        ErrorKind::Unavailable,
        "default_transaction_read_only",
    )
    .await
    .map(drop)
}

pub(crate) async fn a_renewal_that_commits_late_keeps_the_lock(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let (store, mut other) = (cx.store().await?, session(cx.url()).await?);
    let holder = claim("x", cx.ttl())?;
    let Acquired::Granted(grant) = store.acquire(&holder).await? else {
        bail!("a new name is busy");
    };
    let renew = format!(
        "BEGIN; UPDATE distlock_claims SET expires_at = now() + '1min' WHERE id = '{}'",
        holder.id()
    );
    run(&mut other, &renew).await?;
    sleep(cx.ttl() + cx.slack()).await;
    let next = store
        .acquire(&claim("x", LONG)?.with_queueing(false))
        .await?;
    ensure!(matches!(next, Acquired::Busy), "{next:?}");
    run(&mut other, "COMMIT").await?;
    assert_ne!(
        store.renew(&Renewal::new(holder, grant.token, 1)).await?,
        Renewed::Gone
    );
    Ok(())
}

pub(crate) async fn a_table_lock_is_named(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let store = connect(&own_schema(&cx).await?).await?;
    let mut other = session(cx.url()).await?;
    run(
        &mut other,
        &format!("BEGIN; LOCK \"{}\".distlock_claims", cx.namespace()),
    )
    .await?;
    let error = store.acquire(&claim("x", LONG)?).await.unwrap_err();
    ensure!(error.to_string().contains("tables locked"), "{error:#}");
    run(&mut other, "COMMIT").await?;
    ensure!(matches!(
        store.acquire(&claim("x", LONG)?).await?,
        Acquired::Granted(_)
    ));
    Ok(())
}

pub(crate) async fn a_standby_is_unavailable(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let primary = testbed.leader(cx.namespace(), "x").await?;
    let ports = Vec::from_iter(testbed.endpoints().await?.iter().map(|it| it.port()));
    let (primary, standby) = (ports[primary], ports[1 - primary]);
    let only_standby = format!("{}&host=127.0.0.1&port={standby}", cx.url());
    refused(&only_standby, ErrorKind::Unavailable, "it is a standby").await?;
    connect(&format!("{}&port={standby},{primary}", cx.url())).await?;
    Ok(())
}

/// With the standby frozen, whatever must be durable gets no answer.
pub(crate) async fn only_a_lone_release_skips_the_standby(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let stores = try_join_all((0..5).map(|_| cx.store())).await?;
    let [lone, ahead, renewed, evicted] =
        ["lone", "queue", "renewed", "evicted"].map(|it| claim(it, LONG));
    let (lone, ahead, renewed, evicted) = (lone?, ahead?, renewed?, evicted?);
    for claim in [&lone, &ahead, &evicted, &claim("queue", LONG)?] {
        stores[0].acquire(claim).await?;
    }
    let Acquired::Granted(grant) = stores[0].acquire(&renewed).await? else {
        bail!("a new name is busy");
    };
    // A client's first acquire also sweeps, and so would be durable for another reason.
    stores[1].acquire(&claim("first", LONG)?).await?;
    let primary = testbed.leader(cx.namespace(), "x").await?;
    let hosts = Vec::from_iter(testbed.endpoints().await?.iter().map(ToString::to_string));
    let mut other = session(&cx.url().replace(&hosts.join(","), &hosts[primary])).await?;
    testbed.pause(1 - primary).await?;

    let release = |claim| Release::new(claim, Duration::ZERO);
    timeout(LONG, stores[0].release(&release(lone))).await??;
    let (new, hand_off) = (claim("new", LONG)?, release(ahead));
    let (renewal, id) = (
        Renewal::new(renewed, grant.token, 1),
        evicted.id().to_string(),
    );
    // A client does not choose which requests share a batch. No lock has these counters.
    let take = |n| format!("{{acquire,0{n},batched-{n},500{n},1000000,1000000,false,0,00}}");
    let batch = format!(
        "SELECT distlock_write('{}', '{{5001,5002,5003}}', '{{{}}}')",
        cx.namespace(),
        [1, 2, 3].map(take).join(","),
    );
    tokio::select! {
        answer = run(&mut other, &batch) => bail!("a batch of grants gave {answer:?}"),
        answer = stores[1].acquire(&new) => bail!("a grant gave {answer:?}"),
        answer = stores[2].release(&hand_off) => bail!("a hand-off gave {answer:?}"),
        answer = stores[3].renew(&renewal) => bail!("a renewal gave {answer:?}"),
        answer = stores[4].evict(evicted.name(), &id) => bail!("an eviction gave {answer:?}"),
        () = sleep(cx.ttl()) => {}
    }

    // Ending those sessions shows their commits, which the standby lacks. A resend finds its own.
    let end_sessions = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity \
                        WHERE wait_event = 'SyncRep'";
    let count = format!(
        "SELECT count(*) FROM distlock_claims WHERE id = '{}'",
        new.id()
    );
    await_sql(
        &testbed,
        &format!("SELECT ({count}) FROM ({end_sessions}) AS ended WHERE count >= 0"),
        "1",
    )
    .await?;
    let resent = timeout(cx.ttl(), stores[0].acquire(&new)).await;
    ensure!(resent.is_err(), "a resent acquire gave {resent:?}");
    Ok(())
}

pub(crate) async fn an_asynchronous_standby_is_warned_of(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    sql(&testbed, "ALTER SYSTEM RESET synchronous_standby_names").await?;
    sql(&testbed, "SELECT pg_reload_conf()").await?;
    await_sql(
        &testbed,
        "SELECT sync_state FROM pg_stat_replication",
        "async",
    )
    .await?;
    let warnings = cx.store().await?.warnings().await?;
    ensure!(
        warnings.concat().contains("asynchronous standby"),
        "{warnings:?}"
    );
    Ok(())
}

//! The server's settings and other transactions.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use distlock_conformance::{Context, Direction, Fault, Target};
use distlock_core::backend::{Acquired, Release, Released, Renewal, Renewed};
use distlock_core::{ErrorKind, Mode};
use distlock_testbed::Testbed;
use futures_util::future::try_join_all;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Child;

use crate::layout::empty_database;
use crate::{claim, connect, sql};

pub(crate) const HOSTILE_DEFAULTS: [&str; 11] = [
    "--default-time-zone=+13:00",
    "--sql-mode=ANSI,NO_BACKSLASH_ESCAPES,PAD_CHAR_TO_FULL_LENGTH,HIGH_NOT_PRECEDENCE",
    "--transaction-isolation=SERIALIZABLE",
    "--autocommit=0",
    "--completion-type=RELEASE",
    "--character-set-server=latin1",
    "--collation-server=latin1_swedish_ci",
    "--default-storage-engine=MyISAM",
    "--innodb-default-row-format=COMPACT",
    "--innodb-flush-log-at-trx-commit=2",
    "--init-connect=SET sql_safe_updates = 1, sql_select_limit = 1, max_join_size = 1",
];

pub(crate) fn cases(target: Target<Testbed>) -> Target<Testbed> {
    target
        .case(
            "server::a_client_that_stalls_in_a_lock_wait_keeps_no_rows",
            a_client_that_stalls_in_a_lock_wait_keeps_no_rows,
        )
        .case(
            "server::its_own_defaults_draw_no_warning",
            its_own_defaults_draw_no_warning,
        )
        .case(
            "server::a_lock_wait_timeout_does_not_surface",
            a_lock_wait_timeout_does_not_surface,
        )
        .case(
            "server::changes_that_share_a_statement_wait_for_no_other_row",
            changes_that_share_a_statement_wait_for_no_other_row,
        )
        .case(
            "server::a_renewal_that_commits_late_keeps_the_lock",
            a_renewal_that_commits_late_keeps_the_lock,
        )
        .case(
            "server::a_table_lock_is_named_and_piles_up_no_connections",
            a_table_lock_is_named_and_piles_up_no_connections,
        )
        .disturbing_case(
            "server::a_read_only_server_is_unavailable",
            a_read_only_server_is_unavailable,
        )
}

pub(crate) async fn defaults_change_nothing(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (a, b) = (cx.client().await?, cx.client().await?);
    let names = ["a", "A", "a ", "á", "🔒", "a\\'"];
    let mut guards = Vec::new();
    for name in names {
        guards.push(
            a.lock(name)
                .try_acquire()
                .await?
                .context("a free lock was busy")?,
        );
        assert!(b.lock(name).try_acquire().await?.is_none());
    }
    guards[0].renew().await?;
    let page = b.list("").next_page().await?.context("nothing is listed")?;
    assert_eq!(page.len(), names.len());
    let committed_in_utc = format!(
        "SELECT COUNT(*) FROM distlock_claims WHERE namespace = '{}' \
         AND expires_at BETWEEN UTC_TIMESTAMP(6) AND UTC_TIMESTAMP(6) + INTERVAL 30 SECOND",
        cx.namespace()
    );
    assert_eq!(sql(&testbed, &committed_in_utc).await?, "6");

    let (first, patience) = (guards.remove(0), Duration::from_secs(20));
    let token = first.token();
    let (next, released) = tokio::join!(b.lock("a").wait(patience).acquire(), first.release());
    released?;
    assert!(next?.token() > token);

    let expiring = a.lock("b").lease(cx.ttl()).acquire().await?;
    let next = b.lock("b").wait(patience).acquire().await?;
    assert!(!expiring.is_held() && next.token() > expiring.token());
    Ok(())
}

pub(crate) async fn unsafe_durability_is_warned_of(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let warnings = cx.store().await?.warnings().await?;
    assert!(
        matches!(&warnings[..], [only] if only.contains("innodb_flush_log_at_trx_commit")),
        "{warnings:?}"
    );
    Ok(())
}

async fn its_own_defaults_draw_no_warning(cx: Context, _: Arc<Testbed>) -> Result<()> {
    assert_eq!(cx.store().await?.warnings().await?, [""; 0]);
    Ok(())
}

/// Another program's session, which stays open.
struct OtherSession(Child);

impl OtherSession {
    /// Changes one claim's row, and does not commit.
    async fn begin(testbed: &Testbed, update: &str) -> Result<Self> {
        Self::run(testbed, &format!("BEGIN; {update}; SELECT ROW_COUNT()")).await
    }

    /// Runs statements that end by printing 1.
    async fn run(testbed: &Testbed, statements: &str) -> Result<Self> {
        let mut command = testbed.cli_command().await?;
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = child.stdout.take().context("no output")?;
        let mut session = Self(child);
        session.send(&format!("{statements};\n")).await?;
        assert_eq!(
            BufReader::new(output).lines().next_line().await?.as_deref(),
            Some("1")
        );
        Ok(session)
    }

    async fn send(&mut self, sql: &str) -> Result<()> {
        let input = self.0.stdin.as_mut().context("no input")?;
        Ok(input.write_all(sql.as_bytes()).await?)
    }

    /// Commits once a statement that waits for the row has timed out.
    async fn commit_slowly(mut self) -> Result<()> {
        tokio::time::sleep(Duration::from_millis(2500)).await;
        self.send("COMMIT;\n").await?;
        assert!(self.0.wait().await?.success());
        Ok(())
    }
}

async fn a_lock_wait_timeout_does_not_surface(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (database, url) = empty_database(&cx, &testbed, "ALL").await?;
    let (store, claim) = (cx.open(&url).await?, claim("x", Mode::Exclusive)?);
    let Acquired::Granted(grant) = store.acquire(&claim).await? else {
        anyhow::bail!("a free lock was not granted");
    };
    let relabel = format!("UPDATE {database}.distlock_claims SET label = 'other'");
    let other = OtherSession::begin(&testbed, &relabel).await?;
    let renewal = Renewal::new(claim, grant.token, 1);
    let (renewed, committed) = tokio::join!(store.renew(&renewal), other.commit_slowly());
    committed?;
    assert!(matches!(renewed?, Renewed::ValidFor(_)));
    Ok(())
}

async fn a_renewal_that_commits_late_keeps_the_lock(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (database, url) = empty_database(&cx, &testbed, "ALL").await?;
    let (store, holder) = (cx.open(&url).await?, claim("x", Mode::Exclusive)?);
    store.acquire(&holder).await?;
    let table = format!("{database}.distlock_claims");
    sql(
        &testbed,
        &format!("UPDATE {table} SET expires_at = queued_at"),
    )
    .await?;
    let renew = format!("UPDATE {table} SET expires_at = UTC_TIMESTAMP(6) + INTERVAL 1 MINUTE");
    let renewal = OtherSession::begin(&testbed, &renew).await?;
    let next = claim("x", Mode::Exclusive)?;
    let (answer, committed) = tokio::join!(store.acquire(&next), renewal.commit_slowly());
    committed?;
    assert!(matches!(answer?, Acquired::Queued(_)));
    Ok(())
}

/// In so small a table, the planner could find a scan cheaper than a look-up for each row.
async fn changes_that_share_a_statement_wait_for_no_other_row(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (database, url) = empty_database(&cx, &testbed, "ALL").await?;
    let (store, mut renewals) = (cx.open(&url).await?, Vec::new());
    for name in 0..20 {
        let claim = claim(&name.to_string(), Mode::Exclusive)?;
        let Acquired::Granted(grant) = store.acquire(&claim).await? else {
            anyhow::bail!("a free lock was not granted");
        };
        renewals.push(Renewal::new(claim, grant.token, 1));
    }
    let locked = renewals.remove(5).claim;
    let relabel = format!(
        "UPDATE {database}.distlock_claims SET label = 'other' \
         WHERE namespace = '{}' AND name = '5' AND id = '{}'",
        cx.namespace(),
        locked.id(),
    );
    let other = OtherSession::begin(&testbed, &relabel).await?;

    let renewed = try_join_all(renewals.iter().map(|it| store.renew(it))).await?;
    assert!(!renewed.contains(&Renewed::Gone));
    let release = |it: &Renewal| Release::new(it.claim.clone(), Duration::ZERO);
    let releases = Vec::from_iter(renewals.iter().map(release));
    let released = try_join_all(releases.iter().map(|it| store.release(it))).await?;
    assert!(!released.contains(&Released::Gone));
    other.commit_slowly().await
}

async fn a_client_that_stalls_in_a_lock_wait_keeps_no_rows(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (database, url) = empty_database(&cx, &testbed, "ALL").await?;
    let link = cx.link().await?;
    let mut linked = url::Url::parse(&link.url)?;
    linked.set_path(&database);
    let (stalled, holder) = (
        cx.open(linked.as_str()).await?,
        claim("x", Mode::Exclusive)?,
    );
    let Acquired::Granted(grant) = stalled.acquire(&holder).await? else {
        anyhow::bail!("a free lock was not granted");
    };
    let relabel = format!("UPDATE {database}.distlock_claims SET label = 'other'");
    let other = OtherSession::begin(&testbed, &relabel).await?;

    // One batch, which locks the counter of "y" and then waits for the row of "x".
    link.proxy.apply(Fault::Hold(Direction::Replies));
    let (newcomer, renewal) = (
        claim("y", Mode::Exclusive)?,
        Renewal::new(holder, grant.token, 1),
    );
    let batch = async { tokio::join!(stalled.acquire(&newcomer), stalled.renew(&renewal)) };
    tokio::select! {
        answers = batch => anyhow::bail!("a held reply arrived: {answers:?}"),
        committed = other.commit_slowly() => committed?,
    }
    let next = cx.open(&url).await?;
    next.acquire(&claim("y", Mode::Exclusive)?).await?;
    Ok(())
}

async fn a_table_lock_is_named_and_piles_up_no_connections(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (database, url) = empty_database(&cx, &testbed, "ALL").await?;
    let client = cx.connect(&url).await?;
    let short = client
        .lock("x")
        .ttl(Duration::from_secs(3))
        .acquire()
        .await?;
    let long = client
        .lock("y")
        .ttl(Duration::from_secs(60))
        .acquire()
        .await?;
    let lock = format!("LOCK TABLES {database}.distlock_claims READ; SELECT 1");
    let mut dump = OtherSession::run(&testbed, &lock).await?;

    short.lost().await;
    let lost = short.release().await.expect_err("the lock was kept");
    let refused = client.lock("z").try_acquire().await;
    for error in [lost, refused.expect_err("a locked table took a claim")] {
        let message = format!("{error:#}");
        assert!(
            message.contains("table lock") && message.contains("--single-transaction"),
            "{message}"
        );
    }
    let count =
        format!("SELECT COUNT(*) FROM information_schema.processlist WHERE db = '{database}'");
    let connections: u32 = sql(&testbed, &count).await?.parse()?;
    // The client's two, and for each one that it has just given up.
    assert!(connections <= 4, "{connections} connections");

    dump.send("UNLOCK TABLES;\n").await?;
    assert!(dump.0.wait().await?.success());
    Ok(long.release().await?)
}

async fn a_read_only_server_is_unavailable(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (database, url) = empty_database(&cx, &testbed, "ALL").await?;
    let admin = "CREATE USER IF NOT EXISTS admin IDENTIFIED BY 'pw'; GRANT ALL ON *.* TO admin";
    sql(&testbed, admin).await?;
    let (_, address) = url.split_once('@').context("no login")?;
    let url = format!("mysql://admin:pw@{address}");
    // A store for each request, so that each meets the change on a connection that is open.
    let open = || cx.open(&url);
    let stores = tokio::try_join!(open(), open(), open(), open())?;
    let (holder, newcomer) = (claim("x", Mode::Exclusive)?, claim("y", Mode::Exclusive)?);
    let Acquired::Granted(grant) = stores.0.acquire(&holder).await? else {
        anyhow::bail!("a free lock was not granted");
    };
    let renewal = Renewal::new(holder.clone(), grant.token, 1);
    let release = Release::new(holder.clone(), Duration::ZERO);
    let rows = format!("SELECT * FROM {database}.distlock_claims");
    let before = sql(&testbed, &format!("SET GLOBAL read_only = 1; {rows}")).await?;
    let errors = [
        stores.0.renew(&renewal).await.err(),
        stores.1.acquire(&newcomer).await.err(),
        stores.2.release(&release).await.err(),
        stores.3.inspect(holder.name()).await.err(),
        connect(&url).await.err(),
    ];
    let after = sql(&testbed, &format!("SET GLOBAL read_only = 0; {rows}")).await?;
    for error in errors {
        let error = error.context("a read-only server served a request")?;
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("read_only"), "{error:?}");
    }
    assert_eq!(before, after);
    assert!(matches!(
        stores.0.renew(&renewal).await?,
        Renewed::ValidFor(_)
    ));
    Ok(())
}

//! Paths, the tables, and other programs that use the file.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use distlock_conformance::{Context, Target};
use distlock_core::backend::{Acquired, Claim, Release, Renewal, Renewed};
use distlock_core::{Client, DistLock, Error, ErrorKind, Mode, Name, Token};
use distlock_sqlite::SqliteStore;
use sqlx::{Connection, Executor};
use tempfile::TempDir;
use tokio::task::JoinSet;

use crate::fixture::{TempFile, open};

pub(crate) fn cases(target: Target<TempFile>) -> Target<TempFile> {
    macro_rules! cases {
        ($($case:ident),* $(,)?) => {
            target$(.case(concat!("file::", stringify!($case)), |_: Context, _: Arc<_>| async {
                $case(TempDir::new()?.path()).await
            }))*
        };
    }
    cases![
        many_clients_create_it_at_once,
        paths_are_relative_or_absolute_and_may_be_escaped,
        bad_urls_name_the_cause,
        a_claim_is_one_row,
        any_text_is_stored_as_typed,
        a_newer_version_is_refused,
        tokens_rise_after_a_step_back_of_the_clock,
        old_and_new_clients_meet_after_it_is_deleted,
        another_programs_transaction_is_waited_for,
        a_symbolic_link_leads_to_the_same_locks,
        a_ticket_knows_its_file_by_any_path,
        a_hard_link_is_refused,
        a_missing_right_is_named,
        a_bad_row_fails_only_its_lock,
        clients_meet_after_some_of_its_files_are_deleted,
        a_deleted_log_does_not_replace_a_newer_one,
    ]
}

async fn a_ticket_knows_its_file_by_any_path(folder: &Path) -> Result<()> {
    let client = async |file| Client::new(connect(folder.join(file)).await?);
    let guard = (client("a.db")
        .await?
        .lock("x")
        .lease(Duration::from_secs(60)))
    .acquire();
    let ticket = guard.await?.into_ticket().await?;
    std::os::unix::fs::symlink(folder.join("a.db"), folder.join("link.db"))?;
    for (file, failure) in [
        ("b.db", Some(ErrorKind::Invalid)),
        ("link.db", None),
        ("link.db", Some(ErrorKind::Lost)),
    ] {
        let released = client(file).await?.release_ticket(&ticket).await;
        assert_eq!(released.err().map(|error| error.kind()), failure, "{file}");
    }
    Ok(())
}

pub(crate) async fn connect(path: impl AsRef<Path>) -> Result<SqliteStore, Error> {
    SqliteStore::connect(&format!("sqlite://{}", path.as_ref().display()).parse()?).await
}

fn claim(name: &str) -> Result<Claim> {
    let lease = Duration::from_secs(60);
    Ok(Claim::new(
        Name::new(name)?,
        Mode::Exclusive,
        lease,
        "test".into(),
    ))
}

async fn take(store: &SqliteStore, claim: &Claim) -> Result<Token> {
    match store.acquire(claim).await? {
        Acquired::Granted(grant) => Ok(grant.token),
        other => bail!("a free lock was not granted: {other:?}"),
    }
}

async fn many_clients_create_it_at_once(directory: &Path) -> Result<()> {
    let mut clients = JoinSet::new();
    for _ in 0..32 {
        let (path, claim) = (directory.join("new/too/locks.db"), claim("x")?);
        clients.spawn(async move {
            connect(path)
                .await?
                .acquire(&claim.with_queueing(false))
                .await
        });
    }
    let answers = clients
        .join_all()
        .await
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?;
    let winners = answers
        .iter()
        .filter(|answer| matches!(answer, Acquired::Granted(_)));
    assert_eq!(winners.count(), 1);
    Ok(())
}

async fn paths_are_relative_or_absolute_and_may_be_escaped(directory: &Path) -> Result<()> {
    take(
        &connect(directory.join("my locks/é.db")).await?,
        &claim("x")?,
    )
    .await?;
    let to_root: PathBuf = std::env::current_dir()?
        .iter()
        .skip(1)
        .map(|_| "..")
        .collect();
    let relative = to_root.join(directory.strip_prefix("/")?);
    let same = connect(relative.join("my%20locks/%C3%A9.db?mode=rw")).await?;
    assert!(matches!(
        same.acquire(&claim("x")?).await?,
        Acquired::Queued(_)
    ));
    Ok(())
}

async fn bad_urls_name_the_cause(directory: &Path) -> Result<()> {
    let text = "someone's notes ".repeat(100);
    std::fs::write(directory.join("notes"), &text)?;
    let at = |name| directory.join(name);
    for (path, kind, cause) in [
        ("".into(), ErrorKind::Invalid, "lacks a path"),
        (":memory:".into(), ErrorKind::Invalid, "memory://"),
        ("~/a?mode=rw".into(), ErrorKind::Invalid, "whole path"),
        ("$HOME/a?mode=rw".into(), ErrorKind::Invalid, "whole path"),
        (at("a?mode=ro"), ErrorKind::Invalid, "mode"),
        (at("a?immutable=1"), ErrorKind::Invalid, "immutable"),
        (at("a?pool_size=1"), ErrorKind::Invalid, "vfs"),
        (at("a#b"), ErrorKind::Invalid, "%23"),
        (at("notes"), ErrorKind::Invalid, "no SQLite database"),
        (at("notes/a"), ErrorKind::Unavailable, "cannot use the path"),
        (at("a?mode=rw"), ErrorKind::Unavailable, "cannot open"),
    ] {
        let error = connect(&path).await.err().context("it opened")?;
        assert_eq!(error.kind(), kind, "{path:?}: {error}");
        assert!(error.to_string().contains(cause), "{path:?}: {error}");
    }
    assert_eq!(std::fs::read_dir(directory)?.count(), 1);
    assert_eq!(std::fs::read_to_string(at("notes"))?, text);
    Ok(())
}

async fn a_claim_is_one_row(directory: &Path) -> Result<()> {
    let (store, claim) = (
        connect(directory.join("db?namespace=shop")).await?,
        claim("x")?,
    );
    let token = take(&store, &claim).await?;
    let mut file = open(&directory.join("db")).await?;
    let rows = "SELECT concat_ws(' ', token, namespace, name, id, mode, label, hold_count, \
                expires_at - queued_at) FROM distlock_claims";
    let stored: Vec<String> = sqlx::query_scalar(rows).fetch_all(&mut file).await?;
    assert_eq!(
        stored,
        [format!("{token} shop x {} 0 test 1 60000000", claim.id())]
    );
    store.release(&Release::new(claim, Duration::ZERO)).await?;
    assert!(file.fetch_all(rows).await?.is_empty());
    Ok(())
}

async fn any_text_is_stored_as_typed(directory: &Path) -> Result<()> {
    const PIECES: &[&str] = &[
        "'", "\"", "\\", ";", "--", "%", "_", "?", " ", "0", "1.0", "a", "A", "é", "🔒",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut name = || {
        (0..random.usize(1..5))
            .map(|_| PIECES[random.usize(..PIECES.len())])
            .collect()
    };
    let names: BTreeSet<String> = (0..60).map(|_| name()).collect();
    let store = connect(directory.join("db")).await?;
    for name in &names {
        take(&store, &claim(name)?).await?;
    }
    for prefix in PIECES.iter().chain([&""]) {
        let listed = store.list(prefix, None).await?.locks;
        let expected = names.iter().filter(|name| name.starts_with(prefix));
        assert!(
            listed.iter().map(|lock| lock.name.as_str()).eq(expected),
            "{prefix:?}"
        );
    }
    Ok(())
}

async fn a_newer_version_is_refused(directory: &Path) -> Result<()> {
    let path = directory.join("db");
    let running = connect(&path).await?;
    open(&path)
        .await?
        .execute("UPDATE distlock_meta SET version = 2")
        .await?;
    for error in [
        running.acquire(&claim("x")?).await.err(),
        connect(&path).await.err(),
    ] {
        let error = error.context("it was not refused")?;
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("version 2"), "{error}");
    }
    Ok(())
}

async fn tokens_rise_after_a_step_back_of_the_clock(directory: &Path) -> Result<()> {
    let path = directory.join("db");
    let first = take(&connect(&path).await?, &claim("x")?).await?;
    let from_the_future = "UPDATE distlock_meta SET last_token = last_token + 86400000000";
    open(&path).await?.execute(from_the_future).await?;
    let second = take(&connect(&path).await?, &claim("y")?).await?;
    assert_eq!(second.get(), first.get() + 86_400_000_000 + 1);
    Ok(())
}

async fn old_and_new_clients_meet_after_it_is_deleted(directory: &Path) -> Result<()> {
    let path = directory.join("data/db");
    let old = connect(&path).await?;
    let holder = claim("x")?;
    let first = take(&old, &holder).await?;
    old.inspect(holder.name()).await?;
    std::fs::remove_dir_all(directory.join("data"))?;
    let second = take(&connect(&path).await?, &claim("x")?).await?;
    assert!(second > first);
    assert_eq!(
        old.inspect(holder.name()).await?.holders[0].token,
        Some(second)
    );
    assert_eq!(
        old.renew(&Renewal::new(holder, first, 1)).await?,
        Renewed::Gone
    );
    assert!(matches!(
        old.acquire(&claim("x")?).await?,
        Acquired::Queued(_)
    ));
    Ok(())
}

async fn another_programs_transaction_is_waited_for(directory: &Path) -> Result<()> {
    let path = directory.join("db");
    let (store, claim) = (connect(&path).await?, claim("x")?);
    let mut other = open(&path).await?;
    let transaction = other.begin_with("BEGIN IMMEDIATE").await?;
    let mut taking = std::pin::pin!(take(&store, &claim));
    let early = tokio::time::timeout(Duration::from_millis(1200), &mut taking).await;
    assert!(early.is_err(), "{early:?}");
    transaction.commit().await?;
    taking.await.map(drop)
}

async fn a_symbolic_link_leads_to_the_same_locks(directory: &Path) -> Result<()> {
    std::fs::create_dir(directory.join("data"))?;
    std::os::unix::fs::symlink("data/db", directory.join("link"))?;
    let linked = connect(directory.join("link")).await?;
    take(&linked, &claim("x")?).await?;
    let direct = connect(directory.join("data/db")).await?;
    assert!(matches!(
        direct.acquire(&claim("x")?).await?,
        Acquired::Queued(_)
    ));
    assert_eq!(
        std::fs::read_dir(directory)?.count(),
        2,
        "a file was made beside the link"
    );
    Ok(())
}

async fn a_hard_link_is_refused(directory: &Path) -> Result<()> {
    let (path, link) = (directory.join("db"), directory.join("link"));
    let (store, holder) = (connect(&path).await?, claim("x")?);
    let token = take(&store, &holder).await?;
    std::fs::hard_link(&path, &link)?;
    let error = connect(&link).await.err().context("it opened")?;
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(error.to_string().contains("symbolic links"), "{error}");
    let renewed = store.renew(&Renewal::new(holder, token, 1)).await?;
    assert!(matches!(renewed, Renewed::ValidFor(_)));
    Ok(())
}

async fn clients_meet_after_some_of_its_files_are_deleted(directory: &Path) -> Result<()> {
    tokio::try_join!(
        meet_after_deleting(directory.join("a"), &["db"]),
        meet_after_deleting(directory.join("b"), &["db-wal", "db-shm"]),
        meet_after_deleting(directory.join("c"), &["db-wal"]),
        meet_after_deleting(directory.join("d"), &["db-shm"]),
    )?;
    Ok(())
}

async fn a_deleted_log_does_not_replace_a_newer_one(directory: &Path) -> Result<()> {
    let (store, holder) = (connect(directory.join("db")).await?, claim("x")?);
    let token = take(&store, &holder).await?;
    store.inspect(holder.name()).await?;
    // As left by a process that came after the deletion, and may have held the lock meanwhile.
    std::fs::write(directory.join("newer"), "")?;
    std::fs::rename(directory.join("newer"), directory.join("db-wal"))?;
    let renewed = store.renew(&Renewal::new(holder, token, 1)).await?;
    assert_eq!(renewed, Renewed::Gone);
    Ok(())
}

async fn meet_after_deleting(directory: PathBuf, files: &[&str]) -> Result<()> {
    let path = directory.join("db");
    let (old, holder) = (connect(&path).await?, claim("x")?);
    let token = take(&old, &holder).await?;
    old.inspect(holder.name()).await?;
    for file in files {
        std::fs::remove_file(directory.join(file))?;
    }
    let new = connect(&path).await?;
    let granted_again = matches!(new.acquire(&claim("x")?).await?, Acquired::Granted(_));
    let renewed = old.renew(&Renewal::new(holder, token, 1)).await?;
    assert_eq!(renewed == Renewed::Gone, granted_again, "{files:?}");
    for (name, first, second) in [("y", &old, &new), ("z", &new, &old)] {
        take(first, &claim(name)?).await?;
        let answer = second.acquire(&claim(name)?).await?;
        assert!(matches!(answer, Acquired::Queued(_)), "{files:?}");
    }
    // Another process finds the files by their names, so all must be there.
    for file in files {
        assert!(directory.join(file).exists(), "{file} is not back");
    }
    Ok(())
}

async fn a_bad_row_fails_only_its_lock(directory: &Path) -> Result<()> {
    let path = directory.join("db");
    let (store, mut file) = (connect(&path).await?, open(&path).await?);
    let insert = "INSERT INTO distlock_claims VALUES (1, '', 'bad', 'junk', 0, '', 1, 0, 1 << 62), \
                  (2, '', CAST(x'62ff' AS TEXT), 'junk', 0, '', 1, 0, 1 << 62)";
    file.execute(insert).await?;
    let (bad, good) = (claim("bad")?, claim("good")?);
    let (refused, granted) = tokio::join!(store.acquire(&bad), take(&store, &good));
    granted?;
    let error = refused.err().context("the bad row was passed over")?;
    assert!(
        error.to_string().contains("token 1 cannot be parsed"),
        "{error}"
    );
    let listed = store.list("", None).await?.locks;
    assert!(listed.iter().map(|lock| &lock.name).eq([good.name()]));

    file.execute("UPDATE distlock_claims SET expires_at = 0")
        .await?;
    _ = store.acquire(&bad).await;
    take(&store, &bad).await.map(drop)
}

async fn a_missing_right_is_named(directory: &Path) -> Result<()> {
    let chmod = |path: &Path, mode| std::fs::set_permissions(path, Permissions::from_mode(mode));
    let path = directory.canonicalize()?.join("db");
    let mut first = open(&path).await?;
    first.execute("PRAGMA journal_mode = WAL").await?;
    first.close().await?;
    chmod(directory, 0o777)?;
    chmod(&path, 0o444)?;
    let error = take_unprivileged(&path)
        .await?
        .err()
        .context("it was granted")?;
    assert_eq!(error.kind(), ErrorKind::Denied);
    let cause = format!("write permission on {path:?}");
    assert!(error.to_string().contains(&cause), "{error}");
    assert_eq!(std::fs::read_dir(directory)?.count(), 1, "files were left");

    chmod(&path, 0o666)?;
    let answer = take_unprivileged(&path).await??;
    assert!(matches!(answer, Acquired::Granted(_)));
    Ok(())
}

/// Root has every right, so it acts as another user, in a thread and those that this starts.
async fn take_unprivileged(path: &Path) -> Result<Result<Acquired, Error>> {
    let (path, claim) = (path.to_owned(), claim("x")?);
    let runtime = tokio::runtime::Handle::current();
    let (reply, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        #[cfg(target_os = "linux")]
        nix::unistd::setfsuid(65534.into());
        _ = reply.send(runtime.block_on(async { connect(path).await?.acquire(&claim).await }));
    });
    Ok(answer.await?)
}

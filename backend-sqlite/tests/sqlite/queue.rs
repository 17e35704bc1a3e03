//! Queues longer than the head that is read of them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::{Context, Target};
use distlock_core::backend::{Acquired, Claim, Release};
use distlock_core::{Client, Mode, Name};
use sqlx::Executor;
use tempfile::TempDir;
use tokio::time::timeout;

use crate::file::connect;
use crate::fixture::{TempFile, open};

pub(crate) fn cases(target: Target<TempFile>) -> Target<TempFile> {
    target
        .case(
            "queue::neither_a_write_nor_a_poll_reads_the_middle",
            neither_a_write_nor_a_poll_reads_the_middle,
        )
        .case(
            "queue::a_writer_past_the_head_keeps_later_readers_out",
            a_writer_past_the_head_keeps_later_readers_out,
        )
}

/// The rows in the middle have ids that cannot be parsed, so whatever reads one fails.
async fn neither_a_write_nor_a_poll_reads_the_middle(_: Context, _: Arc<TempFile>) -> Result<()> {
    let directory = TempDir::new()?;
    let path = directory.path().join("locks.db");
    let client = Client::new(connect(&path).await?)?;
    let mut file = open(&path).await?;
    file.execute(
        "WITH RECURSIVE ranks (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM ranks WHERE n < 200)
         INSERT INTO distlock_claims
         SELECT n, '', 'x', iif(n <= 4, hex(zeroblob(16)) || ':' || n, 'unreadable'),
                0, '', 1, 0, 1 << 60
         FROM ranks",
    )
    .await?;
    assert!(client.status("x").await.is_err());

    // It renews its place only after ten seconds, so until then it is a poll that wakes it.
    let mut waiter = std::pin::pin!(client.lock("x").acquire());
    let queued = timeout(Duration::from_secs(2), &mut waiter).await;
    assert!(queued.is_err(), "it did not wait: {queued:?}");
    let rows = "SELECT count(*) FROM distlock_claims";
    while sqlx::query_scalar::<_, u32>(rows)
        .fetch_one(&mut file)
        .await?
        == 200
    {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    // Moves all the other rows behind the waiter's.
    file.execute(
        "BEGIN IMMEDIATE;
         INSERT INTO distlock_claims
         SELECT token + (1 << 60), namespace, name, id, mode, label, 1, 0, expires_at
         FROM distlock_claims WHERE token <= 200;
         DELETE FROM distlock_claims WHERE token <= 200;
         COMMIT",
    )
    .await?;
    Ok(timeout(Duration::from_secs(5), waiter)
        .await??
        .release()
        .await?)
}

async fn a_writer_past_the_head_keeps_later_readers_out(
    cx: Context,
    _: Arc<TempFile>,
) -> Result<()> {
    let (store, name) = (cx.store().await?, Name::new("x")?);
    let modes = [
        &[Mode::Shared; 40][..],
        &[Mode::Exclusive],
        &[Mode::Shared; 5],
    ]
    .concat();
    let lease = Duration::from_secs(60);
    let claims: Vec<_> = (modes.into_iter())
        .map(|mode| Claim::new(name.clone(), mode, lease, "test".into()))
        .collect();
    let holds =
        async |claim| anyhow::Ok(matches!(store.acquire(claim).await?, Acquired::Granted(_)));
    for _first_then_resent in 0..2 {
        for (place, claim) in claims.iter().enumerate() {
            assert_eq!(holds(claim).await?, place < 40, "claim {place}");
        }
    }
    store
        .release(&Release::new(claims[40].clone(), Duration::ZERO))
        .await?;
    assert!(holds(&claims[45]).await?);
    Ok(())
}

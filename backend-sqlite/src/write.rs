//! A batch of requests as one write transaction.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use distlock_core::backend::{
    Acquired, Carrier, Claim, ClaimId, Doorbells, Queue, QueuedClaim, Release, Released, Renewal,
    Renewed, async_trait,
};
use distlock_core::{Name, Result, Token};
use sqlx::{Connection, SqliteConnection};

use crate::connection::{Database, Write};
use crate::error::Failure;
use crate::layout::{self, micros};

pub(crate) enum Request {
    Acquire(Claim),
    Renew(Renewal),
    Release(Release),
    Evict(Name, ClaimId),
}

pub(crate) enum Reply {
    Acquired(Acquired),
    Renewed(Renewed),
    Released(Released),
}

impl Request {
    fn name(&self) -> &Name {
        match self {
            Self::Acquire(claim)
            | Self::Renew(Renewal { claim, .. })
            | Self::Release(Release { claim, .. }) => claim.name(),
            Self::Evict(name, _) => name,
        }
    }

    fn apply(&self, queue: &mut Queue, next_token: impl FnOnce() -> Token) -> Reply {
        match self {
            Self::Acquire(claim) => Reply::Acquired(queue.acquire(claim, next_token)),
            Self::Renew(renewal) => Reply::Renewed(queue.renew(renewal)),
            Self::Release(release) => Reply::Released(queue.release(release)),
            Self::Evict(_, id) => Reply::Released(queue.evict(*id)),
        }
    }
}

/// Writes batches to one namespace of the file.
#[derive(Clone, Debug)]
pub(crate) struct Writer {
    pub(crate) database: Arc<Database>,
    pub(crate) namespace: Arc<str>,
    pub(crate) doorbells: Doorbells,
}

#[async_trait]
impl Carrier for Writer {
    type Request = Request;
    type Reply = Reply;

    async fn carry(&self, requests: Vec<Request>) -> Result<Vec<Reply>> {
        let writer = self.clone();
        self.database.write(Batch { writer, requests }).await
    }
}

struct Batch {
    writer: Writer,
    requests: Vec<Request>,
}

impl Write for Batch {
    type Output = Vec<Reply>;

    async fn run(&self, connection: &mut SqliteConnection) -> Result<Vec<Reply>, Failure> {
        let namespace = &self.writer.namespace;
        let mut names: Vec<_> = self.requests.iter().map(|r| r.name().clone()).collect();
        names.sort();
        names.dedup();

        let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
        // Read with the file locked, so that time runs in the order of the commits.
        let now = layout::now();
        let stored_token = layout::last_token(&mut transaction).await?;
        let mut stored = layout::load(&mut transaction, namespace, &names).await?;

        let mut last_token = stored_token;
        let mut queues = BTreeMap::new();
        let mut replies = Vec::new();
        for request in &self.requests {
            let queue = queues.entry(request.name()).or_insert_with(|| {
                Queue::new(stored.get(request.name()).cloned().unwrap_or_default(), now)
            });
            replies.push(request.apply(queue, || {
                // Following the clock keeps tokens rising even if the file is deleted.
                last_token = micros(now).max(last_token + 1);
                Token::new(last_token)
            }));
        }

        let mut committed = Vec::new();
        for (name, queue) in queues {
            let before = stored.remove(name).unwrap_or_default();
            let after = queue.into_claims();
            save(&mut transaction, namespace, name, before, &after).await?;
            committed.push(Queue::new(after, now));
        }
        if last_token != stored_token {
            record_token_and_sweep(&mut transaction, last_token, micros(now)).await?;
        }
        transaction.commit().await?;
        (committed.iter()).for_each(|queue| self.writer.doorbells.ring_holders(queue));
        Ok(replies)
    }
}

/// Stores what differs between a lock's rows and its claims.
async fn save(
    connection: &mut SqliteConnection,
    namespace: &str,
    name: &Name,
    before: Vec<QueuedClaim>,
    after: &[QueuedClaim],
) -> sqlx::Result<()> {
    let mut before: HashMap<_, _> = (before.into_iter().map(|row| (row.token, row))).collect();
    for claim in after {
        if before.remove(&claim.token).as_ref() == Some(claim) {
            continue;
        }
        sqlx::query(
            "INSERT INTO distlock_claims VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)
             ON CONFLICT (token) DO UPDATE SET hold_count = ?7, expires_at = ?9",
        )
        .bind(claim.token.get())
        .bind(namespace)
        .bind(name.as_str())
        .bind(claim.id.to_string())
        .bind(claim.mode.code())
        .bind(&claim.label)
        .bind(claim.hold_count)
        .bind(micros(claim.queued_at))
        .bind(micros(claim.expires_at))
        .execute(&mut *connection)
        .await?;
    }
    for token in before.into_keys() {
        sqlx::query("DELETE FROM distlock_claims WHERE token = ?")
            .bind(token.get())
            .execute(&mut *connection)
            .await?;
    }
    Ok(())
}

/// Each batch that adds claims also deletes expired ones of any lock, more than it could add.
async fn record_token_and_sweep(
    connection: &mut SqliteConnection,
    last_token: i64,
    now: i64,
) -> sqlx::Result<()> {
    sqlx::query(
        "UPDATE distlock_meta SET last_token = ?1;
         DELETE FROM distlock_claims WHERE token IN
             (SELECT token FROM distlock_claims WHERE expires_at <= ?2 LIMIT 1000)",
    )
    .bind(last_token)
    .bind(now)
    .execute(connection)
    .await
    .map(drop)
}

//! A batch of writes as one transaction, and its reads as another.

use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::backend::{
    Batcher, Carrier, ClaimId, ManagedConnection, Priority, Waiters, Wake, async_trait,
};
use distlock_core::{Result, Token};
use parking_lot::Mutex;
use sqlx::postgres::PgRow;

use crate::connection::{Connection, PostgresDialer};
use crate::error::{from_driver, not_understood};
use crate::layout::{self, Namespace, Outcome, ROWS_PER_SWEEP, Write};

/// Keeps a transaction's replies within a socket's buffer, so that the server reaches the commit
/// even if the client has stopped reading.
const MAX_BATCH: usize = 256;
const SWEEP_EVERY: Duration = Duration::from_secs(5);

pub(crate) enum Job {
    Write(Write),
    /// One `SELECT`.
    Read(String),
}

pub(crate) enum Done {
    Written(Outcome),
    Read(Vec<PgRow>),
}

/// Whom to tell that a claim now holds.
#[derive(Clone, Default)]
pub(crate) struct Recipients {
    /// Claims whose `acquire` is under way. The news can overtake the answer that they must wait.
    pub(crate) asking: Waiters,
    pub(crate) waiting: Waiters,
}

impl Recipients {
    /// In the order in which a claim passes through the two, so that it cannot slip between.
    pub(crate) fn grant(&self, id: ClaimId, token: Token) {
        self.asking.wake(id, Wake::Granted(token));
        self.waiting.wake(id, Wake::Granted(token));
    }
}

/// One connection, and the batches that wait for it. A batch shares its commit, which is what
/// limits the server.
pub(crate) type Batches = Batcher<TransactionCarrier>;

pub(crate) async fn write(batches: &Batches, write: Write) -> Result<Outcome> {
    match batches.submit(Job::Write(write)).await?? {
        Done::Written(outcome) => Ok(outcome),
        Done::Read(_) => Err(not_understood()),
    }
}

pub(crate) async fn select(batches: &Batches, sql: impl Into<String>) -> Result<Vec<PgRow>> {
    match batches.submit(Job::Read(sql.into())).await?? {
        Done::Read(rows) => Ok(rows),
        Done::Written(_) => Err(not_understood()),
    }
}

pub(crate) struct TransactionCarrier {
    pub(crate) connection: ManagedConnection<PostgresDialer>,
    pub(crate) namespace: Namespace,
    pub(crate) recipients: Recipients,
    next_sweep: Mutex<Instant>,
}

impl TransactionCarrier {
    pub(crate) fn batches(
        connection: ManagedConnection<PostgresDialer>,
        namespace: Namespace,
        recipients: Recipients,
    ) -> Arc<Batches> {
        let carrier = Self {
            connection,
            namespace,
            recipients,
            next_sweep: Mutex::new(Instant::now()),
        };
        Arc::new(Batcher::new(carrier, 1, MAX_BATCH))
    }

    async fn write(&self, connection: &Connection, writes: &[&Write]) -> Result<Vec<Done>> {
        let mut sql = self.namespace.write(writes);
        let adds = writes.iter().any(|write| matches!(write, Write::Acquire(_)));
        let sweeps = adds && *self.next_sweep.lock() <= Instant::now();
        if sweeps {
            sql = format!("{sql}; {}", layout::sweep());
        }
        let statements = connection.run(&sql).await.map_err(from_driver)?;
        let swept_all = statements.last().is_some_and(|it| it.rows_affected < ROWS_PER_SWEEP as u64);
        if sweeps && swept_all {
            *self.next_sweep.lock() = Instant::now() + SWEEP_EVERY;
        }
        let mut replies = Vec::with_capacity(writes.len());
        for row in statements.iter().flat_map(|statement| &statement.rows) {
            match Outcome::parse(row)? {
                Outcome::Next(id, token) => self.recipients.grant(id, token),
                outcome => replies.push(Done::Written(outcome)),
            }
        }
        Ok(replies)
    }
}

#[async_trait]
impl Carrier for TransactionCarrier {
    type Request = Job;
    type Reply = Result<Done>;

    async fn carry(&self, jobs: Vec<Job>) -> Result<Vec<Result<Done>>> {
        let (mut writes, mut reads) = (Vec::new(), Vec::new());
        for (at, job) in jobs.iter().enumerate() {
            match job {
                Job::Write(write) => writes.push((at, write)),
                Job::Read(sql) => reads.push((at, sql.as_str())),
            }
        }
        writes.sort_by_key(|(_, write)| write.row());
        let (write_positions, writes): (Vec<_>, Vec<_>) = writes.into_iter().unzip();
        let (read_positions, reads): (Vec<_>, Vec<_>) = reads.into_iter().unzip();

        let mut replies = Vec::from_iter(jobs.iter().map(|_| None));
        if !writes.is_empty() {
            let write = |connection: Arc<_>| async move { self.write(&connection, &writes).await };
            let done = self.connection.exchange(write).await?;
            for (at, done) in write_positions.into_iter().zip(done) {
                replies[at] = Some(Ok(done));
            }
        }
        // Apart from the writes, since a long reply that nobody reads would keep their rows locked.
        let mut failure = None;
        if !reads.is_empty() {
            let read = |connection: Arc<Connection>| async move {
                connection.run(&reads.join(";")).await.map_err(from_driver)
            };
            match self.connection.exchange(read).await {
                Ok(statements) => {
                    for (at, statement) in read_positions.into_iter().zip(statements) {
                        replies[at] = Some(Ok(Done::Read(statement.rows)));
                    }
                }
                Err(error) => failure = Some(error),
            }
        }
        let unanswered = || Err(failure.clone().unwrap_or_else(not_understood));
        Ok(replies.into_iter().map(|reply| reply.unwrap_or_else(unanswered)).collect())
    }

    fn priority(&self, job: &Job) -> Priority {
        match job {
            Job::Write(Write::Renew(_)) => Priority::Renewal,
            Job::Write(Write::Release(_) | Write::Evict(..)) => Priority::Release,
            _ => Priority::Other,
        }
    }
}

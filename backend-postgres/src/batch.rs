//! A batch of jobs as few transactions: usually one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::backend::{
    Batcher, Carrier, ClaimId, ManagedConnection, Priority, Waiters, Wake, async_trait,
};
use distlock_core::{Name, Result, Token};
use parking_lot::Mutex;
use sqlx::postgres::PgRow;

use crate::connection::{Connection, PostgresDialer, Statement};
use crate::error::{from_driver, is_missing_statement, not_understood};
use crate::layout::{self, Namespace, Outcome, ROWS_PER_SWEEP, Write, column};

/// Keeps a transaction's replies within a socket's buffer, so that the server reaches the commit
/// even if the client has stopped reading.
const MAX_BATCH: usize = 256;
const SWEEP_EVERY: Duration = Duration::from_secs(5);

pub(crate) enum Job {
    Write(Write),
    /// One `SELECT`.
    Read(String),
}

/// Jobs of one kind share a transaction. Kinds are sent in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// Sent apart from other writes, which can time out waiting for a counter.
    Renewal,
    Write,
    /// Sent apart from writes, since a long reply that nobody reads would keep their rows locked.
    Read,
}

impl Job {
    fn kind(&self) -> Kind {
        match self {
            Self::Write(Write::Renew(_)) => Kind::Renewal,
            Self::Write(_) => Kind::Write,
            Self::Read(_) => Kind::Read,
        }
    }

    fn order(&self) -> (Kind, Option<(&Name, ClaimId)>) {
        match self {
            Self::Write(write) => (self.kind(), Some(write.row())),
            Self::Read(_) => (self.kind(), None),
        }
    }
}

pub(crate) enum Answer {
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

/// One connection, and the jobs that wait for it. Commits limit the server's rate, so a batch
/// shares one.
pub(crate) type Batches = Batcher<TransactionCarrier>;

pub(crate) async fn write(batches: &Batches, write: Write) -> Result<Outcome> {
    match batches.submit(Job::Write(write)).await?? {
        Answer::Written(outcome) => Ok(outcome),
        Answer::Read(_) => Err(not_understood()),
    }
}

pub(crate) async fn select(batches: &Batches, sql: impl Into<String>) -> Result<Vec<PgRow>> {
    match batches.submit(Job::Read(sql.into())).await?? {
        Answer::Read(rows) => Ok(rows),
        Answer::Written(_) => Err(not_understood()),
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

    /// Sends jobs of one kind.
    async fn send(&self, connection: &Connection, jobs: &[(usize, Job)]) -> Result<Vec<Answer>> {
        let (mut writes, mut reads) = (Vec::new(), Vec::new());
        for (_, job) in jobs {
            match job {
                Job::Write(write) => writes.push(write),
                Job::Read(sql) => reads.push(sql.as_str()),
            }
        }
        let done = if reads.is_empty() {
            self.write(connection, &writes).await?
        } else {
            let statements = connection
                .run(&reads.join(";"))
                .await
                .map_err(from_driver)?;
            statements
                .into_iter()
                .map(|it| Answer::Read(it.rows))
                .collect()
        };
        (done.len() == jobs.len())
            .then_some(done)
            .ok_or_else(not_understood)
    }

    async fn write(&self, connection: &Connection, writes: &[&Write]) -> Result<Vec<Answer>> {
        let adds = writes
            .iter()
            .any(|write| matches!(write, Write::Acquire(_)));
        let statements = if adds && *self.next_sweep.lock() <= Instant::now() {
            self.write_and_sweep(connection, writes).await
        } else {
            self.write_only(connection, writes).await
        };
        let statements = statements.map_err(from_driver)?;
        let row = statements.first().and_then(|it| it.rows.first());
        let answers: &str = column(row.ok_or_else(not_understood)?, 0)?;
        let read = |answer| {
            let (outcome, handed_over) = Outcome::parse(answer)?;
            handed_over.for_each(|(id, token)| self.recipients.grant(id, token));
            Ok(Answer::Written(outcome))
        };
        answers.split(';').map(read).collect()
    }

    async fn write_only(
        &self,
        connection: &Connection,
        writes: &[&Write],
    ) -> sqlx::Result<Vec<Statement>> {
        if let (Some(prepared), [write]) = (&connection.prepared, writes)
            && !matches!(write, Write::Renew(_))
        {
            let sql = self.namespace.write_prepared(prepared, write);
            match connection.run_without_prelude(sql).await {
                Err(error) if is_missing_statement(&error) => {}
                statements => return statements,
            }
        }
        connection.run(&self.namespace.write(writes)).await
    }

    async fn write_and_sweep(
        &self,
        connection: &Connection,
        writes: &[&Write],
    ) -> sqlx::Result<Vec<Statement>> {
        let sql = format!("{}; {}", self.namespace.write(writes), layout::sweep());
        let statements = connection.run(&sql).await?;
        if (statements.last()).is_some_and(|it| it.rows_affected < ROWS_PER_SWEEP as u64) {
            *self.next_sweep.lock() = Instant::now() + SWEEP_EVERY;
        }
        Ok(statements)
    }
}

#[async_trait]
impl Carrier for TransactionCarrier {
    type Request = Job;
    type Reply = Result<Answer>;

    async fn carry(&self, jobs: Vec<Job>) -> Result<Vec<Result<Answer>>> {
        let mut jobs = Vec::from_iter(jobs.into_iter().enumerate());
        jobs.sort_by(|(_, a), (_, b)| a.order().cmp(&b.order()));
        let mut replies: Vec<(usize, Result<Answer>)> = Vec::with_capacity(jobs.len());
        for jobs in jobs.chunk_by(|(_, a), (_, b)| a.kind() == b.kind()) {
            let send = |connection: Arc<_>| async move { self.send(&connection, jobs).await };
            let done = match replies.last() {
                // After a failure, dialling again for the rest would delay every caller's error.
                Some((_, Err(error))) => Err(error.clone()),
                _ => self.connection.exchange(send).await,
            };
            let positions = jobs.iter().map(|&(position, _)| position);
            match done {
                Ok(done) => replies.extend(positions.zip(done.into_iter().map(Ok))),
                Err(error) => replies.extend(positions.map(|at| (at, Err(error.clone())))),
            }
        }
        replies.sort_by_key(|&(position, _)| position);
        Ok(replies.into_iter().map(|(_, reply)| reply).collect())
    }

    fn priority(&self, job: &Job) -> Priority {
        match job {
            Job::Write(Write::Renew(_)) => Priority::Renewal,
            Job::Write(Write::Release(_) | Write::Evict(..)) => Priority::Release,
            _ => Priority::Other,
        }
    }
}

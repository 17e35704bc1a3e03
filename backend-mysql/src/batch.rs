//! A batch of jobs as one packet and one commit.

use std::sync::Arc;

use distlock_core::backend::{Batcher, Carrier, Claim, ClaimId, Priority, Progress, async_trait};
use distlock_core::{Error, Name, Result};
use parking_lot::Mutex;
use sqlx::mysql::MySqlRow;
use sqlx::{Executor, MySqlConnection};

use crate::bells::{self, Bells};
use crate::connection::{Packet, Position, REQUIRE_WRITABLE, Server};
use crate::error::{from_driver, is_contention};
use crate::layout::{Namespace, RowKey};
use crate::read::{Extent, Reads, View};
use crate::sweep::{self, Sweeper};

/// Keeps a transaction's replies within a socket's buffer, so that the server reaches `COMMIT` even
/// if the client has stopped reading.
const MAX_BATCH: usize = 256;
const MAX_TRIES: u32 = 8;

/// A lock-wait timeout ends the packet with its transaction open. If the client has stalled by
/// then, the server must hang up, or the rows would stay locked for hours.
const IMPATIENT: &str = "SET SESSION wait_timeout = 1";
const PATIENT: &str = "SET SESSION wait_timeout = DEFAULT";

/// A write, a read, or a write and then a read.
#[derive(Default)]
pub(crate) struct Job {
    pub(crate) step: Option<Step>,
    /// Queues to read once the batch has committed.
    pub(crate) reads: Vec<(Name, Extent)>,
}

impl Job {
    fn needs_primary(&self) -> bool {
        !matches!(self.step, None | Some(Step::Estimate(_))) || !self.reads.is_empty()
    }
}

pub(crate) enum Step {
    Add {
        claim: Claim,
        /// Rows to delete first, if they are still expired.
        expired: Vec<RowKey>,
    },
    Change {
        row: (Name, ClaimId),
        sql: String,
    },
    /// A change after which the claim's bell is to ring.
    Remove {
        row: (Name, ClaimId),
        sql: String,
    },
    Select(String),
    /// A select that only sets the pace of a poll, so that even a replica's answer does no harm.
    Estimate(String),
}

pub(crate) struct Done {
    /// Whether the change or removal found its row.
    pub(crate) matched: bool,
    pub(crate) selected: Vec<MySqlRow>,
    /// One for each of the job's reads.
    pub(crate) views: Vec<Result<Arc<View>>>,
}

/// One connection, and the batches that take turns on it. Bells belong to a connection, so there
/// is only one; a batch shares its commit, which is what limits the server.
pub(crate) type Line = Batcher<Courier>;

pub(crate) struct Courier {
    pub(crate) server: Arc<Server>,
    pub(crate) namespace: Namespace,
    pub(crate) bells: Bells,
    /// Empty while in use. A connection whose exchange was cut or failed never comes back.
    idle: Mutex<Option<MySqlConnection>>,
    sweeper: Sweeper,
    pub(crate) progress: Progress,
}

impl Courier {
    pub(crate) fn line(server: Arc<Server>, namespace: Namespace) -> Arc<Line> {
        let courier = Self {
            server,
            namespace,
            bells: Bells::default(),
            idle: Mutex::default(),
            sweeper: Sweeper::default(),
            progress: Progress::default(),
        };
        Arc::new(Batcher::new(courier, 1, MAX_BATCH))
    }

    pub(crate) fn hang_up(&self) {
        self.idle.lock().take();
        self.progress.give_up();
    }

    async fn connection(&self) -> Result<MySqlConnection> {
        if let Some(connection) = self.idle.lock().take() {
            return Ok(connection);
        }
        self.progress.allow_for_dialing();
        let connection = self.server.dial().await?;
        self.bells.reset();
        Ok(connection)
    }

    fn plan(&self, jobs: &[Job], to_ring: &mut Vec<ClaimId>) -> (Packet, Plan) {
        let (mut packet, mut plan) = (Packet::default(), Plan::default());
        let mut claims = Vec::new();
        let mut to_delete = self.sweeper.take_found();
        let mut changes = Vec::new();
        let mut removed = Vec::new();
        let mut selects = Vec::new();
        for (index, job) in jobs.iter().enumerate() {
            match &job.step {
                Some(Step::Add { claim, expired }) => {
                    claims.push(claim);
                    to_delete.extend(expired.iter().cloned());
                }
                Some(Step::Change { row, sql }) => changes.push((row, index, sql)),
                Some(Step::Remove { row, sql }) => {
                    changes.push((row, index, sql));
                    removed.push(row.1);
                }
                Some(Step::Select(sql) | Step::Estimate(sql)) => selects.push((index, sql)),
                None => {}
            }
            (job.reads.iter()).for_each(|(name, extent)| plan.reads.want(name, *extent));
        }
        plan.steps = vec![None; jobs.len()];

        // Before the rows, so that whoever reads a claim finds its bell.
        (self.bells).hang(claims.iter().map(|claim| claim.id()), &mut packet);

        let transaction = !claims.is_empty() || !to_delete.is_empty() || changes.len() > 1;
        if transaction {
            packet.push(format_args!("{IMPATIENT}, {REQUIRE_WRITABLE}"));
            packet.push("START TRANSACTION");
        } else if jobs.iter().any(Job::needs_primary) {
            // A read can grant too: it tells a waiter that its turn has come.
            packet.push(format_args!("SET {REQUIRE_WRITABLE}"));
        }
        if !to_delete.is_empty() {
            packet.push(sweep::delete(&to_delete));
        }
        for statement in self.namespace.add(&claims) {
            packet.push(statement);
        }
        // One order for all batches makes deadlocks rare.
        changes.sort();
        let renews = changes.len() > removed.len();
        for (_, index, sql) in changes {
            plan.steps[index] = Some(packet.push(sql));
        }
        // Asked again, because a commit made after a demotion may never reach the new primary.
        if transaction {
            packet.push("COMMIT");
            packet.push(format_args!("{PATIENT}, {REQUIRE_WRITABLE}"));
        } else if renews {
            packet.push(format_args!("SET {REQUIRE_WRITABLE}"));
        }

        (removed.into_iter()).for_each(|id| _ = self.bells.ring_later(id));
        to_ring.extend(self.bells.take_due());
        bells::ring(to_ring, &mut packet);
        plan.reads.push_to(&mut packet, &self.namespace);
        for (index, sql) in selects {
            plan.steps[index] = Some(packet.push(sql));
        }
        if !claims.is_empty() {
            plan.search = self.sweeper.search().map(|sql| packet.push(sql));
        }
        (packet, plan)
    }
}

/// Where in a packet's outcomes the answers are.
#[derive(Default)]
struct Plan {
    steps: Vec<Option<Position>>,
    reads: Reads,
    search: Option<Position>,
}

#[async_trait]
impl Carrier for Courier {
    type Request = Job;
    type Reply = Done;

    async fn carry(&self, jobs: Vec<Job>) -> Result<Vec<Done>> {
        self.progress.track(self.run(jobs)).await
    }

    fn priority(&self, job: &Job) -> Priority {
        match job.step {
            Some(Step::Change { .. }) => Priority::Renewal,
            Some(Step::Remove { .. }) => Priority::Release,
            _ => Priority::Other,
        }
    }
}

impl Courier {
    async fn run(&self, jobs: Vec<Job>) -> Result<Vec<Done>> {
        // An acquire can take several jobs, so only of a removal is it sure that nothing was sent.
        let only_removals = (jobs.iter()).all(|job| matches!(job.step, Some(Step::Remove { .. })));
        let connecting = self.connection().await;
        let mut connection = connecting.map_err(|error| error.with_unsent(only_removals))?;
        let mut to_ring = Vec::new();
        for _ in 0..MAX_TRIES {
            let (packet, plan) = self.plan(&jobs, &mut to_ring);
            let mut outcomes = match packet.send(&mut connection).await {
                Ok(outcomes) => outcomes,
                Err(error) if is_contention(&error) => {
                    tracing::debug!(%error, "sending a batch again");
                    connection.execute("ROLLBACK").await.map_err(from_driver)?;
                    continue;
                }
                Err(error) => return Err(from_driver(error)),
            };
            *self.idle.lock() = Some(connection);

            if let Some(at) = plan.search {
                self.sweeper.found(&outcomes[at].rows);
            }
            let views = plan.reads.views(&outcomes);
            let done = |(job, step): (&Job, Option<Position>)| Done {
                matched: step.is_some_and(|at| outcomes[at].rows_matched > 0),
                selected: step.map_or(Vec::new(), |at| std::mem::take(&mut outcomes[at].rows)),
                views: (job.reads.iter().map(|(name, _)| views[name].clone())).collect(),
            };
            return Ok(jobs.iter().zip(plan.steps).map(done).collect());
        }
        Err(Error::unavailable(
            "another transaction keeps distlock's rows locked",
        ))
    }
}

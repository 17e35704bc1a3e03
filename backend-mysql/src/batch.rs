//! A batch of jobs as one packet and one commit.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use distlock_core::backend::{Batcher, Carrier, Claim, ManagedConnection, Priority, async_trait};
use distlock_core::{Name, Result};
use sqlx::mysql::MySqlRow;

use crate::change::Changes;
use crate::connection::{Connection, MySqlDialer, Packet, Position, REQUIRE_WRITABLE};
use crate::error::{from_driver, is_contention, table_locked};
use crate::layout::{Change, Namespace, RowKey};
use crate::named_locks::NamedLocks;
use crate::read::{Extent, Reads, View};
use crate::sweep::{self, Sweeper};

/// Keeps a transaction's replies within a socket's buffer, so that the server reaches `COMMIT` even
/// if the client has stopped reading.
const MAX_BATCH: usize = 256;
const MAX_TRIES: u32 = 8;

/// A lock-wait timeout ends the packet with its transaction open. If the client has stalled by
/// then, the server must close the connection, or the rows would stay locked for hours.
const SHORT_IDLE_TIMEOUT: &str = "SET SESSION wait_timeout = 1";
const DEFAULT_IDLE_TIMEOUT: &str = "SET SESSION wait_timeout = DEFAULT";

/// Fails if writes would wait for a table lock, and touches no row. A write itself would wait for
/// a second, which a client with a short lease takes for silence. MySQL goes by the hint, and
/// MariaDB by `NOWAIT`.
const REQUIRE_NO_TABLE_LOCK: &str =
    "SELECT /*+ MAX_EXECUTION_TIME(200) */ 1 FROM distlock_claims LIMIT 0 FOR UPDATE NOWAIT";

/// A write, a read, or a write and then a read.
#[derive(Default)]
pub(crate) struct Job {
    pub(crate) step: Option<Step>,
    /// Queues to read once the batch has committed.
    pub(crate) reads: Vec<(Name, Extent)>,
}

impl Job {
    fn writes(&self) -> bool {
        !matches!(self.step, None | Some(Step::Select(_) | Step::Estimate(_)))
    }

    fn needs_primary(&self) -> bool {
        !matches!(self.step, None | Some(Step::Estimate(_))) || !self.reads.is_empty()
    }
}

impl From<Step> for Job {
    fn from(step: Step) -> Self {
        let (step, reads) = (Some(step), Vec::new());
        Self { step, reads }
    }
}

pub(crate) enum Step {
    Add {
        claim: Claim,
        /// Rows to delete first, if they are still expired.
        expired: Vec<RowKey>,
    },
    Extend(Change),
    /// A change after which the claim's named lock is released.
    Remove(Change),
    /// A statement of its own, after the batch's transaction.
    Select(String),
    /// A select that only sets the pace of a poll, so that even a replica's answer does no harm.
    Estimate(String),
}

pub(crate) struct Done {
    /// Whether the extension or removal found its row.
    pub(crate) matched: bool,
    pub(crate) selected: Vec<MySqlRow>,
    /// One for each of the job's reads.
    pub(crate) views: Vec<Result<Arc<View>>>,
}

/// One connection, and the batches that wait for it. Named locks belong to a connection, so there
/// is only one; a batch shares its commit, which is what limits the server.
pub(crate) type Batches = Batcher<PacketCarrier>;

pub(crate) async fn select(batches: &Batches, sql: impl Into<String>) -> Result<Vec<MySqlRow>> {
    let step = Step::Select(sql.into());
    Ok(batches.submit(step.into()).await?.selected)
}

pub(crate) struct PacketCarrier {
    pub(crate) connection: ManagedConnection<MySqlDialer>,
    pub(crate) namespace: Namespace,
    sweeper: Sweeper,
    /// Whether the last packet with writes failed or went unanswered.
    write_failed: AtomicBool,
}

impl PacketCarrier {
    pub(crate) fn batches(
        connection: ManagedConnection<MySqlDialer>,
        namespace: Namespace,
    ) -> Arc<Batches> {
        let carrier = Self {
            connection,
            namespace,
            sweeper: Sweeper::default(),
            write_failed: AtomicBool::new(false),
        };
        Arc::new(Batcher::new(carrier, 1, MAX_BATCH))
    }

    async fn send_with_retries(&self, connection: &Connection, jobs: &[Job]) -> Result<Vec<Done>> {
        let writes = jobs.iter().any(Job::writes);
        let mut tries = 0;
        loop {
            tries += 1;
            if writes && self.write_failed.swap(true, Relaxed) {
                (connection.run(REQUIRE_NO_TABLE_LOCK).await).map_err(table_locked)?;
            }
            match self.send(connection, jobs).await {
                Ok(done) => {
                    self.write_failed.fetch_and(!writes, Relaxed);
                    return Ok(done);
                }
                Err(error) if is_contention(&error) => {
                    tracing::debug!("a batch met another session's locks: {error:#}");
                    let roll_back = format!("ROLLBACK; {DEFAULT_IDLE_TIMEOUT}");
                    connection.run(roll_back).await.map_err(from_driver)?;
                    if tries == MAX_TRIES {
                        return Err(error);
                    }
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn send(&self, connection: &Connection, jobs: &[Job]) -> Result<Vec<Done>> {
        let (packet, plan) = self.plan(jobs, &mut connection.named_locks.lock());
        let mut outcomes = connection.send(packet).await?;
        (connection.named_locks.lock()).note_released(plan.named_locks_released);
        if let Some(at) = plan.search {
            self.sweeper.found(&outcomes[at].rows);
        }
        let views = plan.reads.views(&outcomes);
        let matched = plan.changes.matched(&outcomes);
        let done = |(index, job): (usize, &Job)| Done {
            matched: matched.contains(&index),
            selected: (plan.selects.get(&index))
                .map_or(Vec::new(), |&at| std::mem::take(&mut outcomes[at].rows)),
            views: (job.reads.iter().map(|(name, _)| views[name].clone())).collect(),
        };
        Ok(jobs.iter().enumerate().map(done).collect())
    }

    fn plan<'a>(&self, jobs: &'a [Job], named_locks: &mut NamedLocks) -> (Packet, Plan<'a>) {
        let (mut packet, mut plan) = (Packet::default(), Plan::default());
        let mut claims = Vec::new();
        let mut to_delete = self.sweeper.take_found();
        let mut changes = Vec::new();
        let mut renews = false;
        let mut selects = Vec::new();
        for (index, job) in jobs.iter().enumerate() {
            match &job.step {
                Some(Step::Add { claim, expired }) => {
                    claims.push(claim);
                    to_delete.extend(expired.iter().cloned());
                }
                Some(Step::Extend(change)) => {
                    changes.push((change, index));
                    renews = true;
                }
                Some(Step::Remove(change)) => {
                    changes.push((change, index));
                    named_locks.release_later(change.id);
                }
                Some(Step::Select(sql) | Step::Estimate(sql)) => selects.push((index, sql)),
                None => {}
            }
            (job.reads.iter()).for_each(|(name, extent)| plan.reads.want(name, *extent));
        }

        // Before the rows, so that whoever reads a claim finds its named lock.
        packet.extend(named_locks.take(claims.iter().map(|claim| claim.id())));

        let transaction = !claims.is_empty() || !to_delete.is_empty() || changes.len() > 1;
        if transaction {
            packet.push(format_args!("{SHORT_IDLE_TIMEOUT}, {REQUIRE_WRITABLE}"));
            packet.push("START TRANSACTION");
        } else if jobs.iter().any(Job::needs_primary) {
            // A read can grant too: it tells a waiter that it holds.
            packet.push(format_args!("SET {REQUIRE_WRITABLE}"));
        }
        if !to_delete.is_empty() {
            packet.push(sweep::delete(&to_delete));
        }
        // Adding locks counters, which other clients wait for until the commit. So it comes last,
        // except for changes to the very claims that it adds.
        let added: HashSet<_> = claims.iter().map(|claim| claim.id()).collect();
        let (after, before) = (changes.into_iter()).partition(|(it, _)| added.contains(&it.id));
        plan.changes.push_to(&mut packet, before);
        packet.extend(self.namespace.add(&claims));
        plan.changes.push_to(&mut packet, after);
        // Asked again, because a commit made after a demotion may never reach the new primary.
        if transaction {
            packet.push("COMMIT");
            packet.push(format_args!("{DEFAULT_IDLE_TIMEOUT}, {REQUIRE_WRITABLE}"));
        } else if renews {
            packet.push(format_args!("SET {REQUIRE_WRITABLE}"));
        }

        let (release, count) = named_locks.release_due();
        packet.extend(release);
        plan.named_locks_released = count;
        plan.reads.push_to(&mut packet, &self.namespace);
        for (index, sql) in selects {
            plan.selects.insert(index, packet.push(sql));
        }
        if !claims.is_empty() {
            plan.search = self.sweeper.search().map(|sql| packet.push(sql));
        }
        (packet, plan)
    }
}

/// Where in a packet's outcomes the answers are.
#[derive(Default)]
struct Plan<'a> {
    changes: Changes<'a>,
    /// By the number of their job.
    selects: HashMap<usize, Position>,
    reads: Reads,
    search: Option<Position>,
    named_locks_released: usize,
}

#[async_trait]
impl Carrier for PacketCarrier {
    type Request = Job;
    type Reply = Done;

    async fn carry(&self, jobs: Vec<Job>) -> Result<Vec<Done>> {
        let send =
            |connection: Arc<_>| async move { self.send_with_retries(&connection, &jobs).await };
        self.connection.exchange(send).await
    }

    fn priority(&self, job: &Job) -> Priority {
        match job.step {
            Some(Step::Extend(_)) => Priority::Renewal,
            Some(Step::Remove(_)) => Priority::Release,
            _ => Priority::Other,
        }
    }
}

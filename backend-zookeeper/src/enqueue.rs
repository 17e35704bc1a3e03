//! Making a claim's node, and finding it again after a lost reply.

use distlock_core::backend::{Claim, holders};
use distlock_core::{Error, Result, Token};
use zookeeper_client::{Acls, CreateMode, Error as ZkError};

use crate::batch::Write;
use crate::connection::Connection;
use crate::context::Context;
use crate::error::{found, translate};
use crate::layout::{ClaimNode, Record, SEQUENCE_DIGITS};

/// A step is repeated only if someone else made or deleted the lock's node meanwhile.
const MAX_STEPS: usize = 12;

/// A claim's node. Its path is not kept, because it would be a tenth of a hold's memory.
pub(crate) struct Node {
    sequence: i64,
    pub(crate) token: Token,
}

impl Node {
    fn new(sequence: i64, czxid: i64) -> Self {
        Self {
            sequence,
            token: Token::new(czxid),
        }
    }

    /// From the path of a node that was made with this prefix.
    fn parse(path: &str, prefix: &str, czxid: i64) -> Result<Self> {
        let sequence = path.strip_prefix(prefix).and_then(|it| it.parse().ok());
        let sequence = sequence.ok_or_else(|| translate(ZkError::RuntimeInconsistent))?;
        Ok(Self::new(sequence, czxid))
    }

    pub(crate) fn path(&self, context: &Context, claim: &Claim) -> String {
        let prefix = context.layout.claim_prefix(claim);
        format!("{prefix}{:0SEQUENCE_DIGITS$}", self.sequence)
    }
}

pub(crate) enum Enqueued {
    /// The lock was free, and the claim holds it.
    First(Node),
    /// The claim is last in a queue that it has yet to read.
    Last(Node),
    /// The claim does not queue, and would have to.
    Busy,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    CreateLock,
    ReplaceLock,
    Append,
}

pub(crate) async fn enqueue(
    context: &Context,
    connection: &Connection,
    claim: &Claim,
) -> Result<Enqueued> {
    let client = &connection.client;
    let acls = Acls::new(&context.options.acls);
    let lock = context.layout.lock(claim.name());
    let prefix = context.layout.claim_prefix(claim);
    let record = Record::encode(claim, 1, client.session_timeout());

    // A claim that does not queue starts with a write, so that a lagging server cannot answer "busy".
    let mut step = match context.released_locks.take(claim.name()) {
        Some(seen) if claim.queues() && (seen.contended || !seen.own_node) => Step::Append,
        Some(seen) if seen.own_node => Step::ReplaceLock,
        _ => Step::CreateLock,
    };
    let mut may_create_lock = true;
    for _ in 0..MAX_STEPS {
        if step == Step::Append {
            if !claim.queues() && is_busy(connection, &lock, claim).await? {
                return Ok(Enqueued::Busy);
            }
            let mode = CreateMode::EphemeralSequential.with_acls(acls);
            match found(connection.ask(client.create(&prefix, &record, &mode)).await)? {
                Some((stat, sequence)) => {
                    return Ok(Enqueued::Last(Node::new(sequence.into_i64(), stat.czxid)));
                }
                None if may_create_lock => step = Step::CreateLock,
                None => return Err(translate(ZkError::NoAuth)),
            }
        }
        let first = Write::First {
            lock: lock.clone(),
            replace: step == Step::ReplaceLock,
            prefix: prefix.clone(),
            record: record.clone(),
        };
        step = match connection.write(first).await {
            Ok(written) => {
                return Node::parse(&written.path, &prefix, written.zxid).map(Enqueued::First);
            }
            Err(ZkError::NodeExists | ZkError::NotEmpty | ZkError::BadVersion) => Step::Append,
            // An account may have rights on one lock alone.
            Err(ZkError::NoAuth) => {
                may_create_lock = step == Step::ReplaceLock;
                Step::Append
            }
            Err(ZkError::NoNode) if step == Step::ReplaceLock => Step::CreateLock,
            Err(ZkError::NoNode) => {
                let mode = CreateMode::Container.with_acls(acls);
                found(
                    connection
                        .ask(client.mkdir(context.layout.base(), &mode))
                        .await,
                )?;
                Step::CreateLock
            }
            Err(error) => return Err(translate(error)),
        };
    }
    Err(Error::unavailable(
        "other clients keep creating and deleting the lock's node",
    ))
}

/// Asked before a node is made, because even a short-lived one would make the lock busy for others.
async fn is_busy(connection: &Connection, lock: &str, claim: &Claim) -> Result<bool> {
    let children = connection.children(lock).await?;
    let queue = ClaimNode::queue(&children);
    queue.iter().try_for_each(ClaimNode::check_version)?;
    let modes = queue.iter().map(|node| node.mode).chain([claim.mode()]);
    Ok(holders(modes) <= queue.len())
}

/// The node that an unanswered [`enqueue`] made, if it made one.
pub(crate) async fn find(
    context: &Context,
    connection: &Connection,
    claim: &Claim,
) -> Result<Option<Node>> {
    // The lost request came over an earlier connection, and may have been accepted just before this one.
    connection.catch_up().await?;
    let client = &connection.client;
    let lock = context.layout.lock(claim.name());
    let prefix = context.layout.claim_prefix(claim);
    let children = connection.children(&lock).await?;
    let name = &prefix[lock.len() + 1..];
    for child in children.iter().filter(|it| it.starts_with(name)) {
        let path = format!("{lock}/{child}");
        let stat = found(connection.ask(client.check_stat(&path)).await)?.flatten();
        // The same claim may have left a node in a session that has yet to expire.
        if let Some(stat) = stat.filter(|stat| stat.ephemeral_owner == client.session_id().0) {
            return Node::parse(&path, &prefix, stat.czxid).map(Some);
        }
    }
    Ok(None)
}

//! Packs the requests that wait at the same moment into one transaction.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use distlock_core::backend::{Carrier, Priority, async_trait};
use distlock_core::{ErrorKind, Result};
use etcd_client::{Client, GetOptions, Txn, TxnOp, TxnOpResponse};
use futures_util::future::join_all;

use crate::error::{bad_reply, is_missing_right};
use crate::layout::Snapshot;
use crate::login::LoggedInClient;

/// etcd allows 128 operations on any path into a transaction. A request takes two at the top, which
/// leaves 16 for what is nested in it.
pub(crate) const MAX_BATCH: usize = 56;

/// A write to one of a lock's keys, a read of all its claims, or the one and then the other.
pub(crate) struct Request {
    pub(crate) prefix: Vec<u8>,
    pub(crate) write: Option<Write>,
    pub(crate) reads: bool,
}

pub(crate) struct Write {
    pub(crate) key: Vec<u8>,
    pub(crate) op: TxnOp,
    pub(crate) may_create: bool,
    pub(crate) priority: Priority,
}

pub(crate) struct Reply {
    pub(crate) written: Option<TxnOpResponse>,
    pub(crate) snapshot: Option<Arc<Snapshot>>,
}

pub(crate) struct Transactions(pub(crate) Arc<LoggedInClient>);

#[derive(Clone, Copy)]
enum Step<'a> {
    Write(&'a Write),
    Read(&'a [u8]),
}

#[async_trait]
impl Carrier for Transactions {
    type Request = Request;
    type Reply = Result<Reply>;

    fn priority(&self, request: &Request) -> Priority {
        (request.write.as_ref()).map_or(Priority::Other, |write| write.priority)
    }

    async fn carry(&self, batch: Vec<Request>) -> Result<Vec<Result<Reply>>> {
        let (apart, together) = sort_writes(&batch);
        let reads = batch.iter().filter(|request| request.reads);
        let prefixes: HashSet<&[u8]> = reads.map(|request| &request.prefix[..]).collect();

        let mut written: HashMap<usize, Result<TxnOpResponse>> = HashMap::new();
        let alone =
            |&(index, write)| async move { (index, self.run_one(Step::Write(write)).await) };
        written.extend(join_all(apart.iter().map(alone)).await);

        let steps = (together.iter().map(|(_, write)| Step::Write(write)))
            .chain(prefixes.iter().map(|prefix| Step::Read(prefix)));
        let mut outcomes = self.run(&Vec::from_iter(steps)).await.into_iter();
        written.extend(together.iter().map(|(index, _)| *index).zip(&mut outcomes));
        let snapshots: HashMap<_, _> = prefixes.into_iter().zip(outcomes.map(snapshot)).collect();

        let reply = |(index, request): (usize, &Request)| {
            let snapshot = snapshots.get(&request.prefix[..]).filter(|_| request.reads);
            Ok(Reply {
                written: written.remove(&index).transpose()?,
                snapshot: snapshot.cloned().transpose()?,
            })
        };
        Ok(batch.iter().enumerate().map(reply).collect())
    }
}

impl Transactions {
    async fn run(&self, steps: &[Step<'_>]) -> Vec<Result<TxnOpResponse>> {
        match self.send(steps).await {
            Ok(responses) if responses.len() == steps.len() => {
                responses.into_iter().map(Ok).collect()
            }
            Ok(_) => vec![Err(bad_reply()); steps.len()],
            // Nothing was applied: one step lacks a right, or the server allows fewer operations.
            Err(error)
                if steps.len() > 1
                    && (is_missing_right(&error) || error.kind() == ErrorKind::Invalid) =>
            {
                let mut outcomes = Vec::with_capacity(steps.len());
                for &step in steps {
                    outcomes.push(self.run_one(step).await);
                }
                outcomes
            }
            Err(error) => vec![Err(error); steps.len()],
        }
    }

    async fn run_one(&self, step: Step<'_>) -> Result<TxnOpResponse> {
        self.send(&[step]).await?.pop().ok_or_else(bad_reply)
    }

    async fn send(&self, steps: &[Step<'_>]) -> Result<Vec<TxnOpResponse>> {
        let ops = steps.iter().map(|step| match *step {
            Step::Write(write) => write.op.clone(),
            Step::Read(prefix) => TxnOp::get(prefix, Some(GetOptions::new().with_prefix())),
        });
        // Some releases of etcd check no rights inside nested transactions. They do check this
        // branch, which never runs, so an account that may not write gets no lock from them either.
        let rights = steps.iter().filter_map(|step| match step {
            Step::Write(write) if write.may_create => Some(TxnOp::delete(write.key.clone(), None)),
            _ => None,
        });
        let send = |etcd: &Client| {
            let txn = Txn::new()
                .and_then(Vec::from_iter(ops.clone()))
                .or_else(Vec::from_iter(rights.clone()));
            let mut kv = etcd.kv_client().max_decoding_message_size(usize::MAX);
            async move { kv.txn(txn).await }
        };
        let response = self.0.call(send).await?;
        Ok(response.op_responses())
    }
}

type Writes<'a> = Vec<(usize, &'a Write)>;

/// Splits off the writes that cannot share a transaction with a later one. etcd refuses two writes
/// to one key, and two new claims on one lock would get the same token.
fn sort_writes(batch: &[Request]) -> (Writes<'_>, Writes<'_>) {
    let (mut apart, mut together) = (Vec::new(), Vec::new());
    let (mut keys, mut joined_locks) = (HashSet::new(), HashSet::new());
    for (index, request) in batch.iter().enumerate().rev() {
        let Some(write) = &request.write else {
            continue;
        };
        if keys.insert(&write.key) && (!write.may_create || joined_locks.insert(&request.prefix)) {
            together.push((index, write));
        } else {
            apart.push((index, write));
        }
    }
    apart.reverse();
    (apart, together)
}

fn snapshot(outcome: Result<TxnOpResponse>) -> Result<Arc<Snapshot>> {
    match outcome? {
        TxnOpResponse::Get(range) => Snapshot::read(range).map(Arc::new),
        _ => Err(bad_reply()),
    }
}

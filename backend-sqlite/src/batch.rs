//! A batch of requests as one write transaction.

use std::collections::{BTreeMap, BTreeSet};

use distlock_core::backend::{
    Acquired, Claim, ClaimId, Queue, Release, Released, Renewal, Renewed,
};
use distlock_core::{Name, Result, Token};
use sqlx::SqliteConnection;

use crate::error::Failure;
use crate::layout::{self, Changes, micros};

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

    fn id(&self) -> ClaimId {
        match self {
            Self::Acquire(claim)
            | Self::Renew(Renewal { claim, .. })
            | Self::Release(Release { claim, .. }) => claim.id(),
            Self::Evict(_, id) => *id,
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

/// Returns a reply for each request, and the heads of the queues as they were committed.
///
/// After a failure the transaction may be open, so the connection must be closed.
pub(crate) async fn write(
    connection: &mut SqliteConnection,
    namespace: &str,
    requests: &[Request],
) -> Result<(Vec<Result<Reply>>, Vec<Queue>), Failure> {
    let names: BTreeSet<_> = requests.iter().map(|it| it.name().clone()).collect();
    let names = Vec::from_iter(names);
    let ids: Vec<_> = requests.iter().map(Request::id).collect();
    let (mut last_token, mut stored) = layout::begin(connection, namespace, &names, &ids).await?;
    // Read with the file locked, so that time runs in the order of the commits.
    let now = layout::now();
    layout::extend_heads(connection, namespace, &mut stored, &ids, now).await?;

    let mut changes = Changes::default();
    let mut queues = BTreeMap::new();
    let mut replies = Vec::new();
    for request in requests {
        let rows = match stored.get(request.name()) {
            Some(Ok(rows)) => &rows[..],
            None => &[],
            Some(Err(error)) => {
                // So that the commit sweeps, and the bad row goes once it has expired.
                changes.last_token = Some(last_token);
                replies.push(Err(error.clone()));
                continue;
            }
        };
        let queue =
            (queues.entry(request.name())).or_insert_with(|| Queue::new(rows.to_vec(), now));
        replies.push(Ok(request.apply(queue, || {
            // Following the clock keeps tokens rising even if the file is deleted.
            last_token = micros(now).max(last_token + 1);
            changes.last_token = Some(last_token);
            Token::new(last_token)
        })));
    }

    let mut committed = Vec::new();
    for (name, queue) in queues {
        let claims = queue.into_claims();
        let rows = stored.remove(name).and_then(Result::ok);
        changes.add(name, rows.unwrap_or_default(), &claims);
        committed.push(Queue::new(claims, now));
    }
    changes.commit(connection, namespace, now).await?;
    Ok((replies, committed))
}

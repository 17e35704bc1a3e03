//! Writes, and how several travel in one transaction.
//!
//! The driver leaves Nagle's algorithm on, so a second request waits for the reply to the first.
//! What must take one round trip is therefore one transaction, never a pipeline.

use std::sync::Arc;

use distlock_core::Result;
use distlock_core::backend::{Batcher, Carrier, Priority, async_trait};
use futures_util::future::join_all;
use zookeeper_client::{
    Acls, Client, CreateMode, Error as ZkError, MultiWriteError, MultiWriteResult, MultiWriter,
};

use crate::error::{ZkResult, is_refusal};
use crate::layout::OWN_LOCK_VERSION;
use crate::options::Options;

/// With several small batches under way, the client, the network and the servers work at once.
const LANES: usize = 4;
/// Keeps a transaction on the longest names below the servers' limit of 1 MB.
const MAX_BATCH: usize = 32;

/// A change that is made whole or not at all.
pub(crate) enum Write {
    /// Makes a lock's node with a first claim in it, and so succeeds only if the lock is free.
    ///
    /// No two of these on one lock can succeed in one transaction, where they would share a token.
    First {
        lock: String,
        /// Whether the lock's node is expected to be there, and empty.
        replace: bool,
        prefix: String,
        record: Vec<u8>,
    },
    Update {
        path: String,
        record: Vec<u8>,
    },
    DeleteClaim(String),
    DeleteLock(String),
    /// Makes, stamps and deletes a node, to read the leader's clock.
    Stamp(String),
    Nothing,
}

/// What a [`Write`] did.
#[derive(Default)]
pub(crate) struct Written {
    /// The last node that it created.
    pub(crate) path: String,
    /// The transaction's id and the leader's time, if it set any data.
    pub(crate) zxid: i64,
    pub(crate) time_ms: i64,
}

impl Written {
    fn and(mut self, result: MultiWriteResult) -> Self {
        match result {
            // Older servers give no stat for a node that a transaction creates.
            MultiWriteResult::Create { path, .. } => self.path = path,
            MultiWriteResult::SetData { stat } => {
                (self.zxid, self.time_ms) = (stat.mzxid, stat.mtime)
            }
            _ => {}
        }
        self
    }
}

pub(crate) struct Writer {
    client: Client,
    options: Arc<Options>,
}

impl Writer {
    pub(crate) fn batcher(client: Client, options: Arc<Options>) -> Batcher<Self> {
        Batcher::new(Self { client, options }, LANES, MAX_BATCH)
    }

    /// Returns how many operations it added.
    fn add(&self, transaction: &mut MultiWriter<'_>, write: &Write) -> ZkResult<usize> {
        let with_acls = |mode: CreateMode| mode.with_acls(Acls::new(&self.options.acls));
        match write {
            Write::First {
                lock,
                replace,
                prefix,
                record,
            } => {
                if *replace {
                    transaction.add_delete(lock, Some(OWN_LOCK_VERSION))?;
                }
                transaction.add_create(lock, &[], &with_acls(CreateMode::Container))?;
                transaction.add_set_data(lock, &[], None)?;
                transaction.add_create(
                    prefix,
                    record,
                    &with_acls(CreateMode::EphemeralSequential),
                )?;
                return Ok(3 + usize::from(*replace));
            }
            Write::Stamp(path) => {
                transaction.add_create(path, &[], &with_acls(CreateMode::Persistent))?;
                transaction.add_set_data(path, &[], None)?;
                transaction.add_delete(path, None)?;
                return Ok(3);
            }
            Write::Update { path, record } => transaction.add_set_data(path, record, None)?,
            Write::DeleteClaim(path) => transaction.add_delete(path, None)?,
            Write::DeleteLock(path) => transaction.add_delete(path, Some(OWN_LOCK_VERSION))?,
            Write::Nothing => transaction.add_check_version("/", -1)?,
        }
        Ok(1)
    }

    async fn commit(&self, writes: &[Write]) -> Result<Vec<Written>, MultiWriteError> {
        let mut transaction = self.client.new_multi_writer();
        let sizes = writes.iter().map(|write| self.add(&mut transaction, write));
        let sizes = sizes.collect::<ZkResult<Vec<_>>>()?;
        let mut results = transaction.commit().await?.into_iter();
        let next = |size| {
            results
                .by_ref()
                .take(size)
                .fold(Written::default(), Written::and)
        };
        Ok(sizes.into_iter().map(next).collect())
    }

    async fn commit_alone(&self, write: &Write) -> ZkResult<Written> {
        let mut written = self.commit(std::slice::from_ref(write)).await?;
        written.pop().ok_or(ZkError::RuntimeInconsistent)
    }
}

#[async_trait]
impl Carrier for Writer {
    type Request = Write;
    type Reply = ZkResult<Written>;

    fn priority(&self, write: &Write) -> Priority {
        match write {
            Write::Update { .. } => Priority::Renewal,
            Write::DeleteClaim(_) => Priority::Release,
            _ => Priority::Other,
        }
    }

    async fn carry(&self, batch: Vec<Write>) -> Result<Vec<Self::Reply>> {
        Ok(match self.commit(&batch).await.map_err(ZkError::from) {
            Ok(written) => written.into_iter().map(Ok).collect(),
            // One refusal undoes them all, and the server names only the first.
            Err(error) if is_refusal(&error) && batch.len() > 1 => {
                join_all(batch.iter().map(|write| self.commit_alone(write))).await
            }
            Err(error) => batch.iter().map(|_| Err(error.clone())).collect(),
        })
    }
}

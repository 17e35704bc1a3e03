//! Renews and releases a ticket's claim, which another process may have stored or renewed.
//!
//! The other requests know a claim's key, and order leases by their ids, only within one process.
//! These read the key and ask etcd how long its lease has left. Each write requires the key to be
//! unchanged since that read, so a late one cannot meet a newer lease, or another claim on that key.

use std::time::Duration;

use distlock_core::Result;
use distlock_core::backend::{Claim, Priority, Release, Released, Renewal, Renewed};
use etcd_client::{Compare, CompareOp, PutOptions, Txn, TxnOp, TxnOpResponse};

use crate::batch::Write;
use crate::connection::Connection;
use crate::error::bad_reply;
use crate::layout::{Layout, Record};
use crate::lease::{LeaseStatus, grant_for_ticket};

pub(crate) async fn renew(
    connection: &Connection,
    layout: &Layout,
    renewal: &Renewal,
) -> Result<Renewed> {
    let (claim, length) = (&renewal.claim, renewal.claim.lease());
    while let Some(stored) = Stored::find(connection, layout, claim).await? {
        if stored.token != renewal.token.get() || stored.record.holds == 0 {
            break;
        }
        let (status, age) = stored.lease_and_age(connection).await?;
        let lease = match status.replacement_for(length) {
            Some(length) => grant_for_ticket(connection, length, age).await?,
            None => stored.lease,
        };
        let put = stored.put(renewal.hold_count, lease);
        if stored.write(connection, put, Priority::Renewal).await? {
            return Ok(Renewed::ValidFor(length));
        }
    }
    Ok(Renewed::Gone)
}

pub(crate) async fn release(
    connection: &Connection,
    layout: &Layout,
    release: &Release,
) -> Result<Released> {
    while let Some(stored) = Stored::find(connection, layout, &release.claim).await? {
        let op = match release.keep_for {
            Duration::ZERO => TxnOp::delete(stored.key.clone(), None),
            _ if stored.record.holds == 0 => return Ok(Released::Removed),
            keep_for => {
                let (_, age) = stored.lease_and_age(connection).await?;
                stored.put(0, grant_for_ticket(connection, keep_for, age).await?)
            }
        };
        if stored.write(connection, op, Priority::Release).await? {
            return Ok(Released::Removed);
        }
    }
    Ok(Released::Gone)
}

/// A claim's key as it was read.
struct Stored {
    prefix: Vec<u8>,
    key: Vec<u8>,
    token: i64,
    changed_at: i64,
    lease: i64,
    record: Record,
}

impl Stored {
    async fn find(connection: &Connection, layout: &Layout, claim: &Claim) -> Result<Option<Self>> {
        let prefix = layout.prefix(claim.name());
        let snapshot = connection.read(prefix.clone(), None).await?;
        let mut entries = snapshot.entries.iter();
        let entry = entries.find(|entry| entry.claim_id() == Some(claim.id()));
        Ok(entry.and_then(|entry| {
            Some(Self {
                prefix,
                key: entry.key.clone(),
                token: entry.token,
                changed_at: entry.changed_at,
                lease: entry.lease,
                record: entry.record.clone()?,
            })
        }))
    }

    async fn lease_and_age(&self, connection: &Connection) -> Result<(LeaseStatus, Duration)> {
        let status = LeaseStatus::read(connection, self.lease).await?;
        Ok((status, status.correct_age(self.record.age())))
    }

    fn put(&self, holds: u32, lease: i64) -> TxnOp {
        let mut record = self.record.clone();
        record.holds = holds;
        let options = PutOptions::new().with_lease(lease);
        TxnOp::put(self.key.clone(), record.to_value(), Some(options))
    }

    /// Says whether the key was unchanged, and so was written.
    async fn write(self, connection: &Connection, op: TxnOp, priority: Priority) -> Result<bool> {
        let unchanged = [
            Compare::create_revision(self.key.clone(), CompareOp::Equal, self.token),
            Compare::mod_revision(self.key.clone(), CompareOp::Equal, self.changed_at),
        ];
        let write = Write {
            key: self.key,
            op: TxnOp::txn(Txn::new().when(unchanged).and_then([op])),
            may_create: false,
            priority,
        };
        match connection.write(self.prefix, write).await? {
            TxnOpResponse::Txn(txn) => Ok(txn.succeeded()),
            _ => Err(bad_reply()),
        }
    }
}

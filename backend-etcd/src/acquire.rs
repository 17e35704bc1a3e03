//! Adds a claim to its lock's queue, or keeps it there, and finds out where it stands.

use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::backend::{Acquired, Grant, Place, Priority, holders};
use distlock_core::{Mode, Result, Token};
use etcd_client::{TxnOp, TxnOpResponse};

use crate::batch::Write;
use crate::connection::Connection;
use crate::error::bad_reply;
use crate::layout::{Entry, Snapshot};
use crate::lease::{Lease, Leases, Lifetime};
use crate::queue::{FAR, KnownClaim, KnownQueue};
use crate::txn::ClaimKey;
use crate::wake::{Subscription, WatchedLocks, deletion_of};

/// A waiter that is [`FAR`] back watches only the exclusive claim this far ahead of it. If all
/// watched the whole lock, each release would wake every process in the queue.
const NEAR: usize = 8;

/// One call of `acquire`.
pub(crate) struct Attempt<'a> {
    pub(crate) connection: &'a Connection,
    pub(crate) leases: &'a Leases,
    pub(crate) watched: &'a WatchedLocks,
    pub(crate) own: ClaimKey<'a>,
    pub(crate) start: Instant,
}

impl Attempt<'_> {
    pub(crate) async fn run(&self) -> Result<Acquired> {
        let (claim, key) = (self.own.claim, &self.own.key);
        let blockers = |queue: &KnownQueue| queue.blockers(self.own.token, claim.mode());
        let blockers = self.watched.peek(claim.name(), blockers).flatten();
        // A claim thought to be stored is only extended, which many can do in one transaction.
        let mut seems_stored = self.own.token.is_some();
        let lifetime = if seems_stored {
            Lifetime::renewing
        } else {
            Lifetime::creating
        };
        let lease = self.lease(lifetime(claim, self.first_length())).await?;

        if let Some(blockers) = blockers.filter(|_| claim.queues())
            && let Some(place) = self.wait_behind(&blockers, seems_stored, lease).await?
        {
            return Ok(place);
        }

        let mut room_before = (claim.mode() == Mode::Shared).then_some(i64::MAX);
        loop {
            let create = match seems_stored {
                true => None,
                false => Some(self.create(lease, room_before).await?),
            };
            let snapshot = self.write_and_read(self.claim_write(create, lease)).await?;
            if let Some(index) = snapshot.entries.iter().position(|entry| entry.key == *key) {
                return self.grant_or_wait(&snapshot, index, lease).await;
            }
            seems_stored = false;
            if !claim.queues() {
                room_before = room_for(claim.mode(), &snapshot);
                if room_before.is_none() {
                    return Ok(Acquired::Busy);
                }
            }
        }
    }

    /// Queues without reading a long queue, if a few claims in it show that this one must wait.
    async fn wait_behind(
        &self,
        blockers: &[KnownClaim],
        seems_stored: bool,
        lease: Lease,
    ) -> Result<Option<Acquired>> {
        let subscription = self.watched.subscribe(self.own.claim.name());
        let mut write = self.claim_write((!seems_stored).then(|| self.own.create(lease)), lease);
        write.op = self.own.behind(blockers, write.op);
        let written = self
            .connection
            .write(self.own.prefix.clone(), write)
            .await?;
        let TxnOpResponse::Txn(written) = written else {
            return Err(bad_reply());
        };
        let stored = match written.op_responses().pop() {
            Some(TxnOpResponse::Get(mut own)) => own.take_kvs().pop(),
            _ => None,
        };
        match stored.map(Entry::read).transpose()? {
            // After a lost reply, the claim may turn out to be older than its blockers.
            Some(entry)
                if self.owns(&entry) && blockers.iter().all(|known| known.token < entry.token) =>
            {
                self.wait(subscription, &entry, lease).await.map(Some)
            }
            _ => Ok(None),
        }
    }

    /// A restored snapshot can bring back the key of an earlier claim that had the same suffix.
    fn owns(&self, entry: &Entry) -> bool {
        entry.claim_id() == Some(self.own.claim.id())
    }

    async fn grant_or_wait(
        &self,
        snapshot: &Snapshot,
        index: usize,
        lease: Lease,
    ) -> Result<Acquired> {
        let (claim, entry) = (self.own.claim, &snapshot.entries[index]);
        if !self.owns(entry) {
            // Conditional, since it may arrive late, when the key is ours.
            let delete = TxnOp::delete(entry.key.clone(), None);
            let deletion = Write {
                key: entry.key.clone(),
                op: self.own.behind(&[entry.into()], delete),
                may_create: false,
                priority: Priority::Other,
            };
            self.write_and_read(deletion).await?;
            return Box::pin(self.run()).await;
        }
        if entry.is_released() {
            return Ok(Acquired::Busy);
        }
        if index >= holders(snapshot.modes()) {
            if let Some(place) = self
                .wait_far_back(&snapshot.entries[..index], entry, lease)
                .await?
            {
                return Ok(place);
            }
            let subscription = self.watched.subscribe(claim.name());
            self.watched.apply(claim.name(), snapshot);
            return self.wait(subscription, entry, lease).await;
        }
        let lease = self.holding_lease(lease).await?;
        if entry.lease < lease.id {
            let snapshot = self.write_and_read(self.claim_write(None, lease)).await?;
            let is_kept = |now: &Entry| now.key == entry.key && now.token == entry.token;
            if !snapshot.entries.iter().any(is_kept) {
                return Box::pin(self.run()).await;
            }
        }
        let grant = Grant::new(Token::new(entry.token), lease.left_at(self.start));
        Ok(Acquired::Granted(grant))
    }

    async fn wait_far_back(
        &self,
        ahead: &[Entry],
        entry: &Entry,
        lease: Lease,
    ) -> Result<Option<Acquired>> {
        let exclusive = ahead.iter().rev().filter(|it| it.mode() == Mode::Exclusive);
        let nearest = Vec::from_iter(exclusive.take(FAR));
        let is_watched = self.watched.peek(self.own.claim.name(), |_| ()).is_some();
        if nearest.len() < FAR || is_watched {
            return Ok(None);
        }
        let deletion = deletion_of(nearest[NEAR - 1], self.connection).await?;
        let place = Place::new(Token::new(entry.token), lease.left_at(self.start));
        Ok(deletion.map(|deletion| Acquired::Queued(place.woken_by(deletion))))
    }

    async fn wait(
        &self,
        subscription: Subscription,
        entry: &Entry,
        lease: Lease,
    ) -> Result<Acquired> {
        subscription
            .catch_up(self.connection, &self.own.prefix)
            .await?;
        let wakeup = subscription.into_wakeup(self.own.claim, entry.into());
        let place = Place::new(Token::new(entry.token), lease.left_at(self.start));
        Ok(Acquired::Queued(place.woken_by(wakeup)))
    }

    /// A claim that does not queue is created only if it would hold, so that it never delays another.
    async fn create(&self, lease: Lease, room_before: Option<i64>) -> Result<TxnOp> {
        let own = &self.own;
        if !own.claim.queues() {
            let among_peers = room_before.map(|revision| own.create_among_peers(lease, revision));
            return Ok(own.create_if_free(lease, among_peers));
        }
        let holding = self.holding_lease(lease).await?;
        Ok(if holding.id == lease.id {
            own.create(lease)
        } else {
            own.create_if_free(holding, Some(own.create(lease)))
        })
    }

    fn claim_write(&self, create: Option<TxnOp>, lease: Lease) -> Write {
        Write {
            key: self.own.key.clone(),
            may_create: create.is_some(),
            priority: match create {
                Some(_) => Priority::Other,
                None => Priority::Renewal,
            },
            op: match create {
                Some(create) => self.own.create_or_extend(create, lease),
                None => self.own.extend(lease),
            },
        }
    }

    async fn write_and_read(&self, write: Write) -> Result<Arc<Snapshot>> {
        let prefix = self.own.prefix.clone();
        let snapshot = self.connection.read(prefix, Some(write)).await?;
        self.watched.apply(self.own.claim.name(), &snapshot);
        Ok(snapshot)
    }

    /// How long the claim must live before it is known whether it holds.
    fn first_length(&self) -> Duration {
        let claim = self.own.claim;
        if claim.queues() {
            claim.waiting_lease()
        } else {
            claim.granted_lease()
        }
    }

    async fn holding_lease(&self, first: Lease) -> Result<Lease> {
        let claim = self.own.claim;
        if claim.granted_lease() == self.first_length() {
            return Ok(first);
        }
        self.lease(Lifetime::creating(claim, claim.granted_lease()))
            .await
    }

    async fn lease(&self, lifetime: Lifetime) -> Result<Lease> {
        let claim = self.own.claim.id();
        self.leases
            .get(self.connection, claim, lifetime, self.start)
            .await
    }
}

/// If a new claim would hold, a revision before which others of its mode cannot fill the lock.
///
/// A transaction cannot count keys, but every new claim takes a revision of its own.
fn room_for(mode: Mode, snapshot: &Snapshot) -> Option<i64> {
    let taken = snapshot.entries.len();
    (holders(snapshot.modes().chain([mode])) > taken).then(|| {
        let free_places = (mode.capacity() - taken) as u64;
        snapshot.revision.saturating_add_unsigned(free_places)
    })
}

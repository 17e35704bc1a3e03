//! One of this store's claims, and what each request does to it.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::backend::{Acquired, Claim, Grant, Place, Released, Renewal, Renewed};
use distlock_core::{ErrorKind, Result, Token};

use crate::batch::Write;
use crate::connection::Connection;
use crate::context::Context;
use crate::enqueue::{Enqueued, Node, enqueue, find};
use crate::error::found;
use crate::layout::{ClaimNode, Record, SEQUENCE_DIGITS, is_own_lock_node};
use crate::pool::Reservation;
use crate::released_locks::LockInfo;
use crate::session::Session;
use crate::wake::{Watches, blockers};

pub(crate) struct OwnClaim {
    claim: Claim,
    reservation: Reservation,
    node: Option<Node>,
    /// Whether a request to make the node went unanswered.
    in_doubt: bool,
    /// From then on the node is due for deletion, and nothing extends it.
    pub(crate) deadline: Instant,
    /// Whether it was released before its deadline, though the node may be deleted later.
    released_in_time: bool,
    holds: bool,
    hold_count: u32,
    lock_info: LockInfo,
    pub(crate) watches: Watches,
}

impl OwnClaim {
    pub(crate) async fn new(context: &Context, claim: &Claim) -> Result<Self> {
        let path_length = context.layout.claim_prefix(claim).len() + SEQUENCE_DIGITS;
        Ok(Self {
            claim: claim.clone(),
            reservation: context.pool.reserve(claim.lease(), path_length).await?,
            node: None,
            in_doubt: false,
            deadline: Instant::now() + claim.waiting_lease(),
            released_in_time: false,
            holds: false,
            hold_count: 1,
            lock_info: LockInfo::default(),
            watches: Watches::default(),
        })
    }

    pub(crate) fn session(&self) -> Arc<Session> {
        self.reservation.session().clone()
    }

    pub(crate) fn is_due(&self, now: Instant) -> bool {
        now >= self.deadline || self.reservation.session().is_expired()
    }

    pub(crate) fn may_have_node(&self) -> bool {
        self.node.is_some() || self.in_doubt
    }

    /// After `Busy`, the caller [removes](Self::remove) the claim.
    pub(crate) async fn acquire(
        &mut self,
        context: &Context,
        connection: &Connection,
    ) -> Result<Acquired> {
        let validity = context.pool.bounds.validity(connection);
        self.find_node_if_in_doubt(context, connection).await?;
        if !self.rewrite(context, connection).await? {
            // Set first, because this may be cancelled.
            self.in_doubt = true;
            let enqueued = enqueue(context, connection, &self.claim).await;
            self.in_doubt = enqueued.is_err() && !connection.is_open();
            match enqueued? {
                Enqueued::First(node) => {
                    (self.node, self.holds) = (Some(node), true);
                    self.lock_info.own_node = true;
                }
                Enqueued::Last(node) => self.node = Some(node),
                Enqueued::Busy => return Ok(Acquired::Busy),
            }
        }
        let Some(token) = self.read_queue(context, connection).await? else {
            return Ok(Acquired::Busy);
        };
        Ok(if self.holds {
            let validity = self.extend(self.claim.lease()).min(validity);
            Acquired::Granted(Grant::new(token, validity))
        } else {
            let validity = self.extend(self.claim.waiting_lease()).min(validity);
            Acquired::Queued(Place::new(token, validity))
        })
    }

    pub(crate) async fn renew(&mut self, context: &Context, renewal: &Renewal) -> Result<Renewed> {
        let token = self.node.as_ref().map(|node| node.token);
        if token != Some(renewal.token) || self.is_due(Instant::now()) {
            return Ok(Renewed::Gone);
        }
        self.hold_count = renewal.hold_count;
        let session = self.session();
        let renewed = session.exchange(|connection| async move {
            let validity = context.pool.bounds.validity(&connection);
            Ok(match self.rewrite(context, &connection).await? {
                true => Renewed::ValidFor(self.extend(renewal.claim.lease()).min(validity)),
                false => Renewed::Gone,
            })
        });
        Ok(renewed.await?.unwrap_or(Renewed::Gone))
    }

    /// Deletes the node. If this fails, the claim is due, and so is removed later.
    pub(crate) async fn remove(&mut self, context: &Context) -> Result<Released> {
        let now = Instant::now();
        self.released_in_time |= !self.is_due(now);
        self.deadline = self.deadline.min(now);
        // Dropping a watch sends a request, which the deletion would have to wait behind.
        let _kept_until_deleted = mem::take(&mut self.watches);
        if !self.may_have_node() {
            return Ok(Released::Gone);
        }
        let (session, claim) = (self.session(), &mut *self);
        let deleted = session
            .exchange(|connection| async move { claim.delete_node(context, &connection).await });
        match deleted.await {
            Ok(Some(true)) if self.released_in_time => Ok(Released::Removed),
            Ok(_) => Ok(Released::Gone),
            Err(error) => {
                if error.kind() != ErrorKind::Unavailable {
                    tracing::warn!(%error, "cannot delete a claim: it will go with its session");
                    self.reservation.drain();
                    (self.node, self.in_doubt) = (None, false);
                }
                Err(error)
            }
        }
    }

    async fn delete_node(&mut self, context: &Context, connection: &Connection) -> Result<bool> {
        self.find_node_if_in_doubt(context, connection).await?;
        let Some(node) = &self.node else {
            return Ok(false);
        };
        let deleted = found(
            connection
                .write(Write::DeleteClaim(node.path(context, &self.claim)))
                .await,
        )?;
        context
            .released_locks
            .insert(self.claim.name().clone(), self.lock_info);
        Ok(deleted.is_some())
    }

    /// Brings `holds` and the watches up to date. `None` if the claim has no place in the queue.
    ///
    /// A listing that shows the claim's node shows all that came before, and those only ever leave.
    /// So a server that lags can make a claim wait longer, but never lets it in early.
    pub(crate) async fn read_queue(
        &mut self,
        context: &Context,
        connection: &Connection,
    ) -> Result<Option<Token>> {
        let Some(node) = &self.node else {
            return Ok(None);
        };
        let path = node.path(context, &self.claim);
        let (lock, own_name) = path.rsplit_once('/').unwrap_or_default();
        while !self.holds && !self.watches.are_pending() {
            if self.watches.has_become_first(&path) {
                self.holds = true;
                break;
            }
            let listing = connection.ask(connection.client.get_children(lock)).await;
            let Some((children, stat)) = found(listing)? else {
                return Ok(None);
            };
            let queue = ClaimNode::queue(&children);
            self.lock_info.own_node = is_own_lock_node(&stat);
            self.lock_info.contended |= queue.len() > 1;
            let Some(place) = queue.iter().position(|node| node.name == own_name) else {
                return Ok(None);
            };
            let ahead = &queue[..place];
            ahead.iter().try_for_each(ClaimNode::check_version)?;
            let blockers = blockers(ahead, self.claim.mode());
            self.holds = blockers.is_empty();
            if !self.holds && !self.claim.queues() {
                return Ok(None);
            }
            // The second in a queue watches its own node too, and then needs no further listing.
            let watched = match place {
                1 if !self.holds => &queue[..=place],
                _ => blockers,
            };
            let watches = mem::take(&mut self.watches).move_to(connection, lock, watched);
            self.watches = watches.await?.unwrap_or_default();
        }
        Ok(Some(node.token))
    }

    pub(crate) fn holds(&self) -> bool {
        self.holds
    }

    async fn find_node_if_in_doubt(
        &mut self,
        context: &Context,
        connection: &Connection,
    ) -> Result<()> {
        if self.in_doubt {
            self.node = find(context, connection, &self.claim).await?;
            self.in_doubt = false;
        }
        Ok(())
    }

    /// Says whether the node is there. Only a write proves that: a server that is cut off from the
    /// rest still answers reads.
    async fn rewrite(&mut self, context: &Context, connection: &Connection) -> Result<bool> {
        let Some(node) = &self.node else {
            return Ok(false);
        };
        let update = Write::Update {
            path: node.path(context, &self.claim),
            record: Record::encode(
                &self.claim,
                self.hold_count,
                connection.client.session_timeout(),
            ),
        };
        if found(connection.write(update).await)?.is_none() {
            (self.node, self.holds, self.hold_count) = (None, false, 1);
            self.watches = Watches::default();
        }
        Ok(self.node.is_some())
    }

    /// Moves the deadline after a write, and returns `lease`.
    fn extend(&mut self, lease: Duration) -> Duration {
        self.deadline = self.deadline.max(Instant::now() + lease);
        lease
    }
}

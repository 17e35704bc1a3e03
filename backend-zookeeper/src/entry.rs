//! One of this store's claims, and what each request does to it.

use std::mem;
use std::time::{Duration, Instant};

use distlock_core::backend::{Acquired, Claim, Grant, Place, Released, Renewal, Renewed};
use distlock_core::{ErrorKind, Result, Token};

use crate::connection::Connection;
use crate::error::found;
use crate::join::{Joined, Node, find, join};
use crate::layout::{ClaimNode, Layout, Record, SEQUENCE_DIGITS, is_own_lock_node};
use crate::pool::{Pool, Seat};
use crate::session::Session;
use crate::vacancies::{Sighting, Vacancies};
use crate::wake::{Watches, blockers};
use crate::writer::Write;

/// What all of a store's claims share.
pub(crate) struct Site {
    pub(crate) layout: Layout,
    pub(crate) pool: Pool,
    pub(crate) vacancies: Vacancies,
}

pub(crate) struct Entry {
    claim: Claim,
    seat: Seat,
    node: Option<Node>,
    /// Whether a request to make the node went unanswered.
    in_doubt: bool,
    /// From then on the node is due for deletion, and nothing extends it.
    pub(crate) deadline: Instant,
    holds: bool,
    hold_count: u32,
    sighting: Sighting,
    pub(crate) watches: Watches,
}

impl Entry {
    pub(crate) fn new(site: &Site, claim: &Claim) -> Result<Self> {
        let path_length = site.layout.claim_prefix(claim).len() + SEQUENCE_DIGITS;
        Ok(Self {
            claim: claim.clone(),
            seat: site.pool.seat(claim.lease(), path_length)?,
            node: None,
            in_doubt: false,
            deadline: Instant::now() + claim.waiting_lease(),
            holds: false,
            hold_count: 1,
            sighting: Sighting::default(),
            watches: Watches::default(),
        })
    }

    pub(crate) fn session(&self) -> &Session {
        self.seat.session()
    }

    pub(crate) fn is_due(&self, now: Instant) -> bool {
        now >= self.deadline || self.session().is_over()
    }

    /// After `Busy`, the caller [removes](Self::remove) the entry.
    pub(crate) async fn acquire(
        &mut self,
        site: &Site,
        connection: &Connection,
    ) -> Result<Acquired> {
        let validity = site.pool.bounds.validity(connection);
        self.settle_doubt(site, connection).await?;
        if !self.rewrite(connection).await? {
            let joined = join(site, connection, &self.claim).await;
            self.in_doubt = joined.is_err() && connection.ended_at().is_some();
            match joined? {
                Joined::First(node) => {
                    (self.node, self.holds) = (Some(node), true);
                    self.sighting.own_node = true;
                }
                Joined::Last(node) => self.node = Some(node),
                Joined::Busy => return Ok(Acquired::Busy),
            }
        }
        let Some(token) = self.survey(connection).await? else {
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

    pub(crate) async fn renew(&mut self, site: &Site, renewal: &Renewal) -> Result<Renewed> {
        let token = self.node.as_ref().map(|node| node.token);
        if token != Some(renewal.token) || self.is_due(Instant::now()) {
            return Ok(Renewed::Gone);
        }
        self.hold_count = renewal.hold_count;
        let Some(connection) = self.session().connection().await? else {
            return Ok(Renewed::Gone);
        };
        let validity = site.pool.bounds.validity(&connection);
        Ok(match self.rewrite(&connection).await? {
            true => Renewed::ValidFor(self.extend(renewal.claim.lease()).min(validity)),
            false => Renewed::Gone,
        })
    }

    /// Deletes the node. If this fails, the entry is due, and so is removed later.
    pub(crate) async fn remove(&mut self, site: &Site) -> Result<Released> {
        let now = Instant::now();
        let was_live = !self.is_due(now);
        self.deadline = self.deadline.min(now);
        self.watches = Watches::default();
        match self.delete_node(site).await {
            Ok(true) if was_live => Ok(Released::Removed),
            Ok(_) => Ok(Released::Gone),
            Err(error) => {
                if error.kind() != ErrorKind::Unavailable {
                    tracing::warn!(%error, "cannot delete a claim: it will go with its session");
                    self.seat.drain();
                    (self.node, self.in_doubt) = (None, false);
                }
                Err(error)
            }
        }
    }

    async fn delete_node(&mut self, site: &Site) -> Result<bool> {
        if self.node.is_none() && !self.in_doubt {
            return Ok(false);
        }
        let Some(connection) = self.session().connection().await? else {
            return Ok(false);
        };
        self.settle_doubt(site, &connection).await?;
        let Some(node) = &self.node else {
            return Ok(false);
        };
        let deleted = found(
            connection
                .write(Write::DeleteClaim(node.path.clone()))
                .await,
        )?;
        site.vacancies
            .note(self.claim.name().clone(), self.sighting);
        Ok(deleted.is_some())
    }

    /// Brings `holds` and the watches up to date. `None` if the claim has no place in the queue.
    ///
    /// A listing that shows the claim's node shows all that came before, and those only ever leave.
    /// So a server that lags can make a claim wait longer, but never lets it in early.
    pub(crate) async fn survey(&mut self, connection: &Connection) -> Result<Option<Token>> {
        let Some(node) = &self.node else {
            return Ok(None);
        };
        let (lock, own_name) = node.split();
        while !self.holds && !self.watches.are_quiet() {
            let listing = connection.ask(connection.client.get_children(lock)).await;
            let Some((children, stat)) = found(listing)? else {
                return Ok(None);
            };
            let queue = ClaimNode::queue(&children);
            self.sighting.own_node = is_own_lock_node(&stat);
            self.sighting.crowded |= queue.len() > 1;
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
            let watches = mem::take(&mut self.watches).move_to(connection, lock, blockers);
            self.watches = watches.await?.unwrap_or_default();
        }
        Ok(Some(node.token))
    }

    pub(crate) fn holds(&self) -> bool {
        self.holds
    }

    async fn settle_doubt(&mut self, site: &Site, connection: &Connection) -> Result<()> {
        if self.in_doubt {
            self.node = find(site, connection, &self.claim).await?;
            self.in_doubt = false;
        }
        Ok(())
    }

    /// Says whether the node is there. Only a write proves that: a server that is cut off from the
    /// rest still answers reads.
    async fn rewrite(&mut self, connection: &Connection) -> Result<bool> {
        let Some(node) = &self.node else {
            return Ok(false);
        };
        let update = Write::Update {
            path: node.path.clone(),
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

    /// Moves the deadline after a write, and passes the lease on.
    fn extend(&mut self, lease: Duration) -> Duration {
        self.deadline = self.deadline.max(Instant::now() + lease);
        lease
    }
}

//! This store's claims: one request at a time for each, and their removal when due.
//!
//! All of it runs on the store's thread, and a request runs to its end even if its caller has left.
//! So no node is ever made that this table does not know of.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::backend::{Acquired, Claim, ClaimId, Released, Renewal, Renewed, Wake};
use distlock_core::{ErrorKind, Result};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard};
use tokio::time::timeout_at;

use crate::batch::Write;
use crate::context::Context;
use crate::own_claim::OwnClaim;

/// How often due claims and released locks are looked for, while there may be any.
const SWEEP_EVERY: Duration = Duration::from_millis(200);

/// How long a dropped store goes on, to leave nothing behind.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// Longer than a client goes on sending a release.
const KEEP_LATE_RELEASES: Duration = Duration::from_secs(60);

type Slot = Arc<tokio::sync::Mutex<Option<OwnClaim>>>;

pub(crate) struct Claims {
    pub(crate) context: Context,
    slots: Mutex<HashMap<ClaimId, Slot>>,
    /// Claims whose release failed and was finished by a sweep, and when. Without this, the release
    /// that the client sends again would report the lock as lost.
    late_releases: Mutex<HashMap<ClaimId, Instant>>,
    /// Notified after each request, which may have left something for a sweep.
    changed: Notify,
}

/// Keeps other requests for the same claim waiting. An empty slot leaves the table with its last guard.
struct SlotGuard<'a> {
    claims: &'a Claims,
    id: ClaimId,
    own: OwnedMutexGuard<Option<OwnClaim>>,
}

impl SlotGuard<'_> {
    fn is_due(&self) -> bool {
        (self.own.as_ref()).is_some_and(|own| own.is_due(Instant::now()))
    }

    async fn remove(&mut self) -> Result<Released> {
        let Some(own) = self.own.as_mut() else {
            return Ok(Released::Gone);
        };
        let released = own.remove(&self.claims.context).await?;
        *self.own = None;
        Ok(released)
    }
}

impl Drop for SlotGuard<'_> {
    fn drop(&mut self) {
        // The table and this guard have a reference each; any more are requests that wait.
        let mut slots = self.claims.slots.lock();
        if self.own.is_none() && Arc::strong_count(OwnedMutexGuard::mutex(&self.own)) == 2 {
            slots.remove(&self.id);
        }
        self.claims.changed.notify_one();
    }
}

impl Claims {
    pub(crate) fn new(context: Context) -> Self {
        Self {
            context,
            slots: Mutex::default(),
            late_releases: Mutex::default(),
            changed: Notify::new(),
        }
    }

    async fn lock(&self, id: ClaimId) -> SlotGuard<'_> {
        let slot = self.slots.lock().entry(id).or_default().clone();
        SlotGuard {
            claims: self,
            id,
            own: slot.lock_owned().await,
        }
    }

    pub(crate) async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let mut slot = self.lock(claim.id()).await;
        let outcome = self.acquire_in(&mut slot, claim).await;
        match slot.own.as_ref().is_some_and(OwnClaim::may_have_node) {
            // Even if this call sent nothing, the client must still release the claim.
            true => outcome.map_err(|error| error.with_unsent(false)),
            false => outcome,
        }
    }

    async fn acquire_in(&self, slot: &mut SlotGuard<'_>, claim: &Claim) -> Result<Acquired> {
        if slot.is_due() {
            slot.remove().await?;
        }
        let outcome = loop {
            let own = match &mut *slot.own {
                Some(own) => own,
                empty => empty.insert(OwnClaim::new(&self.context, claim).await?),
            };
            let session = own.session();
            let acquired = session.exchange(|connection| async move {
                own.acquire(&self.context, &connection).await
            });
            match acquired.await.transpose() {
                Some(outcome) => break outcome,
                // The node went with its session, so the claim starts again in another.
                None => *slot.own = None,
            }
        };
        match &outcome {
            Ok(Acquired::Busy) => _ = slot.remove().await?,
            Err(error) if error.kind() != ErrorKind::Unavailable => _ = slot.remove().await,
            _ => {}
        }
        outcome
    }

    pub(crate) async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        match self.lock(renewal.claim.id()).await.own.as_mut() {
            Some(own) => own.renew(&self.context, renewal).await,
            None => Ok(Renewed::Gone),
        }
    }

    pub(crate) async fn release(&self, id: ClaimId) -> Result<Released> {
        let mut slot = self.lock(id).await;
        if self.late_releases.lock().remove(&id).is_some() && slot.own.is_none() {
            return Ok(Released::Removed);
        }
        if !slot.own.as_ref().is_some_and(OwnClaim::may_have_node) {
            slot.remove().await?;
            self.probe().await?;
        }
        slot.remove().await
    }

    /// The client counts on a release to show whether the servers answer, and accept the login.
    async fn probe(&self) -> Result<()> {
        let context = &self.context;
        let probing = context.pool.exchange(|connection| async move {
            tokio::try_join!(
                connection.catch_up(),
                connection.check_access(&context.options.chroot),
                connection.check_access(context.layout.base()),
            )
        });
        probing.await.map(drop)
    }

    /// Follows the queue until the claim holds, or needs an `acquire`. May be cancelled.
    pub(crate) async fn wait(&self, id: ClaimId) -> Wake {
        loop {
            let fired = {
                let mut slot = self.lock(id).await;
                let Some(own) = slot.own.as_mut().filter(|it| !it.is_due(Instant::now())) else {
                    return Wake::Recheck;
                };
                let (session, waiter) = (own.session(), &mut *own);
                // After a broken connection, only a write shows that the node is still there.
                if session.current().is_none() {
                    return Wake::Recheck;
                }
                let read = session.exchange(|connection| async move {
                    waiter.read_queue(&self.context, &connection).await
                });
                match read.await.map(Option::flatten) {
                    Ok(Some(token)) if own.holds() => return Wake::Granted(token),
                    Ok(Some(_)) => own.watches.fired(),
                    Ok(None) | Err(_) => return Wake::Recheck,
                }
            };
            fired.await;
        }
    }

    /// Sweeps until `dropped` ends. Claims that are live by then are left to expire with their sessions.
    pub(crate) async fn sweep_until(self: Arc<Self>, dropped: impl Future) {
        let sweeping = async {
            loop {
                tokio::time::sleep(SWEEP_EVERY).await;
                for id in self.due() {
                    let claims = self.clone();
                    tokio::spawn(async move { claims.expire(id).await });
                }
                let claims = self.clone();
                tokio::spawn(async move { claims.delete_released_locks(SWEEP_EVERY).await });
                self.context.pool.remove_finished();
                self.late_releases
                    .lock()
                    .retain(|_, at| at.elapsed() < KEEP_LATE_RELEASES);
                // An idle client should not wake: hundreds of them may be queued on one machine.
                match self.first_deadline() {
                    Some(deadline) => {
                        _ = timeout_at(deadline.into(), self.changed.notified()).await
                    }
                    None => self.changed.notified().await,
                }
            }
        };
        tokio::select! {
            _ = dropped => {}
            () = sweeping => {}
        }
        let shut_down = async {
            let ids: Vec<_> = self.slots.lock().keys().copied().collect();
            join_all(ids.into_iter().map(|id| self.expire(id))).await;
            self.delete_released_locks(Duration::ZERO).await;
            self.context.pool.close_idle().await;
        };
        _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, shut_down).await;
    }

    fn due(&self) -> Vec<ClaimId> {
        let now = Instant::now();
        let is_due = |own: &OwnClaim| own.is_due(now);
        let mut slots = self.slots.lock();
        let room = slots.len() * 2;
        slots.shrink_to(room);
        (slots.iter())
            .filter(|(_, slot)| {
                slot.try_lock()
                    .is_ok_and(|it| it.as_ref().is_none_or(is_due))
            })
            .map(|(id, _)| *id)
            .collect()
    }

    /// Of the claims that no request is using.
    fn first_deadline(&self) -> Option<Instant> {
        let slots = self.slots.lock();
        let deadline = |slot: &Slot| Some(slot.try_lock().ok()?.as_ref()?.deadline);
        slots.values().filter_map(deadline).min()
    }

    async fn expire(&self, id: ClaimId) {
        let mut slot = self.lock(id).await;
        if !slot.is_due() {
            return;
        }
        match slot.remove().await {
            Ok(Released::Removed) => {
                self.late_releases.lock().insert(id, Instant::now());
            }
            Ok(_) => {}
            Err(error) => {
                tracing::debug!(%error, claim = %id, "could not delete a claim that is due")
            }
        }
    }

    /// Failures do not matter: a lock that has claims again must stay, and the servers collect the rest.
    async fn delete_released_locks(&self, age: Duration) {
        let names = self.context.released_locks.take_older(age);
        if let Some(connection) = self.context.pool.open_connection() {
            let delete = |name| connection.write(Write::DeleteLock(self.context.layout.lock(name)));
            join_all(names.iter().map(delete)).await;
        }
    }
}

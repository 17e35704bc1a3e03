//! This store's claims: their requests in turn, and their removal when due.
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

use crate::entry::{Entry, Site};
use crate::error::translate;
use crate::writer::Write;

/// How often due claims and vacant locks are looked for, while there may be any.
const SWEEP_EVERY: Duration = Duration::from_millis(200);

/// How long a dropped store goes on, to leave nothing behind.
const FAREWELL: Duration = Duration::from_secs(2);

type Slot = Arc<tokio::sync::Mutex<Option<Entry>>>;

pub(crate) struct Claims {
    pub(crate) site: Site,
    slots: Mutex<HashMap<ClaimId, Slot>>,
    /// Notified after each request, which may have left something for a sweep.
    changed: Notify,
}

/// One request's sole use of a claim's slot.
struct Turn<'a> {
    claims: &'a Claims,
    id: ClaimId,
    entry: OwnedMutexGuard<Option<Entry>>,
}

impl Turn<'_> {
    fn is_due(&self) -> bool {
        (self.entry.as_ref()).is_some_and(|entry| entry.is_due(Instant::now()))
    }

    async fn remove(&mut self) -> Result<Released> {
        let Some(entry) = self.entry.as_mut() else {
            return Ok(Released::Gone);
        };
        let released = entry.remove(&self.claims.site).await?;
        *self.entry = None;
        Ok(released)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // The table and this turn have a reference each; any more are requests that wait.
        let mut slots = self.claims.slots.lock();
        if self.entry.is_none() && Arc::strong_count(OwnedMutexGuard::mutex(&self.entry)) == 2 {
            slots.remove(&self.id);
        }
        self.claims.changed.notify_one();
    }
}

impl Claims {
    pub(crate) fn new(site: Site) -> Self {
        Self {
            site,
            slots: Mutex::default(),
            changed: Notify::new(),
        }
    }

    async fn turn(&self, id: ClaimId) -> Turn<'_> {
        let slot = self.slots.lock().entry(id).or_default().clone();
        Turn {
            claims: self,
            id,
            entry: slot.lock_owned().await,
        }
    }

    pub(crate) async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let mut turn = self.turn(claim.id()).await;
        if turn.is_due() {
            turn.remove().await?;
        }
        let outcome = loop {
            let entry = match &mut *turn.entry {
                Some(entry) => entry,
                vacant => vacant.insert(Entry::new(&self.site, claim)?),
            };
            match entry.session().connection().await? {
                Some(connection) => break entry.acquire(&self.site, &connection).await,
                None => *turn.entry = None,
            }
        };
        match &outcome {
            Ok(Acquired::Busy) => _ = turn.remove().await?,
            Err(error) if error.kind() != ErrorKind::Unavailable => _ = turn.remove().await,
            _ => {}
        }
        outcome
    }

    pub(crate) async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        match self.turn(renewal.claim.id()).await.entry.as_mut() {
            Some(entry) => entry.renew(&self.site, renewal).await,
            None => Ok(Renewed::Gone),
        }
    }

    pub(crate) async fn release(&self, id: ClaimId) -> Result<Released> {
        let mut turn = self.turn(id).await;
        if turn.entry.is_none() {
            // The client counts on a release to show whether the servers answer.
            let (_seat, connection) = self.site.pool.visit().await?;
            connection.catch_up().await.map_err(translate)?;
        }
        turn.remove().await
    }

    /// Follows the queue until the claim holds, or needs an `acquire`. May be cancelled.
    pub(crate) async fn wait(&self, id: ClaimId) -> Wake {
        loop {
            let alarm = {
                let mut turn = self.turn(id).await;
                let Some(entry) = turn.entry.as_mut().filter(|it| !it.is_due(Instant::now()))
                else {
                    return Wake::Recheck;
                };
                let Some(connection) = entry.session().open_connection() else {
                    return Wake::Recheck;
                };
                match entry.survey(&connection).await {
                    Ok(Some(token)) if entry.holds() => return Wake::Granted(token),
                    Ok(Some(_)) => entry.watches.alarm(),
                    Ok(None) | Err(_) => return Wake::Recheck,
                }
            };
            alarm.await;
        }
    }

    /// Sweeps until `dropped` ends. Claims that are live by then are left to expire with their sessions.
    pub(crate) async fn keep_house(self: Arc<Self>, dropped: impl Future) {
        let sweeping = async {
            loop {
                tokio::time::sleep(SWEEP_EVERY).await;
                for id in self.due() {
                    let claims = self.clone();
                    tokio::spawn(async move { claims.expire(id).await });
                }
                let claims = self.clone();
                tokio::spawn(async move { claims.delete_vacant_locks(SWEEP_EVERY).await });
                self.site.pool.tidy();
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
        let farewell = async {
            let ids: Vec<_> = self.slots.lock().keys().copied().collect();
            join_all(ids.into_iter().map(|id| self.expire(id))).await;
            self.delete_vacant_locks(Duration::ZERO).await;
            for end in self.site.pool.close_idle() {
                end.reached().await;
            }
        };
        _ = tokio::time::timeout(FAREWELL, farewell).await;
    }

    fn due(&self) -> Vec<ClaimId> {
        let now = Instant::now();
        let is_due = |entry: &Entry| entry.is_due(now);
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
        let mut turn = self.turn(id).await;
        if turn.is_due()
            && let Err(error) = turn.remove().await
        {
            tracing::debug!(%error, claim = %id, "could not delete a claim that is due");
        }
    }

    /// A lock that has claims again refuses, and one that is missed is a container for the servers to collect.
    async fn delete_vacant_locks(&self, age: Duration) {
        let names = self.site.vacancies.take_older(age);
        if let Some(connection) = self.site.pool.open_connection() {
            let delete = |name| connection.write(Write::DeleteLock(self.site.layout.lock(name)));
            join_all(names.iter().map(delete)).await;
        }
    }
}

//! The operator's steps of a move.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::inspect::is_old_part;
use super::markers::MoveStep;
use super::two_stores::{TwoStores, one_store_twice};
use crate::backend::Marker;
use crate::{ClaimStatus, Client, DistLock, Error, Guard, Lock, LockStatus, Result, Token};

/// How far the old store's tokens may rise after they are measured. Those that count microseconds,
/// the fastest, take over a month.
const TOKEN_MARGIN: i64 = 3_000_000_000_000;

/// `finish` holds this lock, so that two operators agree on one base.
const FINISH_LOCK: &str = "distlock-move";
const FINISH_WAIT: Duration = Duration::from_secs(60);
/// Short, so that an interrupted step does not hold up the next.
const STEP_LEASE: Duration = Duration::from_secs(8);

/// One listing would miss a client that holds its locks only for moments.
const SEARCH_FOR: Duration = Duration::from_secs(2);
const SEARCH_PAUSE: Duration = Duration::from_millis(20);

/// How many claims a refusal names.
const CLAIMS_NAMED: usize = 5;

/// The steps of a move between two stores. Each is safe to repeat, and to cancel.
///
/// `distlock::moving` has the same steps for URLs. Use this for stores that have none.
#[derive(Debug)]
pub struct Move {
    stores: TwoStores,
    client: Client,
}

/// Where a move stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MoveStatus {
    /// How far it has come.
    pub step: MoveStep,
    /// The claims of clients that use the old store alone, by lock, as seen within two seconds.
    /// A client that neither holds nor waits in that time is not seen.
    pub in_old_alone: Vec<LockStatus>,
}

impl Move {
    /// A move from the old of these stores to the new. It sends nothing yet.
    pub fn new(stores: TwoStores) -> Result<Self> {
        let client = Client::new(stores.clone())?;
        Ok(Self { stores, client })
    }

    /// Checks that a fleet can be rolled onto both stores, and changes nothing.
    ///
    /// Gives a sentence for each thing that the new store lacks, and each of its unsafe settings.
    pub async fn start(&self) -> Result<Vec<String>> {
        let step = self.step().await?;
        self.require_two_stores().await?;
        if let MoveStep::MarkedInOne { .. } = step {
            return Err(Error::invalid(
                "one of the two stores has the marker of a finished move; if that is this move, run \
                 `distlock move finish` again, and otherwise `distlock move clear` with that \
                 store's URL",
            ));
        }
        let TwoStores { old, new, .. } = &self.stores;
        // `finish` will need this right, and by then the fleet has been rolled.
        self.client
            .with_retries(|| old.list(FINISH_LOCK, None))
            .await?;

        let mut notes = self.client.with_retries(|| new.warnings()).await?;
        let (old, new) = (old.limits(), new.limits());
        let lost = [
            (old.all_modes && !new.all_modes, "shared locks or permits"),
            (old.fair && !new.fair, "arrival order"),
            (old.min_hold && !new.min_hold, "minimum holds"),
            (old.tickets && !new.tickets, "tickets"),
        ];
        for (_, what) in lost.iter().filter(|(is_lost, _)| *is_lost) {
            notes.push(format!("it has no {what}, so neither has the URL for both"));
        }
        if new.least_lease > old.least_lease {
            notes.push(format!("its leases are at least {:?}", new.least_lease));
        }
        Ok(notes)
    }

    /// Reads the markers, and looks for clients of the old store alone. It takes no lock.
    pub async fn status(&self) -> Result<MoveStatus> {
        Ok(MoveStatus {
            step: self.step().await?,
            in_old_alone: self.search_old_store().await?,
        })
    }

    /// Writes the marker to both stores, and gives the `token_base` for the new store's URL.
    ///
    /// From then on tokens come from the new store. It is refused as
    /// [`Invalid`](crate::ErrorKind::Invalid) if it sees a claim of a client that uses the old store
    /// alone. That changes nothing, except that a marker which is in one store is copied to the other.
    pub async fn finish(&self) -> Result<i64> {
        // A client that knows of the marker already cannot be held up by its own earlier part.
        self.step().await?;
        self.require_two_stores().await?;
        let guard = self.lock(FINISH_LOCK).wait(FINISH_WAIT).acquire().await?;
        let nobody_is_alone = refuse_any(&self.search_old_store().await?);
        let token_base = match self.step().await?.token_base() {
            Some(written) => written,
            None => nobody_is_alone
                .clone()
                .and_then(|()| self.measure_base(&guard))?,
        };
        // The new store keeps the first marker that it is given, so that one's base is used for both.
        let TwoStores { old, new, .. } = &self.stores;
        let token_base = self.mark(new, Marker::MovedHere { token_base }).await?;
        self.mark(old, Marker::MovedAway { token_base }).await?;
        // The markers are written, so a failure here would mislead. The lock then expires.
        _ = guard.release().await;
        nobody_is_alone.map(|()| token_base.max(new.token_base()))
    }

    async fn step(&self) -> Result<MoveStep> {
        self.client.with_retries(|| self.stores.read_step()).await
    }

    fn lock(&self, name: &str) -> Lock {
        self.client.lock(name).ttl(STEP_LEASE)
    }

    /// One store can have many addresses. There, the two parts of a claim keep each other out.
    async fn require_two_stores(&self) -> Result<()> {
        let unused_name = format!("{FINISH_LOCK}-{}", fastrand::u64(..));
        let guard = self.lock(&unused_name).try_acquire().await?;
        guard.ok_or_else(one_store_twice)?.release().await
    }

    /// A store's tokens rise across all its locks, so any grant shows where they stand.
    fn measure_base(&self, guard: &Guard) -> Result<i64> {
        let TwoStores {
            old, new, records, ..
        } = &self.stores;
        let tokens = guard
            .stored_claims()
            .find_map(|(it, _)| records.keep(it).tokens);
        let tokens = tokens.ok_or_else(|| Error::unavailable("the move's own lock was lost"))?;
        let base = token_base_between(tokens.old.raised_by(old.token_base())?, tokens.new)?;
        Ok(base.max(new.token_base()))
    }

    /// Gives the base of the marker that the store ends up with.
    async fn mark(&self, store: &dyn DistLock, marker: Marker) -> Result<i64> {
        let client = &self.client;
        let is_old = |marker| matches!(marker, Marker::MovedAway { .. });
        loop {
            match client.with_retries(|| store.marker()).await? {
                None => client.with_retries(|| store.add_marker(marker)).await?,
                Some(found) if is_old(found) == is_old(marker) => return Ok(found.token_base()),
                // The old store was the new one of an earlier move.
                Some(_) => client.with_retries(|| store.remove_marker()).await?,
            }
        }
    }

    /// The claims in the old store that are no part of a claim on both.
    async fn search_old_store(&self) -> Result<Vec<LockStatus>> {
        let (old, until) = (&self.stores.old, Instant::now() + SEARCH_FOR);
        let (mut found, mut cursor) = (BTreeMap::new(), None::<String>);
        loop {
            let list = || old.list("", cursor.as_deref());
            let page = self.client.with_retries(list).await?;
            for mut lock in page.locks {
                lock.holders.retain(|claim| !is_old_part(claim));
                lock.waiters.retain(|claim| !is_old_part(claim));
                if !lock.holders.is_empty() || !lock.waiters.is_empty() {
                    found.insert(lock.name.clone(), lock.raised_by(old.token_base())?);
                }
            }
            cursor = page.next;
            if cursor.is_none() {
                if Instant::now() >= until {
                    return Ok(found.into_values().collect());
                }
                sleep(SEARCH_PAUSE).await;
            }
        }
    }
}

fn refuse_any(in_old_alone: &[LockStatus]) -> Result<()> {
    let claims = in_old_alone.iter().flat_map(|lock| {
        let describe = |claim: &ClaimStatus| {
            let who = claim.label.as_ref().unwrap_or(&claim.id);
            match claim.hold_count {
                0 => format!("{who:?} has a minimum hold on {:?}", lock.name),
                _ => format!("{who:?} on {:?}", lock.name),
            }
        };
        lock.holders.iter().chain(&lock.waiters).map(describe)
    });
    match Vec::from_iter(claims.take(CLAIMS_NAMED)).join(", ") {
        none if none.is_empty() => Ok(()),
        some => Err(Error::invalid(format!(
            "cannot finish while clients use the old store alone: {some}; roll them onto the URL \
             for both, and let their minimum holds and tickets end; `distlock move status` lists \
             them all"
        ))),
    }
}

/// The base that puts a new store's tokens above an old store's, with a margin of a month.
///
/// `old` is a recent token as users saw it, and `new` one as the new store gave it, with no base.
pub fn token_base_between(old: Token, new: Token) -> Result<i64> {
    let base = (old.get() - new.get()).checked_add(TOKEN_MARGIN);
    let no_room = || Error::invalid("the old store's tokens leave no room above them");
    Ok(base.ok_or_else(no_room)?.max(0))
}

/// Removes the marker of a finished move from one store, so that it admits any client again.
///
/// Do this only when no client of that move is left.
pub async fn clear_marker(store: Arc<dyn DistLock>) -> Result<()> {
    let client = Client::builder(store.clone()).build()?;
    client.with_retries(|| store.remove_marker()).await
}

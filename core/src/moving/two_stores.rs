//! The store that takes each lock in two others.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::{join, join_all, try_join, try_join_all};
use tokio::runtime::Handle;

use super::inspect::{
    BothStatuses, IN_NEW, IN_OLD, LoneParts, TokenBases, is_new_part, is_old_part,
};
use super::markers::{MarkerReader, MoveStep};
use super::part::{NEW_PARTS, Part, Tokens};
use super::records::{Record, Records};
use crate::backend::{
    Acquired, Batcher, Claim, DIAL_TIMEOUT, Grant, NAMES_PER_READ, Page, Place, Release, Released,
    Renewal, Renewed, StoreIdentity, Wake, async_trait, within,
};
use crate::{DistLock, Error, ErrorKind, Limits, LockStatus, Name, Result};

const MARKER_READS_AT_ONCE: usize = 2;

/// Takes each lock in an old store and then in a new one, so it excludes the clients of either.
///
/// A guard is valid only while both stores hold its lock. Tokens come from the old store until the
/// move has [finished](super::Move::finish), and from the new one after that. It can do what both
/// stores can do. Clones share their claims.
///
/// `distlock::connect` makes one from the URL that `distlock move start` prints.
///
/// # Exclude a client of the old store
///
/// ```
/// use distlock_core::moving::TwoStores;
/// use distlock_core::{Client, MemoryStore};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> distlock_core::Result<()> {
/// let (old, new) = (MemoryStore::new(), MemoryStore::new());
/// let rolled = Client::new(TwoStores::open(old.clone(), new).await?)?;
/// let not_yet_rolled = Client::new(old)?;
///
/// let _guard = rolled.lock("report").acquire().await?;
/// assert!(not_yet_rolled.lock("report").try_acquire().await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct TwoStores {
    pub(super) old: Arc<dyn DistLock>,
    pub(super) new: Arc<dyn DistLock>,
    marker_reads: Arc<Batcher<MarkerReader>>,
    /// The marker's base, once it has been seen. This client never goes back to the old tokens.
    marked_base: Arc<OnceLock<i64>>,
    pub(super) records: Arc<Records>,
}

impl TwoStores {
    /// The [kind](StoreIdentity::kind) of its identity.
    pub const KIND: &str = "two stores at once";

    /// Pairs the stores, and checks that their markers allow a move from `old` to `new`.
    pub async fn open(old: impl DistLock, new: impl DistLock) -> Result<Self> {
        let stores = Self::new(old, new);
        if let (Some(old), Some(new)) = (stores.old.identity(), stores.new.identity())
            && old.is_same_store(&new)
        {
            return Err(one_store_twice());
        }
        within(DIAL_TIMEOUT, stores.read_step()).await?;
        Ok(stores)
    }

    /// Pairs the stores, and sends nothing. The first grant checks their markers.
    pub fn new(old: impl DistLock, new: impl DistLock) -> Self {
        let (old, new) = (Arc::new(old), Arc::new(new));
        Self::over(old, new, Arc::default(), Arc::default())
    }

    fn over(
        old: Arc<dyn DistLock>,
        new: Arc<dyn DistLock>,
        marked_base: Arc<OnceLock<i64>>,
        records: Arc<Records>,
    ) -> Self {
        let reader = MarkerReader {
            old: old.clone(),
            new: new.clone(),
        };
        Self {
            old,
            new,
            marker_reads: Arc::new(Batcher::new(reader, MARKER_READS_AT_ONCE, usize::MAX / 4)),
            marked_base,
            records,
        }
    }

    pub(super) async fn read_step(&self) -> Result<MoveStep> {
        let step = self.marker_reads.submit(()).await?;
        if let Some(base) = step.token_base() {
            self.marked_base.get_or_init(|| base);
        }
        Ok(step)
    }

    fn has_seen_marker(&self) -> bool {
        self.marked_base.get().is_some()
    }

    async fn is_marked(&self) -> Result<bool> {
        Ok(self.has_seen_marker() || self.read_step().await? != MoveStep::Started)
    }

    /// The URL's base for the new store can be above the marker's, after a restore from a snapshot.
    fn token_bases(&self) -> TokenBases {
        TokenBases {
            old: self.old.token_base(),
            new: (self.new.token_base()).max(self.marked_base.get().copied().unwrap_or(0)),
        }
    }

    /// The second half of an acquire. It never releases the part in the old store: that request
    /// could arrive after the next try had been granted. The client releases what it gives up.
    async fn acquire_in_new(&self, claim: &Claim, mut old: Grant) -> Result<Acquired> {
        let first_part = match self.has_seen_marker() {
            true => Part::NewAfterMarker,
            false => Part::NewBeforeMarker,
        };
        let (part, tokens, new) = loop {
            let record =
                (self.records).update(claim, |it| _ = it.new_part.get_or_insert(first_part));
            let part = record.new_part.unwrap_or(first_part);
            if record.has_changed_part {
                // At every try, since a late request can bring the earlier part back.
                let earlier = Release::new(Part::NewBeforeMarker.of(claim), Duration::ZERO);
                self.new.release(&earlier).await?;
            }
            let new = match self.new.acquire(&part.of(claim)).await? {
                Acquired::Granted(grant) => grant,
                Acquired::Queued(mut place) => {
                    (place.token, place.validity) = (old.token, place.validity.min(old.validity));
                    return self.queued(place);
                }
                Acquired::Busy => return self.queued(Place::new(old.token, old.validity)),
            };
            let tokens = Tokens {
                old: old.token,
                new: new.token,
            };
            // The marker is read after both grants. So if an earlier holder saw it, this one does.
            let was_granted_before = record.tokens == Some(tokens);
            if part == Part::NewAfterMarker || was_granted_before || !self.is_marked().await? {
                break (part, tokens, new);
            }
            self.records.update(claim, Record::change_part);
        };
        if claim.granted_lease() > claim.waiting_lease() {
            old = match self.old.acquire(&Part::Old.of(claim)).await? {
                Acquired::Granted(extended) if extended.token == old.token => extended,
                _ => return self.queued(Place::new(old.token, old.validity)),
            };
        }
        self.records.update(claim, |it| it.tokens = Some(tokens));
        let token = self.token_bases().token(part, tokens)?;
        Ok(Acquired::Granted(Grant::new(
            token,
            old.validity.min(new.validity),
        )))
    }

    /// `place` has the old store's token. A grant that one store announces is a reason to ask again.
    fn queued(&self, mut place: Place) -> Result<Acquired> {
        place.token = place.token.raised_by(self.old.token_base())?;
        place.map_wake(|_| Wake::Recheck);
        Ok(Acquired::Queued(place))
    }

    /// How a claim holds in the two stores, if it does.
    async fn held_parts(&self, claim: &Claim) -> Result<Option<(Part, Tokens)>> {
        let record = self.records.keep(claim);
        if claim.is_from_ticket() {
            // Another process may release it, and its lease may be weeks.
            self.records.remove(claim);
        }
        match record.new_part.zip(record.tokens) {
            Some(known) => Ok(Some(known)),
            None => Ok(self.read(claim.name()).await?.held_parts(claim.id())),
        }
    }

    async fn read(&self, name: &Name) -> Result<BothStatuses> {
        let (old, new) = try_join(self.old.inspect(name), self.new.inspect(name)).await?;
        let both = BothStatuses { old, new };
        self.read_marker_for([&both]).await?;
        Ok(both)
    }

    async fn read_marker_for<'a>(
        &self,
        locks: impl IntoIterator<Item = &'a BothStatuses>,
    ) -> Result<()> {
        if locks.into_iter().any(BothStatuses::needs_marker) {
            self.is_marked().await?;
        }
        Ok(())
    }

    /// Sends a removal to the old store and to these parts in the new, and gives each store's answer.
    async fn remove<F: Future<Output = Result<Released>>>(
        &self,
        new_parts: &[Part],
        remove: impl Fn(Arc<dyn DistLock>, Part) -> F,
    ) -> (Result<bool>, Result<bool>) {
        let in_new = new_parts.iter().map(|&part| remove(self.new.clone(), part));
        let (old, new) = join(remove(self.old.clone(), Part::Old), join_all(in_new)).await;
        let new: Result<Vec<_>> = new.into_iter().collect();
        (
            old.map(|answer| answer == Released::Removed),
            new.map(|answers| answers.contains(&Released::Removed)),
        )
    }
}

#[async_trait]
impl DistLock for TwoStores {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        // It may yet have to wait in the new store, and a waiter that dies must soon expire.
        let waiting = Part::Old.of(claim).with_lease(claim.waiting_lease());
        match self
            .old
            .acquire(&waiting.with_min_hold(Duration::ZERO))
            .await?
        {
            Acquired::Granted(old) => {
                (self.acquire_in_new(claim, old).await).map_err(|error| error.with_unsent(false))
            }
            Acquired::Queued(place) => self.queued(place),
            Acquired::Busy => Ok(Acquired::Busy),
        }
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        let Some((new_part, tokens)) = self.held_parts(&renewal.claim).await? else {
            return Ok(Renewed::Gone);
        };
        if self.token_bases().token(new_part, tokens)? != renewal.token {
            return Ok(Renewed::Gone);
        }
        let of =
            |part: Part, token| Renewal::new(part.of(&renewal.claim), token, renewal.hold_count);
        let (old, new) = (of(Part::Old, tokens.old), of(new_part, tokens.new));
        match join(self.old.renew(&old), self.new.renew(&new)).await {
            (Ok(Renewed::Gone), _) | (_, Ok(Renewed::Gone)) => Ok(Renewed::Gone),
            (old, new) => Ok(match both_answers(old, new)? {
                (Renewed::ValidFor(old), Renewed::ValidFor(new)) => Renewed::ValidFor(old.min(new)),
                _ => Renewed::Gone,
            }),
        }
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        let claim = &release.claim;
        let record = self.records.keep(claim);
        let new_parts = match &record.new_part {
            Some(_) if record.has_changed_part => &NEW_PARTS,
            Some(sent) => &[*sent][..],
            None if claim.is_from_ticket() || self.has_seen_marker() => &NEW_PARTS,
            None => &[Part::NewBeforeMarker],
        };
        let remove = |store: Arc<dyn DistLock>, part: Part| async move {
            let release = Release::new(part.of(claim), release.keep_for);
            store.release(&release).await
        };
        let (old, new) = self.remove(new_parts, remove).await;
        let record = self.records.update(claim, |record| {
            record.removed_from_old |= matches!(old, Ok(true));
            record.removed_from_new |= matches!(new, Ok(true));
        });
        both_answers(old, new)?;
        self.records.remove(claim);
        // A holder that has lost either part has lost the lock. A waiter may have only one.
        Ok(released(
            match record.tokens.is_some() || claim.is_from_ticket() {
                true => record.removed_from_old && record.removed_from_new,
                false => record.removed_from_old || record.removed_from_new,
            },
        ))
    }

    fn limits(&self) -> Limits {
        let (old, new) = (self.old.limits(), self.new.limits());
        Limits {
            least_lease: old.least_lease.max(new.least_lease),
            slack: old.slack.max(new.slack),
            all_modes: old.all_modes && new.all_modes,
            fair: old.fair && new.fair,
            min_hold: old.min_hold && new.min_hold,
            tickets: old.tickets && new.tickets,
            sharded: old.sharded || new.sharded,
            provisional: old.provisional || new.provisional,
            two_stores: true,
        }
    }

    fn identity(&self) -> Option<StoreIdentity> {
        let known = Vec::from_iter(
            [self.old.identity(), self.new.identity()]
                .into_iter()
                .flatten(),
        );
        let namespace = known.first().and_then(|it| it.namespace());
        let addresses = known.iter().flat_map(|it| it.addresses().to_vec());
        Some(StoreIdentity::new(Self::KIND, namespace, addresses))
    }

    fn for_watchdog(&self, runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        let (old, new) = (
            self.old.for_watchdog(runtime),
            self.new.for_watchdog(runtime),
        );
        old.as_ref().or(new.as_ref())?;
        Some(Arc::new(Self::over(
            old.unwrap_or_else(|| self.old.clone()),
            new.unwrap_or_else(|| self.new.clone()),
            self.marked_base.clone(),
            self.records.clone(),
        )))
    }

    async fn ping(&self, name: &Name) -> Result<()> {
        let (old, new) = join(self.old.ping(name), self.new.ping(name)).await;
        both_answers(old, new).map(drop)
    }

    fn reconnect(&self) {
        self.marker_reads.abort();
        self.old.reconnect();
        self.new.reconnect();
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        let both = self.read(name).await?;
        both.merge(self.token_bases(), LoneParts::HoldIfNobodyElseDoes)
    }

    async fn inspect_many(&self, names: &[Name]) -> Result<Vec<Result<LockStatus>>> {
        let (old, new) =
            try_join(self.old.inspect_many(names), self.new.inspect_many(names)).await?;
        let pair = |(old, new)| both_answers(old, new).map(|(old, new)| BothStatuses { old, new });
        let locks = Vec::from_iter(old.into_iter().zip(new).map(pair));
        self.read_marker_for(locks.iter().flatten()).await?;
        let merge = |lock: Result<BothStatuses>| lock?.merge(self.token_bases(), LoneParts::Wait);
        Ok(locks.into_iter().map(merge).collect())
    }

    /// Lists the old store, and then what only the new one has.
    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        let cursor = cursor.unwrap_or(IN_OLD);
        let (store, rest) = cursor.split_at_checked(IN_OLD.len()).unwrap_or_default();
        let (listed, other) = match store {
            IN_OLD => (&self.old, &self.new),
            IN_NEW => (&self.new, &self.old),
            _ => return Err(Error::invalid("this is not the cursor of a page")),
        };
        let page = listed
            .list(prefix, Some(rest).filter(|it| !it.is_empty()))
            .await?;
        let names = Vec::from_iter(page.locks.iter().map(|lock| lock.name.clone()));
        let reads = names
            .chunks(NAMES_PER_READ)
            .map(|it| other.inspect_many(it));
        let others = try_join_all(reads).await?.into_iter().flatten();

        let mut locks = Vec::new();
        for (listed, other) in page.locks.into_iter().zip(others) {
            match other {
                Ok(new) if store == IN_OLD => locks.push(BothStatuses { old: listed, new }),
                // The first pass has shown it.
                Ok(old)
                    if old.holders.iter().any(is_old_part)
                        && listed.holders.iter().all(is_new_part) => {}
                Ok(old) => locks.push(BothStatuses { old, new: listed }),
                // As on one store, a lock that cannot be parsed is left out.
                Err(error) if error.kind() == ErrorKind::Invalid => {}
                Err(error) => return Err(error),
            }
        }
        self.read_marker_for(&locks).await?;
        let merge =
            |it: &BothStatuses| it.merge(self.token_bases(), LoneParts::HoldIfNobodyElseDoes);
        let mut locks = locks.iter().map(merge).collect::<Result<Vec<_>>>()?;
        locks.retain(|lock| !lock.is_free());
        let next = page.next.map(|next| format!("{store}{next}"));
        let then_new = (store == IN_OLD).then(|| IN_NEW.to_owned());
        Ok(Page::new(locks, next.or(then_new)))
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        if let Some(id) = claim_id.strip_prefix(IN_OLD) {
            return self.old.evict(name, id).await;
        }
        if let Some(id) = claim_id.strip_prefix(IN_NEW) {
            return self.new.evict(name, id).await;
        }
        let Ok(id) = claim_id.parse() else {
            return Ok(Released::Gone);
        };
        let evict = |store: Arc<dyn DistLock>, part: Part| async move {
            store.evict(name, &part.id(id).to_string()).await
        };
        let (old, new) = self.remove(&NEW_PARTS, evict).await;
        let (old, new) = both_answers(old, new).map_err(|error| error.with_unsent(false))?;
        Ok(released(old || new))
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        let (old, new) = try_join(self.old.warnings(), self.new.warnings()).await?;
        let old = old
            .iter()
            .map(|warning| format!("the old store: {warning}"));
        let new = new
            .iter()
            .map(|warning| format!("the new store: {warning}"));
        Ok(old.chain(new).collect())
    }
}

/// Both answers, or the error that says more. That is unsent only if no failed request was sent.
fn both_answers<T>(old: Result<T>, new: Result<T>) -> Result<(T, T)> {
    match (old, new) {
        (Err(old), Err(new)) => {
            let is_unsent = old.is_unsent() && new.is_unsent();
            Err(old.or_more_specific(new).with_unsent(is_unsent))
        }
        (old, new) => Ok((old?, new?)),
    }
}

fn released(was_live: bool) -> Released {
    match was_live {
        true => Released::Removed,
        false => Released::Gone,
    }
}

pub(super) fn one_store_twice() -> Error {
    Error::invalid(
        "the old and the new URL name the same store and namespace, so there is nothing to move",
    )
}

impl fmt::Debug for TwoStores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TwoStores")
            .field("marked_base", &self.marked_base.get())
            .finish_non_exhaustive()
    }
}

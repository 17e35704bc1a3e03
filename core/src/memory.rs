//! The `memory://` store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::backend::{
    Acquired, Claim, Limits, Marker, Page, Queue, QueuedClaim, Release, Released, Renewal, Renewed,
    Scope, StoreIdentity, StoreUrl, Waiters, async_trait,
};
use crate::{DistLock, Error, LockStatus, Name, Result, Token};

/// Locks in this process's memory: the contract in its plainest form, and a store for unit tests.
///
/// It follows tokio's clock, so a test with paused time can let a lease run out at once. Clones
/// share their locks. For outages and lost locks, use [`TestStore`](crate::testing::TestStore).
///
/// # Play two hosts in one test
///
/// ```
/// # use distlock_core::{Client, MemoryStore};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> distlock_core::Result<()> {
/// let store = MemoryStore::new();
/// let (alice, bob) = (Client::new(store.clone())?, Client::new(store)?);
///
/// let _guard = alice.lock("report").acquire().await?;
/// assert!(bob.lock("report").try_acquire().await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct MemoryStore {
    table: Arc<Mutex<Table>>,
    waiters: Waiters,
    scope: Scope,
}

/// A namespace and a name.
type Key = (Option<String>, Name);

#[derive(Debug, Default)]
struct Table {
    locks: BTreeMap<Key, Vec<QueuedClaim>>,
    /// By namespace.
    markers: BTreeMap<Option<String>, Marker>,
    last_token: i64,
    started: Option<Instant>,
    sweep_at_size: usize,
}

impl Table {
    fn now(&mut self) -> Duration {
        self.started.get_or_insert_with(Instant::now).elapsed()
    }

    /// Forgets abandoned locks whenever the table has doubled, which costs little per request.
    fn sweep(&mut self, now: Duration) {
        if self.locks.len() >= self.sweep_at_size {
            self.locks
                .retain(|_, claims| claims.iter().any(|claim| claim.expires_at > now));
            self.sweep_at_size = 2 * self.locks.len() + 64;
        }
    }
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// Opens `memory://`, a new store each time, or `memory://NAME`, which the whole process shares.
    pub fn open(url: &StoreUrl) -> Result<Self> {
        static NAMED: Mutex<BTreeMap<String, MemoryStore>> = Mutex::new(BTreeMap::new());
        if url.scheme() != "memory" {
            return Err(Error::invalid(format!(
                "{}:// is not memory://",
                url.scheme()
            )));
        }
        url.allow_options(&[])?;
        let store = match url.location() {
            "" => Self::new(),
            name => NAMED.lock().entry(name.to_owned()).or_default().clone(),
        };
        Ok(Self {
            scope: url.scope().clone(),
            ..store
        })
    }

    fn namespace(&self) -> Option<String> {
        self.scope.namespace().map(str::to_owned)
    }

    fn change<T>(&self, name: &Name, step: impl FnOnce(&mut Queue, &mut i64) -> T) -> T {
        let key = (self.namespace(), name.clone());
        let mut table = self.table.lock();
        let now = table.now();
        table.sweep(now);
        let mut queue = Queue::new(table.locks.remove(&key).unwrap_or_default(), now);
        if queue.met_expired() {
            self.waiters.wake_holders(&queue);
        }
        let outcome = step(&mut queue, &mut table.last_token);
        let claims = queue.into_claims();
        if !claims.is_empty() {
            table.locks.insert(key, claims);
        }
        outcome
    }

    fn remove(&self, name: &Name, step: impl FnOnce(&mut Queue) -> Released) -> Released {
        self.change(name, |queue, _| {
            let released = step(queue);
            queue
                .wakes()
                .for_each(|(id, wake)| self.waiters.wake(id, wake));
            released
        })
    }
}

#[async_trait]
impl DistLock for MemoryStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        Ok(self.change(claim.name(), |queue, last_token| {
            let next_token = || {
                *last_token += 1;
                Token::new(*last_token)
            };
            match queue.acquire(claim, next_token) {
                Acquired::Queued(place) => {
                    Acquired::Queued(place.woken_by(self.waiters.register(claim)))
                }
                settled => settled,
            }
        }))
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        Ok(self.change(renewal.claim.name(), |queue, _| queue.renew(renewal)))
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        Ok(self.remove(release.claim.name(), |queue| queue.release(release)))
    }

    fn limits(&self) -> Limits {
        Limits::full(Duration::from_secs(1)).with_tickets()
    }

    fn token_base(&self) -> i64 {
        self.scope.token_base()
    }

    fn identity(&self) -> Option<StoreIdentity> {
        let address = format!("{}/{:p}", std::process::id(), self.table);
        Some(StoreIdentity::new(
            "memory",
            self.scope.namespace(),
            [address],
        ))
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        Ok(self.change(name, |queue, _| queue.status(name.clone())))
    }

    async fn list(&self, prefix: &str, _cursor: Option<&str>) -> Result<Page> {
        let mut table = self.table.lock();
        let now = table.now();
        let locks = (table.locks.iter())
            .filter(|((namespace, name), _)| {
                namespace.as_deref() == self.scope.namespace() && name.starts_with(prefix)
            })
            .map(|((_, name), claims)| Queue::new(claims.clone(), now).status(name.clone()))
            .filter(|lock| !lock.is_free());
        Ok(Page::new(locks.collect(), None))
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        Ok(claim_id.parse().map_or(Released::Gone, |id| {
            self.remove(name, |queue| queue.evict(id))
        }))
    }

    async fn marker(&self) -> Result<Option<Marker>> {
        Ok(self.table.lock().markers.get(&self.namespace()).copied())
    }

    async fn add_marker(&self, marker: Marker) -> Result<()> {
        let markers = &mut self.table.lock().markers;
        markers.entry(self.namespace()).or_insert(marker);
        Ok(())
    }

    async fn remove_marker(&self) -> Result<()> {
        self.table.lock().markers.remove(&self.namespace());
        Ok(())
    }
}

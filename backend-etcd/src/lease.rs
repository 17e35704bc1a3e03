//! Leases that are shared for a moment and never kept alive.
//!
//! A lease is granted about a second longer than its claims need, and takes claims only while it has
//! enough time left. A renewal moves a key to a newer lease. So a key that nobody renews dies on
//! time, whatever else its client holds and however late its request arrived.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use distlock_core::Result;
use distlock_core::backend::{Claim, ClaimId};
use etcd_client::LeaseGrantOptions;
use parking_lot::Mutex;

use crate::connection::Connection;
use crate::login::LoggedInClient;

/// The shortest lease that etcd grants with its default election timeout.
pub(crate) const LEAST_LEASE: Duration = Duration::from_secs(2);

/// Up to 1.5 s is added to a lease, and etcd looks for expired ones twice a second.
pub(crate) const SLACK: Duration = Duration::from_millis(2500);

/// What is added to a lease before it is rounded up to whole seconds.
const LEAST_SURPLUS: Duration = Duration::from_millis(500);

/// A lease that is used with less surplus than this has its successor granted in the background.
const GRANT_AHEAD: Duration = Duration::from_millis(250);

/// On each put by a user other than root, etcd checks the right to every key of the put's lease.
const MAX_KEYS: usize = 256;

/// From this length on, a claim that a watchdog renews may be given only part of its lease.
const LONG: Duration = Duration::from_secs(30);

/// A ticket's key has a lease of its own. Its id is this, plus the claim's age at the grant, plus
/// some random low bits.
///
/// That is above the id of any [`Lease`], so a late request of the process that stored the claim
/// takes the ticket's lease for the later one, and leaves the key on it.
const FIRST_TICKET_ID: i64 = 3 << 61;
const RANDOM_BITS: u32 = 30;
const AGE_UNIT: Duration = Duration::from_millis(100);

const SECOND: Duration = Duration::from_secs(1);

/// The id of a new lease for the key of a ticket of this age. It lasts for `length` from now.
pub(crate) async fn grant_for_ticket(
    connection: &Connection,
    length: Duration,
    age: Duration,
) -> Result<i64> {
    let age = i32::try_from(age.as_millis().div_ceil(AGE_UNIT.as_millis())).unwrap_or(i32::MAX);
    let id = FIRST_TICKET_ID + (i64::from(age) << RANDOM_BITS) + fastrand::i64(0..1 << RANDOM_BITS);
    let seconds = length.as_millis().div_ceil(1000) as i64;
    grant(&connection.client, id, seconds).await.map(|_| id)
}

/// Returns the seconds that etcd gave, which may be more. With an id of 0, etcd chooses one.
pub(crate) async fn grant(client: &LoggedInClient, id: i64, seconds: i64) -> Result<i64> {
    let granted = client.call(|etcd| async move {
        let options = LeaseGrantOptions::new().with_id(id);
        etcd.lease_client().grant(seconds, Some(options)).await
    });
    Ok(granted.await?.ttl())
}

/// What etcd says of a lease.
#[derive(Clone, Copy)]
pub(crate) struct LeaseStatus {
    /// In whole seconds, rounded down. Zero if the lease has expired.
    pub(crate) time_left: Duration,
    /// If it is a ticket's, the most that the claim's age can be.
    greatest_age: Option<Duration>,
}

impl LeaseStatus {
    pub(crate) async fn read(connection: &Connection, id: i64) -> Result<Self> {
        let answer = (connection.client)
            .call(|etcd| async move { etcd.lease_client().time_to_live(id, None).await })
            .await?;
        let seconds = |count: i64| Duration::from_secs(count.try_into().unwrap_or(0));
        let greatest_age = (id >= FIRST_TICKET_ID && answer.granted_ttl() > 0).then(|| {
            let at_grant = AGE_UNIT * ((id - FIRST_TICKET_ID) >> RANDOM_BITS) as u32;
            at_grant + seconds(answer.granted_ttl() - answer.ttl())
        });
        Ok(Self {
            time_left: seconds(answer.ttl()),
            greatest_age,
        })
    }

    /// How long a ticket's new lease must last, unless this one is a ticket's and lasts for `needed`.
    /// It ends no earlier than this one.
    pub(crate) fn replacement_for(self, needed: Duration) -> Option<Duration> {
        let will_do = self.greatest_age.is_some() && self.time_left >= needed;
        (!will_do).then(|| needed.max(self.time_left + SECOND))
    }

    /// A ticket's age times its minimum and maximum hold, and etcd's leases are its only clock. They
    /// count in whole seconds, so the wall clocks give the fraction, and no more than that.
    pub(crate) fn correct_age(self, by_wall_clocks: Duration) -> Duration {
        self.greatest_age.map_or(by_wall_clocks, |greatest| {
            by_wall_clocks.clamp(greatest.saturating_sub(SECOND + AGE_UNIT), greatest)
        })
    }
}

/// How long a key should live.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lifetime {
    length: Duration,
    /// A lease with less left than this has its successor granted in the background.
    usual: Duration,
    /// A lease with less left than this is not used: the request waits for a new one.
    least: Duration,
}

impl Lifetime {
    pub(crate) fn whole(length: Duration) -> Self {
        Self {
            length,
            usual: length,
            least: length,
        }
    }

    /// For a claim that is already stored.
    pub(crate) fn renewing(claim: &Claim, length: Duration) -> Self {
        if claim.is_fixed() || !claim.min_hold().is_zero() {
            return Self::whole(length);
        }
        // Every lease stays in etcd until it expires, so long ones are granted less often.
        let usual = length - length.saturating_sub(LONG) / 10;
        Self {
            length,
            usual,
            least: usual,
        }
    }

    /// For a new claim, which should not wait for a grant because its client was idle for a while.
    pub(crate) fn creating(claim: &Claim, length: Duration) -> Self {
        let mut lifetime = Self::renewing(claim, length);
        if length >= LONG && !claim.is_fixed() && claim.min_hold().is_zero() {
            lifetime.least = length * 2 / 3;
        }
        lifetime
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Lease {
    /// Rises with the deadline, so a transaction can tell which of this process's leases ends later.
    pub(crate) id: i64,
    /// Counted from before the grant was sent, so etcd's is no earlier.
    deadline: Instant,
}

impl Lease {
    fn ending_in(ttl: Duration) -> Self {
        static ORIGIN: LazyLock<(Instant, i64)> =
            LazyLock::new(|| (Instant::now(), fastrand::i64(1..1 << 62)));
        let (epoch, first_id) = *ORIGIN;
        let deadline = Instant::now() + ttl;
        Self {
            id: first_id + (deadline - epoch).as_nanos() as i64,
            deadline,
        }
    }

    pub(crate) fn left_at(self, time: Instant) -> Duration {
        self.deadline.saturating_duration_since(time)
    }
}

/// The newest lease of each length.
#[derive(Default)]
pub(crate) struct Leases(Mutex<HashMap<Duration, Arc<LeaseCache>>>);

/// The leases of one length.
struct LeaseCache {
    ttl: Duration,
    newest: Mutex<Option<Newest>>,
    granting: Arc<tokio::sync::Mutex<()>>,
}

struct Newest {
    lease: Lease,
    /// Those that may have a key on it.
    claims: HashSet<ClaimId>,
}

impl Leases {
    /// A lease that lasts for the lifetime, counted from `start`, and has room for the claim's key.
    pub(crate) async fn get(
        &self,
        connection: &Connection,
        claim: ClaimId,
        lifetime: Lifetime,
        start: Instant,
    ) -> Result<Lease> {
        let cache = self.cache(lifetime.length);
        if let Some((lease, keys)) = cache.reserve(claim, lifetime.least, start) {
            if lease.left_at(start) < lifetime.usual + GRANT_AHEAD || keys > MAX_KEYS / 2 {
                self.grant_ahead(connection, lifetime.length);
            }
            return Ok(lease);
        }
        let _granting = cache.granting.lock().await;
        match cache.reserve(claim, lifetime.least, start) {
            Some((lease, _)) => Ok(lease),
            // Boxed, because it is rare and would enlarge the future of every request.
            None => Box::pin(cache.grant(&connection.client, Some(claim))).await,
        }
    }

    /// Frees the room of a claim whose key is gone, so that short holds use up no leases.
    pub(crate) fn remove_claim(&self, claim: ClaimId) {
        for cache in self.0.lock().values() {
            if let Some(newest) = &mut *cache.newest.lock() {
                newest.claims.remove(&claim);
            }
        }
    }

    /// Gets a lease ready for claims of this length, unless one is on its way.
    pub(crate) fn grant_ahead(&self, connection: &Connection, length: Duration) {
        let cache = self.cache(length);
        let Ok(granting) = cache.granting.clone().try_lock_owned() else {
            return;
        };
        let client = connection.client.clone();
        connection.spawn(async move {
            if let Err(error) = cache.grant(&client, None).await {
                tracing::debug!(%error, "could not get an etcd lease ahead of need");
            }
            drop(granting);
        });
    }

    /// For when etcd may have lost or revoked them.
    pub(crate) fn forget(&self) {
        self.0.lock().clear();
    }

    fn cache(&self, length: Duration) -> Arc<LeaseCache> {
        let ttl = Duration::from_secs((length + LEAST_SURPLUS).as_millis().div_ceil(1000) as u64);
        let mut by_ttl = self.0.lock();
        if let Some(cache) = by_ttl.get(&ttl) {
            return cache.clone();
        }
        let now = Instant::now();
        by_ttl.retain(|ttl, cache| Arc::strong_count(cache) > 1 || cache.lasts(*ttl / 2, now));
        let cache = LeaseCache {
            ttl,
            newest: Mutex::default(),
            granting: Arc::default(),
        };
        by_ttl.entry(ttl).or_insert(Arc::new(cache)).clone()
    }
}

impl LeaseCache {
    fn lasts(&self, least: Duration, start: Instant) -> bool {
        let newest = self.newest.lock();
        newest
            .as_ref()
            .is_some_and(|newest| newest.lease.left_at(start) >= least)
    }

    /// The newest lease and its number of keys, if it lasts and has room for one more.
    fn reserve(&self, claim: ClaimId, least: Duration, start: Instant) -> Option<(Lease, usize)> {
        let mut newest = self.newest.lock();
        let Newest { lease, claims } = newest.as_mut()?;
        (lease.left_at(start) >= least && claims.len() < MAX_KEYS).then(|| {
            claims.insert(claim);
            (*lease, claims.len())
        })
    }

    async fn grant(&self, client: &LoggedInClient, first: Option<ClaimId>) -> Result<Lease> {
        let lease = Lease::ending_in(self.ttl);
        grant(client, lease.id, self.ttl.as_secs() as i64).await?;
        let claims = HashSet::from_iter(first);
        *self.newest.lock() = Some(Newest { lease, claims });
        Ok(lease)
    }
}

//! A backend of only the three required methods, written with public items alone.
//!
//! A map stands in for the server. What is done under its mutex is what a real store must do in
//! one atomic step, and `Instant` stands in for the server's clock.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use distlock_core::backend::{
    Acquired, Claim, ClaimId, Grant, Release, Released, Renewal, Renewed, StoreUrl, async_trait,
};
use distlock_core::{DistLock, Error, Name, Result, Token};

static SERVER: Mutex<Server> = Mutex::new(Server {
    locks: BTreeMap::new(),
    last_token: 0,
});

struct Server {
    locks: BTreeMap<Key, Holder>,
    /// Outlives every lock, so that a name's tokens rise after the name has been forgotten.
    last_token: i64,
}

/// A namespace and a name.
type Key = (Option<String>, Name);

struct Holder {
    id: ClaimId,
    token: Token,
    expires: Instant,
}

pub(crate) struct MinimalStore {
    namespace: Option<String>,
}

impl MinimalStore {
    pub(crate) fn connect(url: &StoreUrl) -> Result<Self> {
        url.allow_options(&[])?;
        if url.scope().token_base() != 0 {
            return Err(Error::unsupported("this store has no token_base"));
        }
        Ok(Self {
            namespace: url.scope().namespace().map(str::to_owned),
        })
    }

    /// The server, with the claim's lock cleared of a holder that has expired.
    fn begin(&self, claim: &Claim) -> (MutexGuard<'static, Server>, Key, Instant) {
        let mut server = SERVER.lock().unwrap_or_else(PoisonError::into_inner);
        let (key, now) = (
            (self.namespace.clone(), claim.name().clone()),
            Instant::now(),
        );
        if server
            .locks
            .get(&key)
            .is_some_and(|holder| holder.expires <= now)
        {
            server.locks.remove(&key);
        }
        (server, key, now)
    }
}

#[async_trait]
impl DistLock for MinimalStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let (mut server, key, now) = self.begin(claim);
        let Server { locks, last_token } = &mut *server;
        let holder = locks.entry(key).or_insert_with(|| {
            *last_token += 1;
            Holder {
                id: claim.id(),
                token: Token::new(*last_token),
                expires: now,
            }
        });
        // A resent request finds its own claim, and gets the same token.
        if holder.id != claim.id() {
            return Ok(Acquired::Busy);
        }
        holder.expires = now + claim.lease();
        Ok(Acquired::Granted(Grant::new(holder.token, claim.lease())))
    }

    async fn renew(&self, Renewal { claim, token, .. }: &Renewal) -> Result<Renewed> {
        let (mut server, key, now) = self.begin(claim);
        Ok(match server.locks.get_mut(&key) {
            Some(holder) if holder.id == claim.id() && holder.token == *token => {
                holder.expires = now + claim.lease();
                Renewed::ValidFor(claim.lease())
            }
            _ => Renewed::Gone,
        })
    }

    async fn release(&self, Release { claim, .. }: &Release) -> Result<Released> {
        let (mut server, key, _) = self.begin(claim);
        if server
            .locks
            .get(&key)
            .is_none_or(|holder| holder.id != claim.id())
        {
            return Ok(Released::Gone);
        }
        server.locks.remove(&key);
        Ok(Released::Removed)
    }
}

//! The `DistLock` for memcached.

use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{
    Acquired, Claim, Grant, Login, ManagedConnection, Release, Released, Renewal, Renewed,
    StoreUrl, async_trait,
};
use distlock_core::{DistLock, Error, Limits, Name, Result};
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;

use crate::session::Address;

/// Memcached's clock counts whole seconds and is read once a second, so an item can expire two
/// seconds early. The third is for a busy server that reads it late.
const EARLY_EXPIRY: u64 = 3;

/// Memcached takes anything above 30 days for a date.
const LONGEST_TTL: u64 = 30 * 24 * 60 * 60;

/// Locks in one memcached server, at `memcached://HOST[:PORT]?namespace=NAME`.
pub struct MemcachedStore {
    connection: ManagedConnection<Address>,
    namespace: String,
}

impl MemcachedStore {
    /// Checks the URL, and connects.
    pub async fn connect(url: &StoreUrl) -> Result<Self> {
        url.allow_options(&[])?;
        if url.scope().token_base() != 0 {
            return Err(Error::unsupported("this store has no token_base"));
        }
        let [server] = &url.endpoints()?[..] else {
            return Err(Error::invalid("name one memcached server"));
        };
        if server.user().is_some() || server.password().is_some() {
            return Err(Error::unsupported("this store has no logins"));
        }
        let address = format!("{}:{}", server.host(), server.port().unwrap_or(11211));
        let connection = ManagedConnection::new(Address(address), Login::default());
        connection.connect().await?;
        Ok(Self {
            connection,
            namespace: url.scope().namespace().unwrap_or_default().to_owned(),
        })
    }

    /// A key has at most 250 bytes and no spaces, and a name may have more of both.
    fn key(&self, name: &Name) -> String {
        let digest = Sha256::digest(format!("{}\x1f{name}", self.namespace));
        format!("distlock:{}", hex::encode(digest))
    }
}

/// The seconds to ask memcached for, and how long the claim is then sure to live.
fn expiry(claim: &Claim) -> (u64, Duration) {
    let ttl = (claim.lease().as_secs_f64().ceil() as u64 + EARLY_EXPIRY).min(LONGEST_TTL);
    let validity = claim.lease().min(Duration::from_secs(ttl - EARLY_EXPIRY));
    (ttl, validity)
}

#[async_trait]
impl DistLock for MemcachedStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let (key, (ttl, validity)) = (&self.key(claim.name()), expiry(claim));
        let granted = |token| Ok(Acquired::Granted(Grant::new(token, validity)));
        let exchange = self.connection.exchange(|session| async move {
            loop {
                if let Some(token) = session.add(key, claim, ttl).await? {
                    return granted(token);
                }
                match session.read(key).await? {
                    Some(other) if other.id != claim.id() => return Ok(Acquired::Busy),
                    // A resent request finds its own claim, and gets the same token.
                    Some(own) if session.extend(key, &own, ttl).await? => {
                        return granted(own.token);
                    }
                    _ => continue,
                }
            }
        });
        exchange.await
    }

    async fn renew(&self, Renewal { claim, token, .. }: &Renewal) -> Result<Renewed> {
        let (key, (ttl, validity)) = (&self.key(claim.name()), expiry(claim));
        let exchange = self.connection.exchange(|session| async move {
            while let Some(record) = session.read(key).await?
                && (record.id, record.token) == (claim.id(), *token)
            {
                if session.extend(key, &record, ttl).await? {
                    return Ok(Renewed::ValidFor(validity));
                }
            }
            Ok(Renewed::Gone)
        });
        exchange.await
    }

    async fn release(&self, Release { claim, .. }: &Release) -> Result<Released> {
        let key = &self.key(claim.name());
        let exchange = self.connection.exchange(|session| async move {
            while let Some(record) = session.read(key).await?
                && record.id == claim.id()
            {
                if session.remove(key, &record).await? {
                    return Ok(Released::Removed);
                }
            }
            Ok(Released::Gone)
        });
        exchange.await
    }

    fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        // A claim outlives its lease by what `expiry` adds and rounds up, and by a late clock.
        limits.slack += Duration::from_secs(EARLY_EXPIRY + 2);
        limits
    }

    fn for_watchdog(&self, _runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        Some(Arc::new(Self {
            connection: self.connection.fork(),
            namespace: self.namespace.clone(),
        }))
    }

    async fn ping(&self, name: &Name) -> Result<()> {
        let key = &self.key(name);
        let read = (self.connection).exchange(|session| async move { session.read(key).await });
        read.await.map(drop)
    }

    fn reconnect(&self) {
        self.connection.reconnect();
    }
}

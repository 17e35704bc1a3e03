//! The store, and its requests.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{
    Acquired, Claim, Grant, LazyStore, Marker, Page, Place, Release, Released, Renewal, Renewed,
    Scope, StoreIdentity, StoreUrl, Wake, async_trait,
};
use distlock_core::{DistLock, Error, Limits, LockStatus, Name, Result, Token};
use futures_util::FutureExt;
use futures_util::future::join_all;
use redis::{FromRedisValue, Value, cmd};
use tokio::runtime::Handle;

use crate::batch::Reply;
use crate::error::from_driver;
use crate::options::Options;
use crate::script::{Request, Verb};
use crate::servers::{Servers, Traffic};
use crate::{cluster, inspect, layout, marker, warnings};

/// Locks on Redis or Valkey. Clones share their connections.
///
/// ```no_run
/// # use distlock_core::Client;
/// # use distlock_redis::RedisStore;
/// # async fn example() -> distlock_core::Result<()> {
/// let store = RedisStore::connect(&"redis://localhost?namespace=billing".parse()?).await?;
/// let guard = Client::new(store)?.lock("invoice/42").acquire().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStore {
    servers: Arc<Servers>,
}

impl RedisStore {
    /// Connects to the server, the sentinels' primary or the cluster that the URL names.
    ///
    /// The schemes are `redis` and `valkey`, or `rediss` and `valkeys` for TLS, each alone or with
    /// `+sentinel` or `+cluster`; and `redis+unix`. It fails within five seconds if the servers
    /// cannot be reached or refuse the login.
    pub async fn connect(url: &StoreUrl) -> Result<Self> {
        Self::open(Options::parse(url)?.into()).await
    }

    /// Like [`connect`](Self::connect), but only checks the URL now, and connects on first use.
    pub fn connect_lazy(url: &StoreUrl) -> Result<LazyStore> {
        let options = Arc::new(Options::parse(url)?);
        Ok(LazyStore::new(url, limits(&options), move || {
            Self::open(options.clone())
        }))
    }

    /// Connects to one server, with the address, login and TLS settings of the driver's client.
    pub async fn from_client(client: &redis::Client, scope: Scope) -> Result<Self> {
        Self::open(Options::from_client(client, &scope).into()).await
    }

    async fn open(options: Arc<Options>) -> Result<Self> {
        let servers = Arc::new(Servers::connect(options).await?);
        Ok(Self { servers })
    }

    async fn send(&self, name: &Name, verb: Verb, traffic: Traffic) -> Result<Reply> {
        let request = |is_redirected| Request {
            keys: self.servers.options().layout.keys(name),
            verb: verb.clone(),
            is_redirected,
        };
        let first = request(false);
        let owner = self
            .servers
            .connection_for(first.keys.slot, traffic)
            .await?;
        let mut reply = owner.send(first).await;
        // An ASK is good for one request: only the slot's owner knows which keys have left it.
        if let Err(error) = &reply
            && let Some(importer) = cluster::redirection(error, owner.address())
        {
            let importer = self.servers.connection_to(&importer, traffic);
            reply = Box::pin(importer.send(request(true))).await;
        }
        self.servers.note_outage(reply)
    }

    async fn read(&self, name: &Name, verb: Verb) -> Result<LockStatus> {
        let reply = self.send(name, verb, Traffic::Other).await?;
        Ok(inspect::status(name.clone(), reply.parse()?))
    }

    async fn remove(&self, name: &Name, verb: Verb) -> Result<Released> {
        let reply = self.send(name, verb, Traffic::Other);
        Ok(match reply.await?.parse()? {
            true => Released::Removed,
            false => Released::Gone,
        })
    }

    /// A grant that does not count yet stays in the store, where it keeps its place. The client asks
    /// again, or releases it on giving up. Undoing it from here could arrive after that next request.
    fn acquired(&self, claim: &Claim, reply: Reply) -> Result<Acquired> {
        let options = self.servers.options();
        let grace_left = reply.connection.grace_left();
        let (token, recheck_in) = match (&reply.value, grace_left) {
            // Whoever is in the way may have a grant that does not count, so "busy" needs as much.
            (Value::Int(0), None) => return reply.require_replicas().map(|()| Acquired::Busy),
            (&Value::Int(token), None) => {
                reply.require_replicas()?;
                let validity = options.validity(claim.granted_lease());
                return Ok(Acquired::Granted(Grant::new(Token::new(token), validity)));
            }
            (&Value::Int(token @ 1..), Some(left)) if claim.queues() => (token, left),
            (Value::Int(_), Some(left)) => {
                return Err(Error::unavailable(format!(
                    "Redis has restarted, and restart_grace forbids grants for {left:.1?} more"
                )));
            }
            (place, _) => {
                let (token, millis, is_foreign) =
                    <(i64, u64, bool)>::from_redis_value_ref(place).map_err(from_driver)?;
                if is_foreign && options.layout.is_shared_with_redisson() {
                    reply.connection.listener.follow_redisson(claim.name());
                }
                (token, Duration::from_millis(millis))
            }
        };
        // A hand-off that is announced is valid for as long as the place was.
        let validity = options.validity(claim.waiting_lease());
        let place = Place::new(Token::new(token), validity).recheck_in(recheck_in);
        let must_confirm_hand_off = options.min_replicas > 0 || grace_left.is_some();
        Ok(Acquired::Queued(match reply.wakeup {
            Some(wakeup) if must_confirm_hand_off => place.woken_by(wakeup.map(|_| Wake::Recheck)),
            Some(wakeup) => place.woken_by(wakeup),
            None => place,
        }))
    }
}

fn limits(options: &Options) -> Limits {
    let mut limits = Limits::full(Duration::from_secs(1)).with_tickets();
    limits.sharded = options.is_cluster();
    limits
}

#[async_trait]
impl DistLock for RedisStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let verb = Verb::Acquire(claim.clone());
        let reply = self.send(claim.name(), verb, Traffic::Grants).await?;
        self.servers.note_outage(self.acquired(claim, reply))
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        let verb = Verb::Renew(renewal.clone());
        let reply = (self.send(renewal.claim.name(), verb, Traffic::Renewals)).await?;
        let replicated = self.servers.note_outage(reply.require_replicas());
        let validity = self.servers.options().validity(renewal.claim.lease());
        match reply.parse()? {
            true => replicated.map(|()| Renewed::ValidFor(validity)),
            false => Ok(Renewed::Gone),
        }
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        let (id, keep_for) = (release.claim.id(), release.keep_for);
        self.remove(release.claim.name(), Verb::Release { id, keep_for })
            .await
    }

    fn limits(&self) -> Limits {
        limits(self.servers.options())
    }

    fn token_base(&self) -> i64 {
        self.servers.options().token_base
    }

    fn identity(&self) -> Option<StoreIdentity> {
        Some(self.servers.options().identity())
    }

    fn for_watchdog(&self, _runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        let servers = Arc::new(self.servers.fork());
        Some(Arc::new(Self { servers }))
    }

    async fn ping(&self, name: &Name) -> Result<()> {
        let slot = self.servers.options().layout.keys(name).slot;
        let connection = self.servers.connection_for(slot, Traffic::Renewals).await?;
        self.servers
            .note_outage(connection.query(&cmd("PING")).await)
    }

    fn reconnect(&self) {
        self.servers.reconnect();
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        self.read(name, Verb::Inspect).await
    }

    async fn inspect_many(&self, names: &[Name]) -> Result<Vec<Result<LockStatus>>> {
        Ok(join_all(names.iter().map(|name| self.read(name, Verb::Watch))).await)
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        inspect::list(self, &self.servers, prefix, cursor).await
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        // The fields of a hash that is no lock are left alone.
        match layout::is_holder_id(claim_id) {
            true => self.remove(name, Verb::Evict(claim_id.to_owned())).await,
            false => Ok(Released::Gone),
        }
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        warnings::collect(&self.servers).await
    }

    async fn marker(&self) -> Result<Option<Marker>> {
        marker::read(&self.servers).await
    }

    async fn add_marker(&self, marker: Marker) -> Result<()> {
        marker::add(&self.servers, marker).await
    }

    async fn remove_marker(&self) -> Result<()> {
        marker::remove(&self.servers).await
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("RedisStore").field(self.servers.options())).finish()
    }
}

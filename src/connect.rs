//! From a URL to a store.

use std::sync::Arc;

use distlock_core::backend::{LazyStore, StoreUrl, check_marker};
use distlock_core::moving::{MoveUrl, TwoStores};
use distlock_core::testing::TestStore;
use distlock_core::{Client, Credentials, DistLock, Error, MemoryStore, Result};
use futures_util::future::try_join;

/// Connects to the store that a URL names, and makes a client with the default settings.
///
/// The scheme picks the store, whose [feature](crate#features) must be enabled:
///
/// | Store | URL |
/// |---|---|
/// | Redis, Valkey | `redis://:secret@cache:6379` |
/// | PostgreSQL | `postgres://app:secret@db/shop` |
/// | MySQL, MariaDB | `mysql://app:secret@db/shop` |
/// | etcd | `etcd://a:2379,b:2379` |
/// | ZooKeeper | `zookeeper://a:2181,b:2181` |
/// | SQLite, for one host | `sqlite://locks.db` |
/// | Memory, for tests | `memory://` for a new store, or `memory://NAME` to share one in the process |
///
/// Every URL takes `namespace=`, which keeps one application's locks apart from another's.
///
/// # Errors
///
/// - [`Unavailable`](crate::ErrorKind::Unavailable) if the server cannot be reached. To start without
///   it, use [`connect_lazy`].
/// - [`Denied`](crate::ErrorKind::Denied) if it refuses the login.
/// - [`Invalid`](crate::ErrorKind::Invalid) for a bad URL, or one that a finished
///   [move](crate::moving) has outdated.
/// - [`Unsupported`](crate::ErrorKind::Unsupported) if the store's feature is not enabled.
///
/// # Cancel safety
///
/// Cancelling this leaves nothing behind.
///
/// # Keep two applications apart
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> distlock::Result<()> {
/// let shop = distlock::connect("memory://locks?namespace=shop").await?;
/// let blog = distlock::connect("memory://locks?namespace=blog").await?;
///
/// let _held = shop.lock("deploy").acquire().await?;
/// assert!(blog.lock("deploy").try_acquire().await?.is_some());
/// # Ok(()) }
/// ```
pub async fn connect(url: impl AsRef<str>) -> Result<Client> {
    Client::builder(open(url).await?).build()
}

/// Like [`connect`], but returns the store itself, for [`Client::builder`].
pub async fn open(url: impl AsRef<str>) -> Result<Arc<dyn DistLock>> {
    open_url(StoreUrl::parse(url.as_ref())?).await
}

/// Like [`connect`], for short-lived passwords such as a cloud's IAM tokens: `callback` is called
/// for every new connection.
///
/// The URL names the user, and has no password. A store with no login never calls `callback`.
///
/// The callback also runs on the watchdog's thread, which has a tokio runtime of its own, so it must
/// not block. It has 4.5 s together with the login, so cache tokens that are slow to fetch. If it
/// fails, the store counts as [unavailable](crate::ErrorKind::Unavailable), and its error is the
/// source: keep secrets out of that.
///
/// ```
/// use distlock::Credentials;
///
/// # async fn fetch_token() -> std::io::Result<String> { Ok("token".into()) }
/// # #[tokio::main]
/// # async fn main() -> distlock::Result<()> {
/// # let url = "memory://";
/// let locks = distlock::connect_with_credentials(url, || async {
///     fetch_token().await.map(Credentials::new)
/// })
/// .await?;
/// # Ok(()) }
/// ```
pub async fn connect_with_credentials<F, E>(
    url: impl AsRef<str>,
    callback: impl Fn() -> F + Send + Sync + 'static,
) -> Result<Client>
where
    F: Future<Output = Result<Credentials, E>> + Send + 'static,
    E: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    Client::builder(open_with_credentials(url, callback).await?).build()
}

/// Like [`connect_with_credentials`], but returns the store itself, for [`Client::builder`].
pub async fn open_with_credentials<F, E>(
    url: impl AsRef<str>,
    callback: impl Fn() -> F + Send + Sync + 'static,
) -> Result<Arc<dyn DistLock>>
where
    F: Future<Output = Result<Credentials, E>> + Send + 'static,
    E: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    open_url(StoreUrl::parse(url.as_ref())?.with_credentials(callback)).await
}

/// Like [`connect`], but connects only on first use, so that a service can start before it.
///
/// A bad URL is still reported here. Until the store is up, calls behave as in any outage, and
/// [`Client::health`] says why. A refused login is reported by those calls.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> distlock::Result<()> {
/// # let url = "memory://";
/// let locks = distlock::connect_lazy(url)?;
/// let is_ready = locks.health().await.is_ok();
/// # assert!(is_ready);
/// # Ok(()) }
/// ```
pub fn connect_lazy(url: impl AsRef<str>) -> Result<Client> {
    Client::builder(open_lazy(url)?).build()
}

/// Like [`connect_lazy`], but returns the store itself, for [`Client::builder`].
pub fn open_lazy(url: impl AsRef<str>) -> Result<Arc<dyn DistLock>> {
    open_url_lazily(StoreUrl::parse(url.as_ref())?)
}

/// Like [`connect_lazy`], with the callback of [`connect_with_credentials`].
pub fn connect_lazy_with_credentials<F, E>(
    url: impl AsRef<str>,
    callback: impl Fn() -> F + Send + Sync + 'static,
) -> Result<Client>
where
    F: Future<Output = Result<Credentials, E>> + Send + 'static,
    E: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    Client::builder(open_lazy_with_credentials(url, callback)?).build()
}

/// Like [`connect_lazy_with_credentials`], but returns the store itself, for [`Client::builder`].
pub fn open_lazy_with_credentials<F, E>(
    url: impl AsRef<str>,
    callback: impl Fn() -> F + Send + Sync + 'static,
) -> Result<Arc<dyn DistLock>>
where
    F: Future<Output = Result<Credentials, E>> + Send + 'static,
    E: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    open_url_lazily(StoreUrl::parse(url.as_ref())?.with_credentials(callback))
}

async fn open_url(url: StoreUrl) -> Result<Arc<dyn DistLock>> {
    if url.scheme() == MoveUrl::SCHEME {
        let [old, new] = open_both(&MoveUrl::from_url(&url)?).await?;
        return Ok(Arc::new(TwoStores::open(old, new).await?));
    }
    let store = open_one(&url).await?;
    check_marker(&store).await?;
    Ok(store)
}

fn open_url_lazily(url: StoreUrl) -> Result<Arc<dyn DistLock>> {
    if url.scheme() != MoveUrl::SCHEME {
        return open_one_lazily(&url, LazyStore::checking_marker);
    }
    let (limits, both) = (open_lazy_unchecked(&url)?.limits(), url.clone());
    let open = move || open_url(both.clone());
    Ok(Arc::new(LazyStore::new(&url, limits, open)))
}

/// Like [`open`], but admits a URL that a finished move has outdated.
///
/// It is for tools that only look at a store, and for pairing stores with [`TwoStores::open`].
/// Locks that are taken through it may exclude nobody.
pub async fn open_unchecked(url: &StoreUrl) -> Result<Arc<dyn DistLock>> {
    if url.scheme() != MoveUrl::SCHEME {
        return open_one(url).await;
    }
    let [old, new] = open_both(&MoveUrl::from_url(url)?).await?;
    Ok(Arc::new(TwoStores::new(old, new)))
}

/// Like [`open_unchecked`], but connects only on first use.
pub fn open_lazy_unchecked(url: &StoreUrl) -> Result<Arc<dyn DistLock>> {
    let open = |url| open_one_lazily(url, |store| store);
    if url.scheme() != MoveUrl::SCHEME {
        return open(url);
    }
    let [old, new] = MoveUrl::from_url(url)?.stores()?;
    Ok(Arc::new(TwoStores::new(open(&old)?, open(&new)?)))
}

pub(crate) async fn open_both(url: &MoveUrl) -> Result<[Arc<dyn DistLock>; 2]> {
    let [old, new] = url.stores()?;
    // Boxed, so that the future of every `connect` is not twice as large.
    let (old, new) = Box::pin(try_join(open_one(&old), open_one(&new))).await?;
    Ok([old, new])
}

async fn open_one(url: &StoreUrl) -> Result<Arc<dyn DistLock>> {
    match feature_for(url.scheme())? {
        "memory" => open_memory(url),
        #[cfg(feature = "redis")]
        "redis" => Ok(Arc::new(distlock_redis::RedisStore::connect(url).await?)),
        #[cfg(feature = "mysql")]
        "mysql" => Ok(Arc::new(distlock_mysql::MySqlStore::connect(url).await?)),
        #[cfg(feature = "postgres")]
        "postgres" => Ok(Arc::new(
            distlock_postgres::PostgresStore::connect(url).await?,
        )),
        #[cfg(feature = "etcd")]
        "etcd" => Ok(Arc::new(distlock_etcd::EtcdStore::connect(url).await?)),
        #[cfg(feature = "sqlite")]
        "sqlite" => Ok(Arc::new(distlock_sqlite::SqliteStore::connect(url).await?)),
        #[cfg(feature = "zookeeper")]
        "zookeeper" => Ok(Arc::new(
            distlock_zookeeper::ZooKeeperStore::connect(url).await?,
        )),
        feature => Err(missing(feature, url)),
    }
}

/// `adjust` is applied to every store but the one in memory, which is open at once.
fn open_one_lazily(
    url: &StoreUrl,
    adjust: fn(LazyStore) -> LazyStore,
) -> Result<Arc<dyn DistLock>> {
    let store: Result<LazyStore> = match feature_for(url.scheme())? {
        "memory" => return open_memory(url),
        #[cfg(feature = "redis")]
        "redis" => distlock_redis::RedisStore::connect_lazy(url),
        #[cfg(feature = "mysql")]
        "mysql" => distlock_mysql::MySqlStore::connect_lazy(url),
        #[cfg(feature = "postgres")]
        "postgres" => distlock_postgres::PostgresStore::connect_lazy(url),
        #[cfg(feature = "etcd")]
        "etcd" => distlock_etcd::EtcdStore::connect_lazy(url),
        #[cfg(feature = "sqlite")]
        "sqlite" => distlock_sqlite::SqliteStore::connect_lazy(url),
        #[cfg(feature = "zookeeper")]
        "zookeeper" => distlock_zookeeper::ZooKeeperStore::connect_lazy(url),
        feature => Err(missing(feature, url)),
    };
    Ok(Arc::new(adjust(store?)))
}

/// A test can find a named store, to give it faults.
fn open_memory(url: &StoreUrl) -> Result<Arc<dyn DistLock>> {
    Ok(match url.location() {
        "" => Arc::new(MemoryStore::open(url)?),
        _ => Arc::new(TestStore::open(url)?),
    })
}

fn missing(feature: &str, url: &StoreUrl) -> Error {
    Error::unsupported(format!(
        "{}:// needs the {feature:?} feature of distlock, which this build lacks",
        url.scheme()
    ))
}

/// Knows every store, compiled in or not. What follows a `+` is for the backend to judge.
fn feature_for(scheme: &str) -> Result<&'static str> {
    match scheme.split_once('+').map_or(scheme, |(store, _)| store) {
        "memory" => Ok("memory"),
        "redis" | "rediss" | "valkey" | "valkeys" | "unix" => Ok("redis"),
        "mysql" | "mariadb" => Ok("mysql"),
        "postgres" | "postgresql" => Ok("postgres"),
        "etcd" | "etcds" => Ok("etcd"),
        "sqlite" => Ok("sqlite"),
        "zookeeper" => Ok("zookeeper"),
        _ => Err(Error::invalid(format!(
            "no store has the scheme {scheme}://; use redis, valkey, postgres, mysql, mariadb, etcd, zookeeper, sqlite or memory"
        ))),
    }
}

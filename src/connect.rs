//! From a URL to a store.

use std::sync::Arc;

use distlock_core::backend::StoreUrl;
use distlock_core::{Client, DistLock, Error, MemoryStore, Result};

/// Connects to the store that a URL names, and makes a client with the default settings.
///
/// The scheme picks the store, whose feature must be enabled. A server that cannot be reached or
/// refuses the login is reported here. Cancelling this leaves nothing behind.
pub async fn connect(url: impl AsRef<str>) -> Result<Client> {
    Client::builder(open(url).await?).build()
}

/// Like [`connect`], but returns the store itself, for [`Client::builder`].
pub async fn open(url: impl AsRef<str>) -> Result<Arc<dyn DistLock>> {
    let url = StoreUrl::parse(url.as_ref())?;
    match feature_for(url.scheme())? {
        "memory" => Ok(Arc::new(MemoryStore::open(&url)?)),
        #[cfg(feature = "redis")]
        "redis" => Ok(Arc::new(distlock_redis::RedisStore::connect(&url).await?)),
        #[cfg(feature = "mysql")]
        "mysql" => Ok(Arc::new(distlock_mysql::MySqlStore::connect(&url).await?)),
        #[cfg(feature = "etcd")]
        "etcd" => Ok(Arc::new(distlock_etcd::EtcdStore::connect(&url).await?)),
        #[cfg(feature = "sqlite")]
        "sqlite" => Ok(Arc::new(distlock_sqlite::SqliteStore::connect(&url).await?)),
        #[cfg(feature = "zookeeper")]
        "zookeeper" => Ok(Arc::new(
            distlock_zookeeper::ZooKeeperStore::connect(&url).await?,
        )),
        feature => Err(Error::unsupported(format!(
            "{}:// needs the {feature:?} feature of distlock, which this build lacks",
            url.scheme()
        ))),
    }
}

/// Knows every store, compiled in or not. What follows a `+` is for the backend to judge.
fn feature_for(scheme: &str) -> Result<&'static str> {
    match scheme.split_once('+').map_or(scheme, |(store, _)| store) {
        "memory" => Ok("memory"),
        "redis" | "rediss" | "valkey" | "valkeys" | "unix" => Ok("redis"),
        "mysql" | "mariadb" => Ok("mysql"),
        "etcd" | "etcds" => Ok("etcd"),
        "sqlite" => Ok("sqlite"),
        "zookeeper" => Ok("zookeeper"),
        _ => Err(Error::invalid(format!(
            "no store has the scheme {scheme}://; use redis, valkey, mysql, mariadb, etcd, zookeeper, sqlite or memory"
        ))),
    }
}

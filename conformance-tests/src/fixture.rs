//! How the suite meets a store.

use anyhow::{Result, bail};
use async_trait::async_trait;

use crate::proxy::Proxy;

/// A store under test, reached by URL.
///
/// Only [`url`](Self::url) is required. Every other method belongs to a [`Hook`]: implement it and
/// say so in [`offers`](Self::offers), and the suite runs the cases that need it.
///
/// A fixture is called from many threads and runtimes at once. It should start its servers on
/// first use, so that a filtered run starts only what it needs.
#[async_trait]
pub trait Fixture: Send + Sync {
    /// A URL for the store, with its `namespace=` option set.
    ///
    /// Namespaces, and the lock names given to hooks, are ASCII letters, digits, `-` and `_`.
    async fn url(&self, namespace: &str) -> Result<String>;

    /// Whether the hook's method is implemented. Starts nothing.
    fn offers(&self, _hook: Hook) -> bool {
        false
    }

    /// Whether every acknowledged write survives a restart or a change of leader. Starts nothing.
    fn keeps_acknowledged_writes(&self) -> bool {
        true
    }

    /// Whether no restart or change of leader lets two guards be valid together. Starts nothing.
    ///
    /// A store that can lose writes may still promise this, if it grants nothing while they are at
    /// risk. The suite then lets it wait for [`heal`](Self::heal).
    fn keeps_exclusion(&self) -> bool {
        self.keeps_acknowledged_writes()
    }

    /// Whether tokens go on rising after [`lose_data`](Self::lose_data), as those that follow a
    /// clock do. Starts nothing.
    fn tokens_outlive_the_data(&self) -> bool {
        false
    }

    /// A new route to the store, with a proxy of its own in front of every endpoint.
    async fn link(&self, _namespace: &str) -> Result<Link> {
        not_offered(Hook::Link)
    }

    /// A URL whose password is wrong.
    async fn url_with_wrong_credentials(&self, _namespace: &str) -> Result<String> {
        not_offered(Hook::WrongCredentials)
    }

    /// A URL for an account that has the documented rights and no others.
    async fn url_with_least_rights(&self, _namespace: &str) -> Result<String> {
        not_offered(Hook::LeastRights)
    }

    /// The query option, such as `pool_size=2`, that caps a client's pool. It is appended after
    /// `&` to any URL of this fixture. Starts nothing.
    fn pool_option(&self, _size: u32) -> Result<String> {
        not_offered(Hook::Pool)
    }

    /// A URL that lists, first, an endpoint where nothing listens.
    async fn url_with_dead_endpoint(&self, _namespace: &str) -> Result<String> {
        not_offered(Hook::DeadEndpoint)
    }

    /// How many keys, rows or nodes the namespace occupies.
    async fn stored_items(&self, _namespace: &str) -> Result<u64> {
        not_offered(Hook::StoredItems)
    }

    /// Deletes a lock's claims, holding and waiting, without telling any client.
    async fn erase(&self, _namespace: &str, _name: &str) -> Result<()> {
        not_offered(Hook::Erase)
    }

    /// Makes the servers forget cached scripts, or compact their history.
    async fn drop_caches(&self) -> Result<()> {
        not_offered(Hook::DropCaches)
    }

    /// Restarts every server with its data, and returns once the store serves again.
    async fn restart(&self) -> Result<()> {
        not_offered(Hook::Restart)
    }

    /// Loses what was written, as a restart from an empty disk does, and returns once the store
    /// serves again. Addresses and accounts stay.
    async fn lose_data(&self) -> Result<()> {
        not_offered(Hook::LoseData)
    }

    /// Kills the server that orders this lock's writes. Returns before another has taken over.
    async fn kill_leader(&self, _namespace: &str, _name: &str) -> Result<()> {
        not_offered(Hook::KillLeader)
    }

    /// Cuts the server that orders this lock's writes off from its peers, while clients still
    /// reach it. Returns before another has taken over.
    async fn isolate_leader(&self, _namespace: &str, _name: &str) -> Result<()> {
        not_offered(Hook::IsolateLeader)
    }

    /// Undoes [`kill_leader`](Self::kill_leader) and [`isolate_leader`](Self::isolate_leader), and
    /// returns once every server has rejoined.
    async fn heal(&self) -> Result<()> {
        Ok(())
    }
}

/// Something optional that a [`Fixture`] can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Hook {
    /// [`Fixture::link`]
    Link,
    /// [`Fixture::url_with_wrong_credentials`]
    WrongCredentials,
    /// The logins behind [`Fixture::url`] expire within 3 seconds, and clients must log in again.
    /// This hook has no method.
    ExpiringCredentials,
    /// [`Fixture::url_with_least_rights`]
    LeastRights,
    /// [`Fixture::pool_option`]
    Pool,
    /// [`Fixture::url_with_dead_endpoint`]
    DeadEndpoint,
    /// [`Fixture::stored_items`]
    StoredItems,
    /// [`Fixture::erase`]
    Erase,
    /// [`Fixture::drop_caches`]
    DropCaches,
    /// [`Fixture::restart`]
    Restart,
    /// [`Fixture::lose_data`]
    LoseData,
    /// [`Fixture::kill_leader`]
    KillLeader,
    /// [`Fixture::isolate_leader`]
    IsolateLeader,
}

impl Hook {
    /// Every hook.
    pub const ALL: &[Self] = &[
        Self::Link,
        Self::WrongCredentials,
        Self::ExpiringCredentials,
        Self::LeastRights,
        Self::Pool,
        Self::DeadEndpoint,
        Self::StoredItems,
        Self::Erase,
        Self::DropCaches,
        Self::Restart,
        Self::LoseData,
        Self::KillLeader,
        Self::IsolateLeader,
    ];

    /// Every hook but these, for a fixture that lacks more than it offers.
    pub fn all_but(hooks: &[Self]) -> Vec<Self> {
        let others = Self::ALL.iter().filter(|hook| !hooks.contains(hook));
        others.copied().collect()
    }

    /// Whether the hook acts on every namespace, so that a case using it needs the store to itself.
    pub fn disturbs_servers(self) -> bool {
        use Hook::{DropCaches, IsolateLeader, KillLeader, LeastRights, LoseData, Restart};
        // A new account can end the logins of all the others.
        matches!(
            self,
            DropCaches | Restart | LoseData | KillLeader | IsolateLeader | LeastRights
        )
    }
}

/// A route to a store that a test can break. Dropping it closes the route.
#[non_exhaustive]
pub struct Link {
    /// Clients made from this URL reach the store only through the proxy.
    pub url: String,
    /// Controls and counts the traffic.
    pub proxy: Proxy,
}

impl Link {
    /// Pairs a proxy with the URL that names its [`addresses`](Proxy::addresses).
    pub fn new(url: String, proxy: Proxy) -> Self {
        Self { url, proxy }
    }
}

fn not_offered<T>(hook: Hook) -> Result<T> {
    bail!("this fixture does not offer {hook:?}")
}

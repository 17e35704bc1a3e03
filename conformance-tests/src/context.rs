//! What a case is given.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use distlock_core::{Client, DistLock, Limits};
use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::subject::Subject;
use crate::{Fixture, Link};

/// One case's view of the store: a namespace of its own, and ways to connect to it.
///
/// Clients made here are shut down when the case ends, however it ends.
#[derive(Clone)]
pub struct Context {
    pub(crate) subject: Arc<Subject>,
    namespace: String,
    url: String,
    limits: Limits,
    clients: Arc<Mutex<Vec<Client>>>,
}

impl Context {
    pub(crate) async fn new(subject: Arc<Subject>, namespace: String) -> Result<Self> {
        Ok(Self {
            limits: subject.abilities(&namespace).await?.limits,
            url: subject.fixture.url(&namespace).await?,
            subject,
            namespace,
            clients: Arc::default(),
        })
    }

    /// The namespace, which no other case uses.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The store's URL, with the namespace.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// What the store says it can do.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// A lease short enough to wait out, and long enough to keep on a busy machine.
    pub fn ttl(&self) -> Duration {
        self.limits.least_lease.max(Duration::from_secs(2))
    }

    /// The store's stated slack.
    pub fn slack(&self) -> Duration {
        self.limits.slack
    }

    /// A new client in the namespace.
    pub async fn client(&self) -> Result<Client> {
        self.connect(&self.url).await
    }

    /// A new connection to the bare store, in the namespace.
    pub async fn store(&self) -> Result<Arc<dyn DistLock>> {
        self.open(&self.url).await
    }

    /// A new client for any URL of the backend.
    pub async fn connect(&self, url: &str) -> Result<Client> {
        Ok(self.adopt(Client::builder(self.open(url).await?).build()?))
    }

    /// A new connection to the bare store, for any URL of the backend. The error downcasts to
    /// [`distlock_core::Error`].
    pub async fn open(&self, url: &str) -> Result<Arc<dyn DistLock>> {
        (self.subject.connect)(url.to_owned())
            .await
            .context("connecting")
    }

    /// A new route to the namespace, through a proxy.
    pub async fn link(&self) -> Result<Link> {
        self.fixture().link(&self.namespace).await
    }

    /// The same case, in another namespace.
    pub(crate) fn elsewhere(&self, namespace: String, url: String) -> Self {
        Self {
            namespace,
            url,
            ..self.clone()
        }
    }

    pub(crate) fn fixture(&self) -> &dyn Fixture {
        &*self.subject.fixture
    }

    pub(crate) fn adopt(&self, client: Client) -> Client {
        self.clients.lock().push(client.clone());
        client
    }

    /// Releases whatever the case's clients still hold or wait for.
    pub(crate) async fn shut_down(&self) {
        let clients = std::mem::take(&mut *self.clients.lock());
        let shutdowns = join_all(clients.iter().map(Client::shutdown));
        // Some have been cut off for good, and their claims are left to expire.
        _ = tokio::time::timeout(self.slack(), shutdowns).await;
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("namespace", &self.namespace)
            .finish_non_exhaustive()
    }
}

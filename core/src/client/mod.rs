//! The client: everything that is the same on every store.

mod acquire;
mod admin;
mod builder;
mod channel;
mod engine;
mod guard;
mod hold;
mod ledger;
mod lock;
mod owner;
mod pace;
mod releases;
mod share;
mod stake;
mod telemetry;
mod terms;
mod turn;
mod watchdog;

use std::fmt;
use std::sync::Arc;

pub use self::admin::Listing;
pub use self::builder::ClientBuilder;
use self::engine::Session;
pub use self::guard::Guard;
pub use self::hold::Hold;
pub use self::lock::Lock;
pub use self::owner::Owner;
use self::releases::WaitOnDrop;
use self::stake::Ending;
pub use self::watchdog::Watchdog;
use crate::{DistLock, Error, Limits, Result};

/// Takes locks in one store. Make one per process and clone it: clones share their connections and
/// their watchdog.
///
/// Dropping the last clone waits up to 2 s for the releases of dropped guards, so that a `main` that
/// returns early leaves no lock behind. Guards that outlive it keep their locks.
#[derive(Clone)]
pub struct Client {
    session: Arc<Session>,
    _exit_wait: Arc<WaitOnDrop>,
}

impl Client {
    /// A client with the default settings.
    pub fn new(store: impl DistLock) -> Result<Self> {
        Self::builder(Arc::new(store)).build()
    }

    /// A client with other settings.
    pub fn builder(store: Arc<dyn DistLock>) -> ClientBuilder {
        ClientBuilder::new(store)
    }

    /// Names a lock to take. See [`Name`](crate::Name) for what a name can be.
    pub fn lock(&self, name: impl AsRef<str>) -> Lock {
        self.lock_all([name])
    }

    /// Names several locks to take: all or none, within one wait, and lost as soon as any one is.
    ///
    /// Callers cannot deadlock each other, in whatever order they list the names.
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Lock {
        Lock::new(self.session.clone(), None, names)
    }

    /// A new owner, for locks that are taken again while they are held.
    pub fn owner(&self) -> Owner {
        Owner::holding(self.session.clone(), [])
    }

    /// What the store can do.
    pub fn limits(&self) -> Limits {
        self.session.0.limits
    }

    /// Ends every hold and every wait of this client and its clones, releases their claims, and waits
    /// for that. Guards and waiters get [`Lost`](crate::ErrorKind::Lost), and new acquisitions are
    /// refused.
    ///
    /// An error means that some claim is left to expire. If this is cancelled, the releases go on.
    pub async fn shutdown(&self) -> Result<()> {
        let engine = &self.session.0;
        engine.releases.take_failure();
        // Keeps the watchdog from stopping before the releases have begun.
        let starting = engine.releases.begin();
        let stakes = engine.ledger.close();
        stakes.iter().for_each(|stake| stake.end(Ending::Shutdown));
        stakes
            .iter()
            .for_each(|stake| engine.release_in_background(stake));
        drop(starting);
        tokio::time::timeout(engine.timeout, engine.releases.finished())
            .await
            .map_err(|_| Error::unavailable("not every lock could be released in time"))?;
        engine.releases.take_failure().map_or(Ok(()), Err)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("label", &self.session.0.label)
            .finish_non_exhaustive()
    }
}

//! A store with faults on demand, for testing programs that use locks.
//!
//! Have your code take a [`Client`], and give it one of a [`TestStore`]. Mark the test with
//! `#[tokio::test(start_paused = true)]`, which needs tokio's `test-util` feature, so that leases and
//! timeouts take no real time. A test that needs no faults can connect to `memory://`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;

use crate::backend::{Claim, StoreUrl, Wake, Wrapped, Wrapper, async_trait, forward_to};
use crate::{Client, DistLock, Error, MemoryStore, Name, Result};

/// A [`MemoryStore`] that a test can make unavailable or slow, and take locks away in.
///
/// It follows tokio's clock, so with that paused an outage of an hour takes no time. Clones share
/// their locks and their faults.
///
/// # Lose a lock in an outage
///
/// ```
/// # use distlock_core::{ErrorKind, testing::TestStore};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> distlock_core::Result<()> {
/// let store = TestStore::new();
/// let locks = store.client()?;
/// let guard = locks.lock("report").acquire().await?;
///
/// store.set_available(false);
/// assert_eq!(guard.lost().await.kind(), ErrorKind::Lost);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct TestStore(Wrapped<Faults>);

#[derive(Debug, Default)]
struct Faults(Mutex<Settings>);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Settings {
    unavailable: bool,
    delay: Duration,
}

impl TestStore {
    /// An empty store that works.
    pub fn new() -> Self {
        Self(Wrapped::new(MemoryStore::new(), Faults::default()))
    }

    /// The store at `memory://NAME`, for a program that is given a URL. Its faults reach every client
    /// of that name in this process, whenever it connected.
    ///
    /// If the program's URL has a `namespace=`, use [`open`](Self::open) with that URL, or
    /// [`revoke`](Self::revoke) will not find its locks.
    pub fn named(name: &str) -> Result<Self> {
        match StoreUrl::parse(&format!("memory://{name}")) {
            Ok(url) if !name.is_empty() && !name.contains("://") && url.location() == name => {
                Self::open(&url)
            }
            _ => Err(Error::invalid(format!(
                "{name:?} cannot be the NAME of memory://NAME; give the name alone, with no scheme or options"
            ))),
        }
    }

    /// Opens a URL as [`MemoryStore::open`] does, with the faults of its name.
    pub fn open(url: &StoreUrl) -> Result<Self> {
        static NAMED: Mutex<BTreeMap<String, TestStore>> = Mutex::new(BTreeMap::new());
        let store = Arc::new(MemoryStore::open(url)?);
        let Self(faults) = match url.location() {
            "" => Self::new(),
            name => NAMED.lock().entry(name.to_owned()).or_default().clone(),
        };
        Ok(Self(faults.around(store)))
    }

    /// A new client of this store, with the default settings.
    pub fn client(&self) -> Result<Client> {
        Client::new(self.clone())
    }

    /// While this is `false`, every request fails as [`Unavailable`](crate::ErrorKind::Unavailable).
    /// The store keeps its locks, and their leases go on running out.
    pub fn set_available(&self, available: bool) {
        self.0.wrapper().0.lock().unavailable = !available;
    }

    /// Has each request from now on take this long to reach the store. Zero ends that.
    pub fn set_delay(&self, delay: Duration) {
        self.0.wrapper().0.lock().delay = delay;
    }

    /// Takes a lock away from its holders, even in an outage, and says how many there were.
    ///
    /// As on a real store, the next waiter gets in at once, and a holder finds out at its next
    /// renewal or its release.
    pub fn revoke(&self, name: impl AsRef<str>) -> Result<usize> {
        let (store, name) = (self.0.inner(), Name::new(name.as_ref())?);
        let revoke = async {
            let holders = store.inspect(&name).await?.holders;
            for holder in &holders {
                store.evict(&name, &holder.id).await?;
            }
            Ok(holders.len())
        };
        revoke.now_or_never().expect("a MemoryStore never waits")
    }
}

impl Default for TestStore {
    fn default() -> Self {
        Self::new()
    }
}

impl DistLock for TestStore {
    forward_to!(|this| this.0);
}

impl Faults {
    fn now(&self) -> Settings {
        *self.0.lock()
    }
}

#[async_trait]
impl Wrapper for Faults {
    async fn before_request(&self) -> Result<()> {
        let delay = self.now().delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        match self.now().unavailable {
            true => Err(Error::unavailable("the test has made it unavailable")),
            false => Ok(()),
        }
    }

    /// A grant that is announced needs no request, and so would get past the faults.
    fn woken(&self, _: &Claim, wake: Wake) -> Wake {
        match self.now() == Settings::default() {
            true => wake,
            false => Wake::Recheck,
        }
    }
}

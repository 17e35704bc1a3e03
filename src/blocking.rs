//! The same locks for threaded programs with no async runtime. Needs the feature `blocking`.
//!
//! Each type here mirrors the async one of the same name, whose docs have the details. The calls
//! block their thread, and panic on a thread that is running async tasks.
//!
//! # Take a lock from a thread
//!
//! ```
//! # fn main() -> distlock::Result<()> {
//! let locks = distlock::blocking::connect("memory://")?;
//!
//! let guard = locks.lock("invoice/42").acquire()?;
//! println!("billing with token {}", guard.token());
//! guard.release()?;
//! # Ok(()) }
//! ```

mod election;
mod guard;
mod lock;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};

pub use self::election::Term;
pub use self::guard::{Guard, Hold};
pub use self::lock::{Lock, Owner};
use crate::{
    ClaimStatus, ClientBuilder, Credentials, DistLock, Error, Limits, LockStatus, Result, Ticket,
    Token,
};

/// Connects to the store that a URL names, as [`crate::connect`] does.
pub fn connect(url: impl AsRef<str>) -> Result<Client> {
    connect_with(url, |settings| settings)
}

/// Like [`connect`], with other settings for the client.
pub fn connect_with(
    url: impl AsRef<str>,
    settings: impl FnOnce(ClientBuilder) -> ClientBuilder,
) -> Result<Client> {
    Client::start(crate::open(url), settings)
}

/// Like [`connect`], for short-lived passwords: see [`crate::connect_with_credentials`].
///
/// `callback` may block. It runs on a thread that is kept for such calls.
pub fn connect_with_credentials<E>(
    url: impl AsRef<str>,
    callback: impl Fn() -> Result<Credentials, E> + Send + Sync + 'static,
) -> Result<Client>
where
    E: Into<BoxError>,
{
    let store = crate::open_with_credentials(url, off_the_runtime(callback));
    Client::start(store, |settings| settings)
}

/// Like [`connect`], but connects only on first use: see [`crate::connect_lazy`].
pub fn connect_lazy(url: impl AsRef<str>) -> Result<Client> {
    Client::with_store(crate::open_lazy(url)?, |settings| settings)
}

/// Like [`connect_lazy`], with the callback of [`connect_with_credentials`].
pub fn connect_lazy_with_credentials<E>(
    url: impl AsRef<str>,
    callback: impl Fn() -> Result<Credentials, E> + Send + Sync + 'static,
) -> Result<Client>
where
    E: Into<BoxError>,
{
    let store = crate::open_lazy_with_credentials(url, off_the_runtime(callback))?;
    Client::with_store(store, |settings| settings)
}

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type Fetch = Pin<Box<dyn Future<Output = Result<Credentials, BoxError>> + Send>>;

/// A callback that blocked the watchdog's runtime would stop every renewal.
fn off_the_runtime<E: Into<BoxError>>(
    callback: impl Fn() -> Result<Credentials, E> + Send + Sync + 'static,
) -> impl Fn() -> Fetch + Send + Sync + 'static {
    let callback = Arc::new(move || callback().map_err(Into::into));
    move || {
        let callback = callback.clone();
        Box::pin(async move { tokio::task::spawn_blocking(move || callback()).await? })
    }
}

/// Takes locks in one store: see [`crate::Client`]. Clone it to share it between threads.
#[derive(Clone, Debug)]
pub struct Client {
    client: crate::Client,
    driver: Driver,
}

impl Client {
    /// A client of a store that needs no `.await` to make: one from [`crate::open_lazy`], a
    /// [`TestStore`](crate::testing::TestStore), or a [wrapper](crate::backend::Wrapper) of those.
    pub fn with_store(
        store: impl DistLock,
        settings: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Result<Self> {
        Self::start(async { Ok(Arc::new(store) as _) }, settings)
    }

    fn start(
        store: impl Future<Output = Result<Arc<dyn DistLock>>>,
        settings: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Result<Self> {
        let driver = Driver::start()?;
        let client =
            driver.block_on(async { settings(crate::Client::builder(store.await?)).build() })?;
        Ok(Self { client, driver })
    }

    /// Names a lock to take.
    pub fn lock(&self, name: impl AsRef<str>) -> Lock {
        self.lock_all([name])
    }

    /// Names several locks to take, all or none.
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Lock {
        Lock {
            lock: self.client.lock_all(names),
            driver: self.driver.clone(),
        }
    }

    /// A new owner, for locks that are taken again while they are held.
    pub fn owner(&self) -> Owner {
        Owner {
            owner: self.client.owner(),
            driver: self.driver.clone(),
        }
    }

    /// Restarts a ticket's lease, and says how long its lock is now sure to stay held: see
    /// [`crate::Client::renew_ticket`].
    pub fn renew_ticket(&self, ticket: &Ticket) -> Result<Duration> {
        self.driver.block_on(self.client.renew_ticket(ticket))
    }

    /// Releases a ticket's lock: see [`crate::Client::release_ticket`].
    pub fn release_ticket(&self, ticket: &Ticket) -> Result<()> {
        self.driver.block_on(self.client.release_ticket(ticket))
    }

    /// What the store can do.
    pub fn limits(&self) -> Limits {
        self.client.limits()
    }

    /// Whether the store answers, and lets this client use its locks: see [`crate::Client::health`].
    pub fn health(&self) -> Result<()> {
        self.driver.block_on(self.client.health())
    }

    /// Who holds a lock and who waits for it.
    pub fn status(&self, name: impl AsRef<str>) -> Result<LockStatus> {
        self.driver.block_on(self.client.status(name))
    }

    /// A lock's present holders, and then each change of holders: see [`crate::Watch::next`].
    pub fn watch(&self, name: impl AsRef<str>) -> Watch {
        Watch {
            watch: self.client.watch(name),
            driver: self.driver.clone(),
        }
    }

    /// The locks that are held and whose names start with `prefix`. It ends after an error.
    pub fn list(&self, prefix: impl Into<String>) -> impl Iterator<Item = Result<LockStatus>> {
        let (mut listing, mut page) = (Some(self.client.list(prefix)), Vec::new().into_iter());
        std::iter::from_fn(move || {
            if page.len() == 0 {
                match self.driver.block_on(listing.as_mut()?.next_page()) {
                    Ok(locks) => page = locks?.into_iter(),
                    Err(error) => return listing.take().map(|_| Err(error)),
                }
            }
            page.next().map(Ok)
        })
    }

    /// Removes a lock's holders, or only the one with this token: see [`crate::Client::force_release`].
    pub fn force_release(
        &self,
        name: impl AsRef<str>,
        token: Option<Token>,
    ) -> Result<Vec<ClaimStatus>> {
        self.driver.block_on(self.client.force_release(name, token))
    }

    /// Settings of the server under which it could lose a held lock.
    pub fn warnings(&self) -> Result<Vec<String>> {
        self.driver.block_on(self.client.warnings())
    }

    /// Ends every hold and every wait, releases their claims, and waits for that.
    pub fn shutdown(&self) -> Result<()> {
        self.driver.block_on(self.client.shutdown())
    }
}

/// The states of one lock, as an iterator that blocks until the next: see [`crate::Watch`].
#[derive(Debug)]
#[must_use = "nothing is watched until next is called"]
pub struct Watch {
    watch: crate::Watch,
    driver: Driver,
}

impl Iterator for Watch {
    type Item = Result<LockStatus>;

    fn next(&mut self) -> Option<Self::Item> {
        self.driver.block_on(self.watch.next())
    }
}

/// The runtime that drives a client's connections.
#[derive(Clone, Debug)]
struct Driver(Option<Arc<Runtime>>);

impl Driver {
    fn start() -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("distlock")
            .enable_all()
            .build();
        let runtime = runtime
            .map_err(|error| Error::unavailable("cannot start a thread").with_source(error))?;
        Ok(Self(Some(Arc::new(runtime))))
    }

    fn block_on<F: Future>(&self, call: F) -> F::Output {
        self.0
            .as_ref()
            .expect("the runtime is taken only on drop")
            .block_on(call)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // Dropping a runtime the plain way blocks, or panics inside another, and a guard may do neither.
        if let Some(runtime) = self.0.take().and_then(Arc::into_inner) {
            runtime.shutdown_background();
        }
    }
}

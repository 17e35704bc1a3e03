//! The same locks for threaded programs with no async runtime.
//!
//! Each type here mirrors the async one of the same name, whose docs have the details. The calls
//! block their thread, and panic on a thread that is running async tasks.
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

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};

pub use self::election::Term;
pub use self::guard::{Guard, Hold};
pub use self::lock::{Lock, Owner};
use crate::{ClaimStatus, ClientBuilder, Error, Limits, LockStatus, Result, Ticket, Token};

/// Connects to the store that a URL names, as [`crate::connect`] does.
pub fn connect(url: impl AsRef<str>) -> Result<Client> {
    connect_with(url, |settings| settings)
}

/// Like [`connect`], with other settings for the client.
pub fn connect_with(
    url: impl AsRef<str>,
    settings: impl FnOnce(ClientBuilder) -> ClientBuilder,
) -> Result<Client> {
    let driver = Driver::start()?;
    let client = driver
        .block_on(async { settings(crate::Client::builder(crate::open(url).await?)).build() })?;
    Ok(Client { client, driver })
}

/// Takes locks in one store: see [`crate::Client`]. Clone it to share it between threads.
#[derive(Clone, Debug)]
pub struct Client {
    client: crate::Client,
    driver: Driver,
}

impl Client {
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

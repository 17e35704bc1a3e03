//! The trait.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{
    Acquired, Claim, LazyStore, Marker, Page, Poller, Release, Released, Renewal, Renewed, Scope,
    StoreIdentity, StoreUrl, Waiters, async_trait,
};
use distlock_core::{DistLock, Error, Limits, LockStatus, Name, Result};
use sqlx::sqlite::SqliteConnectOptions;

use crate::batch::{Reply, Request};
use crate::error::from_io;
use crate::wake::Reader;
use crate::writer::Writer;
use crate::{connection, marker, options};

const OPEN_TIMEOUT: Duration = Duration::from_millis(4500);
const LOCKS_PER_PAGE: u16 = 500;

/// Locks in a SQLite file, shared by the processes of one host.
///
/// ```no_run
/// # use distlock_sqlite::SqliteStore;
/// # async fn open() -> distlock_core::Result<()> {
/// let store = SqliteStore::connect(&"sqlite:///var/lib/app/locks.db".parse()?).await?;
/// # Ok(()) }
/// ```
pub struct SqliteStore {
    writer: Writer,
    reader: Reader,
    poller: Poller<Reader>,
    scope: Scope,
    path: PathBuf,
}

impl SqliteStore {
    /// Opens `sqlite://PATH`, and creates the directory, the file and the tables if need be.
    pub async fn connect(url: &StoreUrl) -> Result<Self> {
        Self::with_options(options::from_url(url)?, url.scope().clone()).await
    }

    /// Like [`connect`](Self::connect), but opens the file on first use. The directory is created now.
    pub fn connect_lazy(url: &StoreUrl) -> Result<LazyStore> {
        let options = connection::configure(options::from_url(url)?)?;
        let scope = url.scope().clone();
        let open = move || Self::with_options(options.clone(), scope.clone());
        Ok(LazyStore::new(url, limits(), open))
    }

    /// Opens the file that the driver's options name, and creates the tables if need be.
    ///
    /// The file is put in WAL mode. `synchronous`, `busy_timeout`, `shared_cache` and the sizes of
    /// the page and statement caches are overridden.
    pub async fn with_options(options: SqliteConnectOptions, scope: Scope) -> Result<Self> {
        let options = connection::configure(options)?;
        let namespace: Arc<str> = scope.namespace().unwrap_or_default().into();
        let waiters = Waiters::default();
        let reader = Reader::new(options.clone(), namespace.clone());
        let start = Writer::start(options.clone(), namespace, waiters.clone(), reader.clone());
        let writer = tokio::time::timeout(OPEN_TIMEOUT, start)
            .await
            .map_err(|_| {
                let path = options.get_filename();
                Error::unavailable(format!("another process keeps {path:?} locked"))
            })??;
        let given = options.get_filename();
        Ok(Self {
            path: given.canonicalize().map_err(|why| from_io(why, given))?,
            writer,
            poller: Poller::new(reader.clone(), waiters),
            reader,
            scope,
        })
    }

    async fn remove(&self, request: Request) -> Result<Released> {
        match self.writer.submit(request).await? {
            Reply::Released(released) => Ok(released),
            _ => unreachable!("each request gets its own kind of reply"),
        }
    }
}

fn limits() -> Limits {
    Limits::full(Duration::from_secs(1)).with_tickets()
}

#[async_trait]
impl DistLock for SqliteStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        match self.writer.submit(Request::Acquire(claim.clone())).await? {
            Reply::Acquired(answer) => Ok(self.poller.watch(claim, answer)),
            _ => unreachable!("each request gets its own kind of reply"),
        }
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        match self.writer.submit(Request::Renew(renewal.clone())).await? {
            Reply::Renewed(renewed) => Ok(renewed),
            _ => unreachable!("each request gets its own kind of reply"),
        }
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        self.remove(Request::Release(release.clone())).await
    }

    fn limits(&self) -> Limits {
        limits()
    }

    fn token_base(&self) -> i64 {
        self.scope.token_base()
    }

    fn identity(&self) -> Option<StoreIdentity> {
        let address = self.path.display().to_string();
        Some(StoreIdentity::new(
            "SQLite",
            self.scope.namespace(),
            [address],
        ))
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        let mut locks = self.inspect_many(std::slice::from_ref(name)).await?;
        locks.remove(0)
    }

    async fn inspect_many(&self, names: &[Name]) -> Result<Vec<Result<LockStatus>>> {
        let mut queues = HashMap::<_, _>::from_iter(self.reader.queues(names).await?);
        let status = |name: &Name| match queues.remove(name) {
            Some(queue) => Ok(queue?.status(name.clone())),
            None => Ok(LockStatus::new(name.clone(), Vec::new())),
        };
        Ok(names.iter().map(status).collect())
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        let after = cursor.unwrap_or_default();
        let names = self.reader.names(prefix, after, LOCKS_PER_PAGE).await?;
        let is_full = names.len() == usize::from(LOCKS_PER_PAGE);
        let names: Vec<_> = names.into_iter().flatten().collect();
        let next = names.last().filter(|_| is_full);
        let locks = (self.reader.queues(&names).await?.into_iter())
            .filter_map(|(name, queue)| Some(queue.ok()?.status(name)))
            .filter(|lock| !lock.is_free());
        Ok(Page::new(locks.collect(), next.map(Name::to_string)))
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        match claim_id.parse() {
            Ok(id) => self.remove(Request::Evict(name.clone(), id)).await,
            Err(_) => Ok(Released::Gone),
        }
    }

    async fn marker(&self) -> Result<Option<Marker>> {
        marker::read(&self.reader).await
    }

    async fn add_marker(&self, marker: Marker) -> Result<()> {
        marker::add(&self.reader, marker).await
    }

    async fn remove_marker(&self) -> Result<()> {
        marker::remove(&self.reader).await
    }
}

impl fmt::Debug for SqliteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqliteStore")
            .field("scope", &self.scope)
            .finish_non_exhaustive()
    }
}

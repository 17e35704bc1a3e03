//! The trait.

use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{
    Acquired, Batcher, Claim, Doorbells, Lookout, Page, Release, Released, Renewal, Renewed, Scope,
    StoreUrl, async_trait,
};
use distlock_core::{DistLock, Limits, LockStatus, Name, Result};
use sqlx::sqlite::SqliteConnectOptions;
use tokio::runtime::Handle;

use crate::connection::Database;
use crate::wake::Reader;
use crate::write::{Reply, Request, Writer};
use crate::{layout, options};

/// Small enough that other processes never wait long for the file.
const MAX_BATCH: usize = 256;
const LOCKS_PER_PAGE: u16 = 500;

/// Locks in a SQLite file, shared by the processes of one host.
///
/// ```no_run
/// # use distlock_sqlite::SqliteStore;
/// # async fn open() -> distlock_core::Result<()> {
/// let store = SqliteStore::connect(&"sqlite:///var/lib/app/locks.db".parse()?).await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct SqliteStore {
    writes: Batcher<Writer>,
    reader: Reader,
    lookout: Lookout<Reader>,
    token_base: i64,
}

impl SqliteStore {
    /// Opens `sqlite://PATH`, and creates the directory, the file and the tables if need be.
    pub async fn connect(url: &StoreUrl) -> Result<Self> {
        Self::with_options(options::from_url(url)?, url.scope().clone()).await
    }

    /// Opens the file that the driver's options name, and creates the tables if need be.
    ///
    /// The file is put in WAL mode. `synchronous`, `busy_timeout` and `shared_cache` are overridden.
    pub async fn with_options(options: SqliteConnectOptions, scope: Scope) -> Result<Self> {
        let writer = Writer {
            database: Database::open(options).await?,
            namespace: scope.namespace().unwrap_or_default().into(),
            doorbells: Doorbells::default(),
        };
        Ok(Self::over(writer, scope.token_base()))
    }

    fn over(writer: Writer, token_base: i64) -> Self {
        let reader = Reader {
            database: writer.database.clone(),
            namespace: writer.namespace.clone(),
        };
        Self {
            lookout: Lookout::new(reader.clone(), writer.doorbells.clone()),
            writes: Batcher::new(writer, 1, MAX_BATCH),
            reader,
            token_base,
        }
    }

    async fn remove(&self, request: Request) -> Result<Released> {
        match self.writes.submit(request).await? {
            Reply::Released(released) => Ok(released),
            _ => unreachable!("each request gets its own kind of reply"),
        }
    }
}

#[async_trait]
impl DistLock for SqliteStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        match self.writes.submit(Request::Acquire(claim.clone())).await? {
            Reply::Acquired(answer) => Ok(self.lookout.watch(claim, answer)),
            _ => unreachable!("each request gets its own kind of reply"),
        }
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        match self.writes.submit(Request::Renew(renewal.clone())).await? {
            Reply::Renewed(renewed) => Ok(renewed),
            _ => unreachable!("each request gets its own kind of reply"),
        }
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        self.remove(Request::Release(release.clone())).await
    }

    fn limits(&self) -> Limits {
        Limits::full(Duration::from_secs(1))
    }

    fn token_base(&self) -> i64 {
        self.token_base
    }

    fn for_watchdog(&self, _runtime: &Handle) -> Option<Arc<dyn DistLock>> {
        // The connections belong to no runtime, so only the batches need to be apart.
        let writer = self.writes.carrier().clone();
        Some(Arc::new(Self::over(writer, self.token_base)))
    }

    fn reconnect(&self) {
        // Frees the callers of a batch whose own runtime is blocked.
        self.writes.abort();
    }

    async fn inspect(&self, name: &Name) -> Result<LockStatus> {
        let found = self.reader.queues(std::slice::from_ref(name)).await?.pop();
        Ok(match found {
            Some((name, queue)) => queue.status(name),
            None => LockStatus::new(name.clone(), Vec::new()),
        })
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        let Reader {
            database,
            namespace,
        } = &self.reader;
        let after = cursor.unwrap_or_default();
        let mut connection = database.reader().await?;
        let names = layout::names(&mut connection, namespace, prefix, after, LOCKS_PER_PAGE).await;
        drop(connection);
        let names = names.map_err(|failure| database.explain(failure))?;
        let next = names.get(usize::from(LOCKS_PER_PAGE) - 1);
        let locks = (self.reader.queues(&names).await?.into_iter())
            .map(|(name, queue)| queue.status(name))
            .filter(|lock| !lock.is_free());
        Ok(Page::new(locks.collect(), next.map(Name::to_string)))
    }

    async fn evict(&self, name: &Name, claim_id: &str) -> Result<Released> {
        match claim_id.parse() {
            Ok(id) => self.remove(Request::Evict(name.clone(), id)).await,
            Err(_) => Ok(Released::Gone),
        }
    }
}

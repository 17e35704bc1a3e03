//! Picks the connection for each request, and follows the primaries through failovers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::backend::RoundRobin;
use distlock_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::address::Address;
use crate::batch::BatchedConnection;
use crate::cluster;
use crate::layout::Slot;
use crate::options::{Options, Topology};
use crate::routes::Routes;
use crate::sentinel::Sentinels;

/// Each dial has its own time limit, but finding a primary can take several dials.
const STARTUP_TIMEOUT: Duration = Duration::from_millis(4800);

/// The least time between two refreshes of the routes.
const REFRESH_PAUSE: Duration = Duration::from_millis(200);

/// A deposed primary can go on answering, and a sentinel's message can be missed. So a client that
/// is in use asks the sentinels again this often.
const SENTINEL_RECHECK: Duration = Duration::from_secs(5);

/// `WAIT` blocks its connection, so with `min_replicas` each of these has its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Traffic {
    Grants,
    Renewals,
    Other,
}

/// The servers, as one handle of the store reaches them. Requests never wait for a refresh of the
/// routes: they go by the last one, and a failure starts the next.
pub(crate) struct Servers {
    shared: Arc<Shared>,
    refresher: Mutex<Refresher>,
}

/// What requests share with the task that refreshes the routes.
struct Shared {
    options: Arc<Options>,
    /// Shared with the watchdog's handle too.
    routes: Arc<Mutex<Routes>>,
    connections: Mutex<BTreeMap<(Address, Traffic), Arc<BatchedConnection>>>,
    discovery: Discovery,
    refresh: Arc<Notify>,
}

/// Where the routes come from.
enum Discovery {
    Fixed(Address),
    Sentinels(Sentinels),
    Cluster {
        seeds: Vec<Address>,
        next_node: RoundRobin,
    },
}

struct Refresher {
    task: JoinSet<()>,
    /// When the sentinels are next asked, even if nothing has failed.
    recheck_at: Instant,
}

impl Servers {
    pub(crate) async fn connect(options: Arc<Options>) -> Result<Self> {
        let servers = Self::new(options, Arc::default());
        let start = async {
            servers.shared.refresh_routes().await?;
            servers.refresher.lock().recheck_at += SENTINEL_RECHECK;
            // Asking a cluster has tried the login, and one dead node must not fail the rest.
            if !servers.options().is_cluster() {
                let primary = servers.connection_for(0, Traffic::Grants).await?;
                primary.managed().connect().await?;
            }
            Ok(())
        };
        let started = timeout(STARTUP_TIMEOUT, start).await;
        started.unwrap_or_else(|_| Err(Error::no_answer().with_server("the Redis servers")))?;
        Ok(servers)
    }

    /// The same servers, over connections that are opened on first use.
    pub(crate) fn fork(&self) -> Self {
        Self::new(self.shared.options.clone(), self.shared.routes.clone())
    }

    fn new(options: Arc<Options>, routes: Arc<Mutex<Routes>>) -> Self {
        let refresh = Arc::new(Notify::new());
        let discovery = match &options.topology {
            Topology::Single(server) => Discovery::Fixed(server.clone()),
            Topology::Sentinel(it) => Discovery::Sentinels(Sentinels::new(it, refresh.clone())),
            Topology::Cluster { seeds } => Discovery::Cluster {
                seeds: seeds.clone(),
                next_node: RoundRobin::default(),
            },
        };
        Self {
            shared: Arc::new(Shared {
                options,
                routes,
                connections: Mutex::default(),
                discovery,
                refresh,
            }),
            refresher: Mutex::new(Refresher {
                task: JoinSet::new(),
                recheck_at: Instant::now(),
            }),
        }
    }

    pub(crate) fn options(&self) -> &Options {
        &self.shared.options
    }

    pub(crate) fn primaries(&self) -> BTreeSet<Address> {
        self.shared.routes.lock().primaries()
    }

    /// A server may keep old connections and refuse new ones. So if renewals or releases cannot
    /// have their own, they use the one that the grant came over.
    pub(crate) async fn connection_for(
        &self,
        slot: Slot,
        traffic: Traffic,
    ) -> Result<Arc<BatchedConnection>> {
        let own = self.route(slot, traffic)?;
        if self.options().min_replicas > 0
            && own.managed().current().is_none()
            && let Err(error) = self.note_outage(Box::pin(own.managed().connect()).await)
        {
            let grants = self.route(slot, Traffic::Grants)?;
            return grants.managed().current().map(|_| grants).ok_or(error);
        }
        Ok(own)
    }

    fn route(&self, slot: Slot, traffic: Traffic) -> Result<Arc<BatchedConnection>> {
        let routes = self.shared.routes.lock();
        let connection = (routes
            .primary_of(slot)
            .map(|to| self.connection_to(to, traffic)))
        .ok_or_else(|| Error::unavailable(format!("no node of the cluster has slot {slot}")));
        self.note_outage(connection)
    }

    pub(crate) fn connection_to(
        &self,
        address: &Address,
        traffic: Traffic,
    ) -> Arc<BatchedConnection> {
        self.keep_routes_fresh();
        let options = &self.shared.options;
        let (traffic, min_replicas) = match (traffic, options.min_replicas) {
            (Traffic::Other, _) | (_, 0) => (Traffic::Other, 0),
            replicated => replicated,
        };
        let new = || BatchedConnection::new(options.clone(), address.clone(), min_replicas).into();
        let mut connections = self.shared.connections.lock();
        let connection = connections.entry((address.clone(), traffic));
        connection.or_insert_with(new).clone()
    }

    /// Passes on an outcome. An outage may mean that the routes are out of date.
    pub(crate) fn note_outage<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| {
            if error.kind() == ErrorKind::Unavailable {
                self.shared.refresh.notify_one();
            }
        })
    }

    /// Connections that still answer are kept, so one dead node of a cluster disturbs no other.
    pub(crate) fn reconnect(&self) {
        (self.shared.connections.lock().values()).for_each(|connection| connection.reconnect());
        self.shared.refresh.notify_one();
    }

    fn keep_routes_fresh(&self) {
        if matches!(self.shared.discovery, Discovery::Fixed(_)) {
            return;
        }
        let mut refresher = self.refresher.lock();
        // The task ends with the runtime that it was started on.
        refresher.task.try_join_next();
        if refresher.task.is_empty() {
            refresher
                .task
                .spawn(self.shared.clone().refresh_on_demand());
        }
        if matches!(self.shared.discovery, Discovery::Sentinels(_))
            && refresher.recheck_at <= Instant::now()
        {
            refresher.recheck_at = Instant::now() + SENTINEL_RECHECK;
            self.shared.refresh.notify_one();
        }
    }
}

impl Shared {
    async fn refresh_on_demand(self: Arc<Self>) {
        loop {
            self.refresh.notified().await;
            if let Err(error) = self.refresh_routes().await {
                tracing::debug!("cannot find out which Redis servers are primaries: {error:#}");
            }
            sleep(REFRESH_PAUSE).await;
        }
    }

    async fn refresh_routes(&self) -> Result<()> {
        let known = self.routes.lock().clone();
        let found = match &self.discovery {
            Discovery::Fixed(server) => Routes::to_primary(server.clone(), 0),
            Discovery::Sentinels(sentinels) => sentinels.discover(&known).await?,
            Discovery::Cluster { seeds, next_node } => {
                cluster::discover(&self.options.access, seeds, &known, next_node).await?
            }
        };
        let mut routes = self.routes.lock();
        // The other handle may have heard of a failover in the meantime.
        if routes.epoch == known.epoch || routes.epoch <= found.epoch {
            *routes = found;
        }
        let primaries = routes.primaries();
        let demoted: Vec<_> = (self.connections.lock())
            .extract_if(.., |(address, _), _| !primaries.contains(address))
            .collect();
        drop(routes);
        for ((address, _), connection) in demoted {
            connection.close();
            tracing::info!(%address, "leaving a Redis server that is no longer a primary");
        }
        Ok(())
    }
}

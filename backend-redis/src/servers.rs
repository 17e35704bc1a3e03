//! Finds the line for each request, and follows the servers through failovers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::cluster;
use crate::connection::Address;
use crate::layout::Slot;
use crate::line::Line;
use crate::options::{Options, Topology};
use crate::routes::Routes;
use crate::sentinel::Sentinels;

/// The least time between two surveys.
const SURVEY_PAUSE: Duration = Duration::from_millis(200);

/// A deposed primary can go on answering, and a sentinel's message can be missed. So a client that
/// is in use asks the sentinels again this often.
const SENTINEL_RECHECK: Duration = Duration::from_secs(5);

/// `WAIT` blocks its connection, so with `min_replicas` each of these has a line of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Traffic {
    Grants,
    Renewals,
    Other,
}

/// The servers, as one handle of the store reaches them. Requests never wait for a survey: they go
/// by the last one, and a failure starts the next.
pub(crate) struct Servers {
    map: Arc<Map>,
    scouting: Mutex<Scouting>,
}

struct Map {
    options: Arc<Options>,
    /// Shared with the watchdog's handle.
    routes: Arc<Mutex<Routes>>,
    lines: Mutex<BTreeMap<(Address, Traffic), Arc<Line>>>,
    sentinels: Option<Sentinels>,
    doubt: Arc<Notify>,
}

struct Scouting {
    task: JoinSet<()>,
    /// When the sentinels are next asked, even if nothing has failed.
    recheck_at: Instant,
}

impl Servers {
    pub(crate) async fn connect(options: Arc<Options>) -> Result<Self> {
        let servers = Self::new(options, Arc::default());
        servers.map.survey(0).await?;
        servers.scouting.lock().recheck_at += SENTINEL_RECHECK;
        // A cluster's survey has tried the login, and one dead node must not fail the rest.
        if !servers.map.options.is_cluster() {
            servers.line_for(0, Traffic::Grants)?.connect().await?;
        }
        Ok(servers)
    }

    /// The same servers, over connections that are opened on first use.
    pub(crate) fn fork(&self) -> Self {
        Self::new(self.map.options.clone(), self.map.routes.clone())
    }

    fn new(options: Arc<Options>, routes: Arc<Mutex<Routes>>) -> Self {
        let doubt = Arc::new(Notify::new());
        let sentinels = match &options.topology {
            Topology::Sentinel(sentinels) => Some(Sentinels::new(sentinels, doubt.clone())),
            _ => None,
        };
        Self {
            map: Arc::new(Map {
                options,
                routes,
                lines: Mutex::default(),
                sentinels,
                doubt,
            }),
            scouting: Mutex::new(Scouting {
                task: JoinSet::new(),
                recheck_at: Instant::now(),
            }),
        }
    }

    pub(crate) fn options(&self) -> &Options {
        &self.map.options
    }

    pub(crate) fn primaries(&self) -> BTreeSet<Address> {
        self.map.routes.lock().primaries()
    }

    pub(crate) fn line_for(&self, slot: Slot, traffic: Traffic) -> Result<Arc<Line>> {
        let routes = self.map.routes.lock();
        let line = (routes.primary_of(slot).map(|to| self.line_to(to, traffic)))
            .ok_or_else(|| Error::unavailable(format!("no node of the cluster has slot {slot}")));
        self.noting_outage(line)
    }

    pub(crate) fn line_to(&self, address: &Address, traffic: Traffic) -> Arc<Line> {
        self.keep_scouting();
        let options = &self.map.options;
        let (traffic, min_replicas) = match (traffic, options.min_replicas) {
            (Traffic::Other, _) | (_, 0) => (Traffic::Other, 0),
            replicated => replicated,
        };
        let new_line = || Arc::new(Line::new(options.clone(), address.clone(), min_replicas));
        let mut lines = self.map.lines.lock();
        (lines
            .entry((address.clone(), traffic))
            .or_insert_with(new_line))
        .clone()
    }

    /// Passes on an outcome. An outage may mean that the routes are out of date.
    pub(crate) fn noting_outage<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| {
            if error.kind() == ErrorKind::Unavailable {
                self.map.doubt.notify_one();
            }
        })
    }

    pub(crate) fn reconnect(&self) {
        (self.map.lines.lock().values()).for_each(|line| line.hang_up_if_stalled());
        self.map.doubt.notify_one();
    }

    fn keep_scouting(&self) {
        if matches!(self.map.options.topology, Topology::Single(_)) {
            return;
        }
        let mut scouting = self.scouting.lock();
        // The task ends with the runtime that it was started on.
        scouting.task.try_join_next();
        if scouting.task.is_empty() {
            scouting.task.spawn(self.map.clone().scout());
        }
        if self.map.sentinels.is_some() && scouting.recheck_at <= Instant::now() {
            scouting.recheck_at = Instant::now() + SENTINEL_RECHECK;
            self.map.doubt.notify_one();
        }
    }
}

impl Map {
    async fn scout(self: Arc<Self>) {
        for round in 1.. {
            self.doubt.notified().await;
            if let Err(error) = self.survey(round).await {
                tracing::debug!(%error, "cannot find out which Redis servers are primaries");
            }
            tokio::time::sleep(SURVEY_PAUSE).await;
        }
    }

    async fn survey(&self, round: usize) -> Result<()> {
        let known = self.routes.lock().clone();
        let found = match (&self.options.topology, &self.sentinels) {
            (Topology::Single(server), _) => Routes::to_primary(server.clone(), 0),
            (Topology::Cluster { seeds }, _) => {
                cluster::survey(&self.options.dialer, seeds, &known, round).await?
            }
            (Topology::Sentinel(options), Some(sentinels)) => {
                sentinels.survey(options, &known).await?
            }
            (Topology::Sentinel(_), None) => unreachable!("made together with the options"),
        };
        let mut routes = self.routes.lock();
        // The other handle may have heard of a failover in the meantime.
        if routes.epoch == known.epoch || routes.epoch <= found.epoch {
            *routes = found;
        }
        let primaries = routes.primaries();
        let mut demoted = Vec::new();
        self.lines.lock().retain(|(address, _), line| {
            let is_primary = primaries.contains(address);
            if !is_primary {
                demoted.push(address.clone());
                line.hang_up();
            }
            is_primary
        });
        drop(routes);
        for address in demoted {
            tracing::info!(%address, "leaving a Redis server that is no longer a primary");
        }
        Ok(())
    }
}

//! Asks sentinels for the primary, and hears from them when it changes.

use std::collections::HashMap;
use std::sync::Arc;

use distlock_core::{Error, Result};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::address::Address;
use crate::discovery::{DiscoveryConnection, Role};
use crate::options::SentinelOptions;
use crate::routes::Routes;

pub(crate) struct Sentinels {
    options: SentinelOptions,
    role: Role,
    /// For each host of the URL, a connection to each sentinel that has that name.
    by_host: Mutex<Vec<Vec<Arc<DiscoveryConnection>>>>,
}

impl Sentinels {
    /// `refresh` is notified when the primary may have changed.
    pub(crate) fn new(options: &SentinelOptions, refresh: Arc<Notify>) -> Self {
        Self {
            options: options.clone(),
            role: Role::Sentinel { refresh },
            by_host: Mutex::new(vec![Vec::new(); options.addresses.len()]),
        }
    }

    /// A sentinel that is cut off goes on naming a deposed primary, so the highest epoch wins. An
    /// epoch below the known one, as after the sentinels were set up anew, needs a majority's answers.
    pub(crate) async fn discover(&self, known: &Routes) -> Result<Routes> {
        let sentinels = self.connections().await;
        let mut answers = FuturesUnordered::new();
        for sentinel in &sentinels {
            answers.push(self.ask(sentinel));
        }
        let mut failure = Error::unavailable("the sentinels name a primary that was replaced");
        let mut views = Vec::new();
        let is_majority = |views: &[Routes]| 2 * views.len() > sentinels.len();
        while !is_majority(&views)
            && let Some(answer) = answers.next().await
        {
            match answer {
                Ok(view) => views.push(view),
                Err(error) => failure = failure.or_more_specific(error),
            }
        }
        let least_epoch = if is_majority(&views) { 0 } else { known.epoch };
        let newest = views.into_iter().max_by_key(|view| view.epoch);
        (newest.filter(|view| view.epoch >= least_epoch)).ok_or(failure)
    }

    /// Looks the hosts up again, since sentinels come and go behind a name.
    async fn connections(&self) -> Vec<Arc<DiscoveryConnection>> {
        let hosts = &self.options.addresses;
        let lookups = join_all(hosts.iter().map(Address::servers)).await;
        let mut by_host = self.by_host.lock();
        for ((known, host), found) in by_host.iter_mut().zip(hosts).zip(lookups) {
            // While DNS is down, the sentinels that are known may still answer.
            let Some(found) = found.or_else(|| known.is_empty().then(|| vec![host.clone()])) else {
                continue;
            };
            let connection = |address| match known.iter().find(|it| *it.address() == address) {
                Some(connection) => connection.clone(),
                None => DiscoveryConnection::new(&self.options.access, address, self.role.clone())
                    .into(),
            };
            *known = found.into_iter().map(connection).collect();
        }
        by_host.concat()
    }

    async fn ask(&self, sentinel: &DiscoveryConnection) -> Result<Routes> {
        // During a failover the first answer has the new epoch, but still the old address.
        let mut questions = redis::pipe();
        for question in ["MASTER", "GET-MASTER-ADDR-BY-NAME"] {
            (questions.cmd("SENTINEL").arg(question)).arg(&self.options.service);
        }
        let (state, (host, port)): (HashMap<String, String>, (String, u16)) =
            sentinel.ask(&questions).await?;
        let epoch = (state.get("config-epoch")).and_then(|epoch| epoch.parse().ok());
        let primary = Address::new(&host, port);
        Ok(Routes::to_primary(primary, epoch.unwrap_or(0)))
    }
}

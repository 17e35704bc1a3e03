//! Asks sentinels for the primary, and hears from them when it changes.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::Result;
use distlock_core::backend::Redial;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::aio::MultiplexedConnection;
use redis::{PushInfo, PushKind};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::connection::Address;
use crate::error::{from_driver, more_telling, silent};
use crate::options::SentinelOptions;
use crate::routes::Routes;

const PATIENCE: Duration = Duration::from_secs(4);

/// A connection to each sentinel.
pub(crate) struct Sentinels {
    connections: Vec<Redial<MultiplexedConnection>>,
    /// Notified when the primary may have changed.
    doubt: Arc<Notify>,
}

impl Sentinels {
    pub(crate) fn new(options: &SentinelOptions, doubt: Arc<Notify>) -> Self {
        let connections = options.addresses.iter().map(|_| Redial::default());
        Self {
            connections: connections.collect(),
            doubt,
        }
    }

    /// A sentinel that is cut off goes on naming a deposed primary, so the highest epoch wins. Only
    /// a majority is believed if it goes back, as after the sentinels have been set up anew.
    pub(crate) async fn survey(&self, options: &SentinelOptions, known: &Routes) -> Result<Routes> {
        let mut answers = FuturesUnordered::new();
        for (address, connection) in options.addresses.iter().zip(&self.connections) {
            answers.push(async move {
                let answer = timeout(PATIENCE, self.ask(options, address, connection)).await;
                let answer = answer.unwrap_or_else(|_| Err(silent("the sentinels")));
                answer.inspect_err(|_| connection.reset())
            });
        }
        let (mut views, mut failure) = (Vec::new(), silent("the sentinels"));
        let is_majority = |views: &[Routes]| 2 * views.len() > self.connections.len();
        while !is_majority(&views)
            && let Some(answer) = answers.next().await
        {
            match answer {
                Ok(view) => views.push(view),
                Err(error) => failure = more_telling(failure, error),
            }
        }
        let least_epoch = if is_majority(&views) { 0 } else { known.epoch };
        let newest = views.into_iter().max_by_key(|view| view.epoch);
        (newest.filter(|view| view.epoch >= least_epoch)).ok_or(failure)
    }

    async fn ask(
        &self,
        options: &SentinelOptions,
        address: &Address,
        connection: &Redial<MultiplexedConnection>,
    ) -> Result<Routes> {
        let driver = connection.get(|| self.dial(options, address)).await?;
        // During a failover the first answer has the new epoch, but still the old address.
        let mut questions = redis::pipe();
        for question in ["MASTER", "GET-MASTER-ADDR-BY-NAME"] {
            (questions.cmd("SENTINEL").arg(question)).arg(&options.service);
        }
        let answers = questions.query_async(&mut (*driver).clone()).await;
        let (state, (host, port)): (HashMap<String, String>, (String, u16)) =
            answers.map_err(from_driver)?;
        let epoch = (state.get("config-epoch")).and_then(|epoch| epoch.parse().ok());
        let primary = Address::new(&host, port);
        Ok(Routes::to_primary(primary, epoch.unwrap_or(0)))
    }

    async fn dial(
        &self,
        options: &SentinelOptions,
        address: &Address,
    ) -> Result<MultiplexedConnection> {
        let doubt = self.doubt.clone();
        let hear = move |push: PushInfo| {
            if matches!(push.kind, PushKind::Message | PushKind::Disconnection) {
                doubt.notify_one();
            }
            Ok::<(), Infallible>(())
        };
        let mut driver = options.dialer.dial(address, hear).await?;
        let subscribed = driver.subscribe("+switch-master").await;
        subscribed.map(|()| driver).map_err(from_driver)
    }
}

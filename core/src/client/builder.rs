//! Sets a client up.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::claims::Claims;
use super::client::Client;
use super::local_queue::LocalQueues;
use super::metrics;
use super::outage_log::OutageLog;
use super::pending_releases::{PendingReleases, WaitBeforeExit};
use super::requests::Requests;
use super::shared::Shared;
use super::watchdog::{Watchdog, WatchdogTask};
use super::watchdog_store::{WatchdogConnector, WatchdogStore};
use crate::backend::Claim;
use crate::name::check_text;
use crate::{DistLock, Error, Limits, Result};

/// The settings of a [`Client`], from [`Client::builder`].
#[must_use = "there is no client until build is called"]
pub struct ClientBuilder {
    store: Arc<dyn DistLock>,
    watchdog: Option<Watchdog>,
    timeout: Duration,
    label: Option<String>,
}

impl Client {
    /// A client of a store that you have made yourself, with the default settings. For a URL, use
    /// `distlock::connect`.
    pub fn new(store: impl DistLock) -> Result<Self> {
        Self::builder(Arc::new(store)).build()
    }

    /// A client with other settings. For a URL, get the store from `distlock::open`.
    ///
    /// # Give up sooner in an outage
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use std::time::Duration;
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let store = Arc::new(MemoryStore::new());
    /// let locks = Client::builder(store)
    ///     .timeout(Duration::from_secs(1))
    ///     .label("billing on web-1")
    ///     .build()?;
    /// # Ok(()) }
    /// ```
    pub fn builder(store: Arc<dyn DistLock>) -> ClientBuilder {
        ClientBuilder {
            store,
            watchdog: None,
            timeout: Duration::from_secs(5),
            label: None,
        }
    }
}

impl ClientBuilder {
    /// Sets where the watchdog, which renews the locks, runs.
    pub fn watchdog(mut self, watchdog: Watchdog) -> Self {
        self.watchdog = Some(watchdog);
        self
    }

    /// Sets how long a call that does not wait for a lock keeps trying the store: 5 s by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets what [`Client::status`] shows of this client's locks, which is `host:pid` by default.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Makes the client and starts its watchdog.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if the timeout is zero or above 30 days, or the label is
    /// empty, above 256 bytes or has a control character.
    pub fn build(self) -> Result<Client> {
        let Self { store, timeout, .. } = self;
        if timeout.is_zero() || timeout > Limits::MAX_LEASE {
            return Err(Error::invalid(format!(
                "a timeout is above zero and at most 30 days, so it cannot be {timeout:?}"
            )));
        }
        let label = self.label.unwrap_or_else(host_and_pid);
        check_text("label", &label, Claim::MAX_LABEL_BYTES)?;

        let place = self.watchdog.unwrap_or_else(Watchdog::for_this_clock);
        let on_own_thread = place == Watchdog::OwnThread;
        let (runtime, keep_alive) = place.runtime()?;
        let watchdog_store = on_own_thread
            .then(|| store.for_watchdog(&runtime))
            .flatten()
            .map(|own| Arc::new(WatchdogStore::new(own, &store)));
        let connector =
            (watchdog_store.as_ref()).map(|store| WatchdogConnector::new(store, runtime.clone()));
        let claims = Arc::new(Claims::new(
            store.limits(),
            PendingReleases::new(on_own_thread),
        ));
        metrics::describe();
        let outage_log = Arc::new(OutageLog::default());
        let requests = Requests::new(store.clone(), outage_log.clone());
        let token_base = store.token_base();
        let watchdog = WatchdogTask {
            claims: claims.clone(),
            requests: Requests::new(watchdog_store.map_or(store, |own| own), outage_log),
            callers: requests.admission.clone(),
        };
        runtime.spawn(watchdog.run(timeout, keep_alive));
        Ok(Client {
            watch_poller: Arc::default(),
            _wait_before_exit: Arc::new(WaitBeforeExit(claims.pending_releases.clone())),
            shared: Arc::new(Shared {
                claims,
                requests,
                local_queues: LocalQueues::default(),
                watchdog: connector,
                token_base,
                timeout,
                label: label.into(),
            }),
        })
    }
}

fn host_and_pid() -> String {
    let host = gethostname::gethostname()
        .to_string_lossy()
        .escape_debug()
        .to_string();
    // A host name can be as long as a whole label.
    format!(
        "{}:{}",
        &host[..host.floor_char_boundary(Claim::MAX_LABEL_BYTES / 2)],
        std::process::id()
    )
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder")
            .field("watchdog", &self.watchdog)
            .field("timeout", &self.timeout)
            .field("label", &self.label)
            .finish_non_exhaustive()
    }
}

//! Sets a client up.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::channel::Channel;
use super::engine::{Engine, Session};
use super::ledger::Ledger;
use super::pace::Grid;
use super::releases::Releases;
use super::{Client, Watchdog, watchdog};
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

impl ClientBuilder {
    pub(super) fn new(store: Arc<dyn DistLock>) -> Self {
        Self {
            store,
            watchdog: None,
            timeout: Duration::from_secs(5),
            label: None,
        }
    }

    /// Sets where the watchdog runs.
    pub fn watchdog(mut self, watchdog: Watchdog) -> Self {
        self.watchdog = Some(watchdog);
        self
    }

    /// Sets how long a call that does not wait for a lock keeps trying the store: 5 s by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets the label of this client's claims, which is `host:pid` by default.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Makes the client and starts its watchdog.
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
        let own_connection = on_own_thread
            .then(|| store.for_watchdog(&runtime))
            .flatten();
        let engine = Arc::new(Engine {
            limits: store.limits(),
            token_base: store.token_base(),
            background: Channel::new(own_connection.unwrap_or_else(|| store.clone())),
            foreground: Channel::new(store),
            watchdog: runtime,
            ledger: Ledger::default(),
            releases: Arc::new(Releases::new(on_own_thread)),
            grid: Grid::new(),
            timeout,
            label: label.into(),
        });
        engine
            .watchdog
            .spawn(watchdog::watch(engine.clone(), keep_alive));
        Ok(Client {
            _exit_wait: Arc::new(engine.releases.wait_on_drop()),
            session: Arc::new(Session(engine)),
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

//! The watchdog's way to the store: its own connection, and the callers' while that cannot be had.
//!
//! A server may keep old connections and refuse new ones: when it is full, or a password has been
//! changed. So the watchdog connects before the first guard is handed out. If it cannot, it uses
//! the connection that the grant came over, which works unless the callers' runtime is blocked.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, sleep, timeout};

use super::timing::MIN_TRY_TIMEOUT;
use crate::backend::{Acquired, Claim, Release, Released, Renewal, Renewed};
use crate::{DistLock, Error, ErrorKind, Limits, Name, Result};

/// The longest that a client's first grant waits for the watchdog's connection.
const MAX_CONNECT_WAIT: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// Servers and firewalls close idle connections. After this long, a grant has it checked.
const IDLE: Duration = Duration::from_secs(30);

const MAX_DISCONNECT_WAIT: Duration = Duration::from_millis(100);

/// How long the watchdog's own connection is given before the callers' is tried as well.
const MAX_HEAD_START: Duration = Duration::from_millis(100);

pub(super) struct WatchdogStore {
    own: Arc<dyn DistLock>,
    /// Weak, so that the callers' connections close when their client is dropped.
    callers: Weak<dyn DistLock>,
    state: Mutex<State>,
    /// The last field, so that it is dropped after the connections.
    dropped: watch::Sender<()>,
}

struct State {
    /// The callers' store, for as long as the watchdog's own connection is in doubt.
    fallback: Option<Arc<dyn DistLock>>,
    last_used: Instant,
}

impl WatchdogStore {
    pub(super) fn new(own: Arc<dyn DistLock>, callers: &Arc<dyn DistLock>) -> Self {
        Self {
            own,
            callers: Arc::downgrade(callers),
            state: Mutex::new(State {
                fallback: None,
                last_used: Instant::now(),
            }),
            dropped: watch::Sender::default(),
        }
    }

    /// Requests are safe to send twice, so it does no harm if both connections deliver one.
    async fn send<T, F: Future<Output = Result<T>>>(
        &self,
        lease: Duration,
        request: impl Fn(Arc<dyn DistLock>) -> F,
    ) -> Result<T> {
        let head_start = MAX_HEAD_START.min(lease / 10);
        let fallback = self.state.lock().fallback.clone();
        let callers = match fallback {
            Some(callers) => callers,
            None => match self.note(request(self.own.clone()).await) {
                Err(error) if cannot_connect(&error) => self.callers.upgrade().ok_or(error)?,
                outcome => return outcome,
            },
        };
        // The callers' runtime may be blocked, so the watchdog goes on dialling.
        let over_own = async {
            loop {
                match self.note(request(self.own.clone()).await) {
                    Err(error) if cannot_connect(&error) => sleep(2 * head_start).await,
                    outcome => return outcome,
                }
            }
        };
        let over_callers = async {
            sleep(head_start).await;
            request(callers).await
        };
        tokio::select! {
            biased;
            outcome = over_own => outcome,
            outcome = over_callers => outcome,
        }
    }

    /// Passes on what a request over the watchdog's own connection came to.
    fn note<T>(&self, outcome: Result<T>) -> Result<T> {
        match &outcome {
            Ok(_) => {
                let mut state = self.state.lock();
                state.last_used = Instant::now();
                let fallback = state.fallback.take();
                drop(state);
                drop(fallback);
            }
            Err(error) if cannot_connect(error) => self.doubt_own(),
            Err(_) => {}
        }
        outcome
    }

    fn doubt_own(&self) {
        let mut state = self.state.lock();
        if state.fallback.is_none() {
            state.fallback = self.callers.upgrade();
        }
    }

    /// Whether the connection has been idle. If so, it counts as used from now.
    fn take_idle(&self) -> bool {
        let mut state = self.state.lock();
        let is_idle = state.last_used.elapsed() >= IDLE;
        if is_idle {
            state.last_used = Instant::now();
        }
        is_idle
    }

    async fn connect(self: Arc<Self>, name: Name) {
        self.doubt_own();
        // The first ping may only find out that an idle connection was closed.
        for _ in 0..2 {
            match timeout(PING_TIMEOUT, self.own.ping(&name)).await {
                Ok(Err(error)) if !cannot_connect(&error) => {}
                Ok(outcome) => return drop(self.note(outcome)),
                Err(_) => self.own.reconnect(),
            }
        }
    }
}

fn cannot_connect(error: &Error) -> bool {
    error.is_unsent() || error.kind() == ErrorKind::Denied
}

#[async_trait]
impl DistLock for WatchdogStore {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        self.own.acquire(claim).await
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        let request = |store: Arc<dyn DistLock>| async move { store.renew(renewal).await };
        self.send(renewal.claim.lease(), request).await
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        let request = |store: Arc<dyn DistLock>| async move { store.release(release).await };
        self.send(release.claim.lease(), request).await
    }

    fn limits(&self) -> Limits {
        self.own.limits()
    }

    fn reconnect(&self) {
        self.own.reconnect();
        // A store that still answers is only slow, and sending everything twice would slow it more.
        let is_silent = self.state.lock().last_used.elapsed() >= MIN_TRY_TIMEOUT;
        if is_silent {
            self.doubt_own();
        }
    }
}

/// Lets the client's callers have the watchdog connect.
pub(super) struct WatchdogConnector {
    /// Weak, so that the watchdog's connections close when it stops.
    store: Weak<WatchdogStore>,
    runtime: Handle,
    first_try: OnceCell<()>,
    dropped: watch::Receiver<()>,
}

impl WatchdogConnector {
    pub(super) fn new(store: &Arc<WatchdogStore>, runtime: Handle) -> Self {
        Self {
            store: Arc::downgrade(store),
            runtime,
            first_try: OnceCell::new(),
            dropped: store.dropped.subscribe(),
        }
    }

    /// Gives a watchdog that is stopping time to close its connections before the process exits.
    pub(super) async fn disconnected(&self) {
        _ = timeout(MAX_DISCONNECT_WAIT, self.dropped.clone().changed()).await;
    }

    /// Call after a grant that the watchdog is to renew. Only a client's first grant waits.
    pub(super) async fn connect(&self, name: &Name, lease: Duration) {
        let Some(store) = self.store.upgrade() else {
            return;
        };
        if !self.first_try.initialized() {
            let first_try = || async {
                let connecting = self.runtime.spawn(store.connect(name.clone()));
                _ = timeout(MAX_CONNECT_WAIT.min(lease / 4), connecting).await;
            };
            self.first_try.get_or_init(first_try).await;
        } else if store.take_idle() {
            self.runtime.spawn(store.connect(name.clone()));
        }
    }
}

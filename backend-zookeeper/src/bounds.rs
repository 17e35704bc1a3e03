//! How long a session lasts on these servers, at least and at most.

use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::backend::ManagedConnection;
use distlock_core::{ErrorKind, Limits, Result};

use crate::connection::{Connection, SessionDialer};
use crate::error::{is_refusal, translate};
use crate::options::Options;

/// The driver gives a server two fifths of the timeout to answer, so less than this is not usable.
const SHORTEST_SESSION: Duration = Duration::from_secs(1);

/// A node stays in one session for life, and a dead waiter may cost no more than this.
const LONGEST_SESSION: Duration = Duration::from_secs(30);

/// The driver paces a handshake by the whole timeout that it is given, but sends only the low 32
/// bits of its milliseconds. Adding this asks for a short session without hurrying the server.
const UNSENT: Duration = Duration::from_millis(1 << 32);

/// How long one server may take to open the first session, before the next is tried.
const HANDSHAKE: Duration = Duration::from_secs(2);

/// A busy server can miss the deadlines of so short a session, so for this long another is opened.
const RETRY_FOR: Duration = Duration::from_secs(2);

/// What the servers told a first session.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    /// The shortest session that they grant. By default that is two of their ticks.
    pub(crate) least: Duration,
    pub(crate) ensemble: bool,
}

impl Bounds {
    /// Until the servers have been asked.
    pub(crate) const PROVISIONAL: Self = Self {
        least: SHORTEST_SESSION,
        ensemble: false,
    };

    /// Opens the shortest session that the servers grant, and returns its connection too. This also
    /// finds out whether the address, the chroot and the login are good.
    pub(crate) async fn measure(options: &Arc<Options>) -> Result<(Self, Arc<Connection>)> {
        let connector = options
            .connector(SHORTEST_SESSION + UNSENT)
            .with_connection_timeout(HANDSHAKE);
        let began = Instant::now();
        loop {
            let dialer = SessionDialer::new(options.clone(), connector.clone(), Duration::ZERO);
            let managed = ManagedConnection::new(dialer, options.login.clone());
            managed.connect().await?.end_session_on_drop();
            let read = managed.exchange(|connection| async {
                Ok((Self::read(&connection, &options.chroot).await?, connection))
            });
            match read.await {
                Err(error)
                    if error.kind() == ErrorKind::Unavailable && began.elapsed() < RETRY_FOR => {}
                outcome => return outcome,
            }
        }
    }

    async fn read(connection: &Connection, chroot: &str) -> Result<Self> {
        let client = &connection.client;
        connection.check_access(chroot).await?;
        let ensemble = match connection.ask(client.get_config()).await {
            Ok((members, _)) => !members.is_empty(),
            Err(error) if is_refusal(&error) => true,
            Err(error) => return Err(translate(error)),
        };
        Ok(Self {
            least: client.session_timeout(),
            ensemble,
        })
    }

    pub(crate) fn limits(self) -> Limits {
        // Sessions expire on the next tick.
        let mut limits = Limits::full(Duration::from_secs(1) + self.tick() + self.report_delay());
        limits.least_lease = self.least;
        limits.min_hold = false;
        limits
    }

    /// The session timeout to ask for.
    pub(crate) fn timeout_for(self, lease: Duration) -> Duration {
        lease.min(LONGEST_SESSION).max(self.least)
    }

    /// How long the session is sure to last from now, if the next write on this connection succeeds.
    pub(crate) fn validity(self, connection: &Connection) -> Duration {
        let timeout = connection.client.session_timeout();
        if !self.ensemble {
            return timeout;
        }
        // A forwarded write does not refresh its session on the leader; the follower's next report
        // does, and may never come. The write only proves that earlier reports arrived. The cap
        // keeps the figure steady while heartbeats are on time.
        let sure = timeout.saturating_sub(connection.heartbeat.last_reported().elapsed());
        sure.min((timeout * 4 / 5).saturating_sub(self.report_delay()))
    }

    fn tick(self) -> Duration {
        self.least / 2
    }

    /// Followers tell the leader twice a tick which sessions they have heard from.
    pub(crate) fn report_delay(self) -> Duration {
        if self.ensemble {
            self.tick() / 2
        } else {
            Duration::ZERO
        }
    }
}

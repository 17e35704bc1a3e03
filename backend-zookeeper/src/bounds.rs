//! How long a session lasts on these servers, at least and at most.

use std::sync::Arc;
use std::time::Duration;

use distlock_core::{Limits, Result};

use crate::connection::Connection;
use crate::error::{found, translate};
use crate::options::Options;

/// The driver gives a server two fifths of the timeout to answer, so less than this is not usable.
const SHORTEST_SESSION: Duration = Duration::from_secs(1);

/// A node stays in one session for life, and a dead waiter may cost no more than this.
const LONGEST_SESSION: Duration = Duration::from_secs(30);

/// What the servers told a first session.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    /// The shortest session that they grant. By default that is two of their ticks.
    pub(crate) least: Duration,
    pub(crate) ensemble: bool,
}

impl Bounds {
    /// Also finds out whether the address, the chroot and the login are good.
    pub(crate) async fn probe(options: &Arc<Options>) -> Result<Self> {
        let open = |timeout| Connection::open(options.connector(timeout), options.clone());
        let mut opened = open(SHORTEST_SESSION).await;
        // A busy server may miss so short a timeout, and a distant one always does.
        for factor in [1, 1, 1, 4] {
            if opened.is_err() {
                opened = open(SHORTEST_SESSION * factor).await;
            }
        }
        let connection = opened.map_err(translate)?;
        connection.close_on_drop();
        let client = &connection.client;
        if !options.chroot.is_empty() {
            // Servers accept any digest login: a wrong one shows only where an ACL needs it.
            found(client.get_data(&options.chroot).await)?;
        }
        let members = client.get_config().await;
        Ok(Self {
            least: client.session_timeout(),
            ensemble: !members.is_ok_and(|(members, _)| members.is_empty()),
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

    /// How long a session with this timeout is sure to outlive the sending of a write that succeeded.
    pub(crate) fn validity(self, timeout: Duration) -> Duration {
        if !self.ensemble {
            return timeout;
        }
        // A forwarded write does not refresh its session on the leader; the follower's next report
        // does. If that never comes, the timeout runs from the ping before, up to a fifth earlier.
        (timeout * 4 / 5).saturating_sub(self.report_delay())
    }

    fn tick(self) -> Duration {
        self.least / 2
    }

    /// Followers tell the leader twice a tick which sessions they have heard from.
    fn report_delay(self) -> Duration {
        if self.ensemble {
            self.tick() / 2
        } else {
            Duration::ZERO
        }
    }
}

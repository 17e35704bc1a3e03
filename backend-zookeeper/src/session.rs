//! One ZooKeeper session, across its connections.

use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::ManagedConnection;
use distlock_core::{Error, ErrorKind, Result};

use crate::connection::{Connection, SessionDialer};
use crate::digest::Identity;
use crate::options::Options;

/// Opened on first use, and closed on drop.
pub(crate) struct Session {
    /// The timeout asked for. [`Connection::client`] has the one granted.
    pub(crate) timeout: Duration,
    connection: ManagedConnection<SessionDialer>,
}

impl Session {
    pub(crate) fn new(timeout: Duration, report_delay: Duration, options: Arc<Options>) -> Self {
        let (connector, login) = (options.connector(timeout), options.login.clone());
        let dialer = SessionDialer::new(options, connector, report_delay);
        Self {
            timeout,
            connection: ManagedConnection::new(dialer, login),
        }
    }

    /// Runs `work` on the present connection, or a new one. From then on the servers refuse
    /// whatever comes late over an earlier one.
    ///
    /// `None` if the session has expired. `work` may be cancelled, which closes the connection.
    pub(crate) async fn exchange<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce(Arc<Connection>) -> F,
    ) -> Result<Option<T>> {
        if self.is_expired() {
            return Ok(None);
        }
        let exchange = self.connection.exchange(|connection| async move {
            // It may have been given up for expired during the dial.
            if self.is_expired() {
                return Ok(None);
            }
            match work(connection.clone()).await {
                Err(error) if error.kind() == ErrorKind::Denied => {
                    Box::pin(self.check_password(&connection))
                        .await
                        .and(Err(error))
                }
                outcome => outcome.map(Some),
            }
        });
        match exchange.await {
            Err(_) if self.is_expired() => Ok(None),
            outcome => outcome,
        }
    }

    /// A change of ACLs applies to open connections too. If the password has changed with them,
    /// this closes the connection and fails as unavailable, so that the request is sent again.
    async fn check_password(&self, connection: &Connection) -> Result<()> {
        let credentials = self.connection.dialer().options.login.credentials().await?;
        if Identity::new(&credentials)?.is_none_or(|it| connection.identities.contains(&it)) {
            return Ok(());
        }
        connection.task.stop();
        Err(Error::unavailable(
            "the password has changed since the connection logged in",
        ))
    }

    pub(crate) fn current(&self) -> Option<Arc<Connection>> {
        self.connection.current()
    }

    pub(crate) fn is_expired(&self) -> bool {
        self.connection.dialer().is_expired()
    }

    /// Gives up a connection that has gone silent, or the attempt to open one.
    pub(crate) fn reconnect(&self) {
        // Others may still refer to the connection, so dropping it would not close it.
        let current = self.current();
        if self.connection.reconnect()
            && let Some(silent) = current
        {
            silent.task.stop();
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(connection) = self.current() {
            connection.end_session_on_drop();
        }
    }
}

//! Keeps a connection logged in, with the password that it was dialled with.
//!
//! The driver can do this too, but not after a change to etcd's accounts, and it would try a refused
//! password again for each waiting request. etcd hashes every password slowly.

use std::time::Instant;

use distlock_core::{ErrorKind, Result};
use etcd_client::Client;
use tokio::sync::Mutex;

use crate::error::{from_driver, is_expired_login};

/// The most logins for one request. Each change to etcd's accounts ends every JWT, and changes come in bursts.
const MAX_LOGINS: usize = 10;

pub(crate) struct LoggedInClient {
    driver: Client,
    /// When the last attempt to log in finished, and its outcome.
    last_login: Mutex<(Instant, Result<()>)>,
}

impl LoggedInClient {
    pub(crate) fn new(driver: Client) -> Self {
        Self {
            driver,
            last_login: Mutex::new((Instant::now(), Ok(()))),
        }
    }

    /// Sends a request. If etcd turns it away because the login has ended, logs in and sends it again.
    pub(crate) async fn call<'a, T, F: Future<Output = Result<T, etcd_client::Error>>>(
        &'a self,
        request: impl Fn(&'a Client) -> F,
    ) -> Result<T> {
        let mut logins = 0;
        loop {
            let sent_at = Instant::now();
            match request(&self.driver).await.map_err(from_driver) {
                Err(error) if is_expired_login(&error) && logins < MAX_LOGINS => logins += 1,
                outcome => return outcome,
            }
            self.log_in_unless_tried_since(sent_at).await?;
        }
    }

    /// Requests that fail together share one login, or its refusal.
    async fn log_in_unless_tried_since(&self, time: Instant) -> Result<()> {
        let mut last_login = self.last_login.lock().await;
        let is_refused = matches!(&last_login.1, Err(error) if error.kind() == ErrorKind::Denied);
        if last_login.0 <= time && !is_refused {
            let outcome = self.driver.refresh_token().await.map_err(from_driver);
            *last_login = (Instant::now(), outcome);
        }
        last_login.1.clone()
    }
}

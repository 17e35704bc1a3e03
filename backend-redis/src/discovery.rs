//! Connections over which a sentinel or a cluster's node is asked where the primaries are.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{Credentials, Dialer, ManagedConnection, async_trait};
use distlock_core::{Error, Result};
use redis::aio::MultiplexedConnection;
use redis::{FromRedisValue, Pipeline, PushInfo, PushKind};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::address::Address;
use crate::connection::log_in;
use crate::error::from_driver;
use crate::options::Access;

/// These questions are not the client's requests, so nothing else limits them.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub(crate) enum Role {
    ClusterNode,
    /// `refresh` is notified when the primary may have changed.
    Sentinel {
        refresh: Arc<Notify>,
    },
}

pub(crate) struct DiscoveryConnection(ManagedConnection<DiscoveryDialer>);

struct DiscoveryDialer {
    access: Arc<Access>,
    address: Address,
    role: Role,
}

impl DiscoveryConnection {
    pub(crate) fn new(access: &Arc<Access>, address: Address, role: Role) -> Self {
        let dialer = DiscoveryDialer {
            access: access.clone(),
            address,
            role,
        };
        Self(ManagedConnection::new(dialer, access.login.clone()))
    }

    pub(crate) fn address(&self) -> &Address {
        &self.0.dialer().address
    }

    pub(crate) fn server(&self) -> String {
        self.0.dialer().server()
    }

    pub(crate) async fn ask<T: FromRedisValue>(&self, questions: &Pipeline) -> Result<T> {
        let exchange = self.0.exchange(|driver| async move {
            let answers = questions.query_async(&mut (*driver).clone()).await;
            answers.map_err(from_driver)
        });
        timeout(ANSWER_TIMEOUT, exchange).await.unwrap_or_else(|_| {
            self.0.disconnect();
            Err(Error::no_answer().with_server(self.server()))
        })
    }
}

#[async_trait]
impl Dialer for DiscoveryDialer {
    type Connection = MultiplexedConnection;

    fn server(&self) -> String {
        match self.role {
            Role::ClusterNode => self.access.describe("Redis", &self.address),
            Role::Sentinel { .. } => self.access.describe("Redis Sentinel", &self.address),
        }
    }

    async fn dial(&self, credentials: Credentials) -> Result<MultiplexedConnection> {
        let role = self.role.clone();
        let on_push = move |push: PushInfo| {
            if let Role::Sentinel { refresh } = &role
                && matches!(push.kind, PushKind::Message | PushKind::Disconnection)
            {
                refresh.notify_one();
            }
            Ok::<(), Infallible>(())
        };
        let mut driver = log_in(&self.access, &self.address, credentials, on_push).await?;
        if matches!(self.role, Role::Sentinel { .. }) {
            (driver.subscribe("+switch-master").await).map_err(from_driver)?;
        }
        Ok(driver)
    }
}

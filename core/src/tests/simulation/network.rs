//! The memory store behind a bad network.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::sleep;

use super::referee::Referee;
use crate::backend::{
    Acquired, Claim, Marker, Page, Release, Released, Renewal, Renewed, Wake, async_trait,
};
use crate::{DistLock, Error, Limits, MemoryStore, Name, Result};

#[derive(Clone, Copy)]
pub(super) struct Weather {
    /// The chance of each fault, for each message.
    pub(super) fault_rate: f64,
    /// How many more callers fall upon the first client. With any, the store takes time to serve.
    pub(super) crowd: usize,
    /// Breaks the store, to show that the referee can tell.
    pub(super) skips_renewals: bool,
}

impl Weather {
    pub(super) fn random() -> Self {
        Self {
            fault_rate: fastrand::choice([0.0, 0.03, 0.1, 0.3]).unwrap(),
            crowd: if fastrand::u8(..50) == 0 {
                fastrand::usize(100..700)
            } else {
                0
            },
            skips_renewals: false,
        }
    }

    pub(super) fn is_calm(self) -> bool {
        self.fault_rate == 0.0
    }

    fn strikes(self) -> bool {
        fastrand::f64() < self.fault_rate
    }

    async fn travel(self) {
        sleep(Duration::from_millis(fastrand::u64(
            ..if self.strikes() { 3000 } else { 4 },
        )))
        .await;
    }

    /// A dropped message is a broken connection, or silence.
    async fn cross(self) -> Result<()> {
        self.travel().await;
        match self.strikes() {
            false => Ok(()),
            true if fastrand::bool() => Err(Error::unavailable("the connection broke")),
            true => std::future::pending().await,
        }
    }
}

/// One client's way to one store.
pub(super) struct Network {
    pub(super) store: MemoryStore,
    pub(super) token_base: i64,
    pub(super) referee: Arc<Referee>,
    pub(super) weather: Weather,
}

impl Network {
    /// `changes` is the lock that the request may change.
    async fn exchange<T: Send + 'static>(
        &self,
        changes: Option<&Name>,
        request: impl Fn(&MemoryStore) -> T + Clone + Send + 'static,
    ) -> Result<T> {
        let weather = self.weather;
        // In a task of its own: a request that has left arrives whether or not its caller waits.
        let deliver = || {
            let (referee, store) = (self.referee.clone(), self.store.clone());
            let (changes, request) = (changes.cloned(), request.clone());
            tokio::spawn(async move {
                weather.travel().await;
                if weather.crowd > 0 {
                    referee.wait_for_store().await;
                }
                let reply = request(&store);
                changes.inspect(|name| referee.audit(name));
                reply
            })
        };
        if weather.strikes() {
            weather.cross().await?;
        }
        let delivery = deliver();
        if weather.strikes() {
            drop(deliver());
        }
        let reply = delivery.await.unwrap();
        weather.cross().await.map(|()| reply)
    }
}

/// The memory store answers without waiting.
pub(super) fn at_once<T>(call: impl Future<Output = Result<T>>) -> T {
    call.now_or_never().unwrap().unwrap()
}

#[async_trait]
impl DistLock for Network {
    async fn acquire(&self, claim: &Claim) -> Result<Acquired> {
        let (sent, weather) = (claim.clone(), self.weather);
        Ok(
            match self
                .exchange(Some(claim.name()), move |store| {
                    at_once(store.acquire(&sent))
                })
                .await?
            {
                Acquired::Queued(mut place) => {
                    let wake = place.wake.take().unwrap();
                    Acquired::Queued(place.woken_by(async move {
                        let wake = wake.await;
                        weather.cross().await.map_or(Wake::Recheck, |()| wake)
                    }))
                }
                settled => settled,
            },
        )
    }

    async fn renew(&self, renewal: &Renewal) -> Result<Renewed> {
        if self.weather.skips_renewals {
            return Ok(Renewed::ValidFor(renewal.claim.lease()));
        }
        let sent = renewal.clone();
        self.exchange(Some(renewal.claim.name()), move |store| {
            at_once(store.renew(&sent))
        })
        .await
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        let sent = release.clone();
        self.exchange(Some(release.claim.name()), move |store| {
            at_once(store.release(&sent))
        })
        .await
    }

    fn limits(&self) -> Limits {
        self.store.limits()
    }

    fn token_base(&self) -> i64 {
        self.token_base
    }

    async fn list(&self, prefix: &str, _cursor: Option<&str>) -> Result<Page> {
        let prefix = prefix.to_owned();
        self.exchange(None, move |store| at_once(store.list(&prefix, None)))
            .await
    }

    async fn marker(&self) -> Result<Option<Marker>> {
        self.exchange(None, |store| at_once(store.marker())).await
    }

    async fn add_marker(&self, marker: Marker) -> Result<()> {
        self.exchange(None, move |store| at_once(store.add_marker(marker)))
            .await
    }
}

//! The memory store behind a bad network.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::sleep;

use super::referee::Referee;
use crate::backend::{Acquired, Claim, Release, Released, Renewal, Renewed, Wake, async_trait};
use crate::{DistLock, Error, Limits, MemoryStore, Result};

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

pub(super) struct Network {
    referee: Arc<Referee>,
    weather: Weather,
}

impl Network {
    pub(super) fn new(referee: Arc<Referee>, weather: Weather) -> Self {
        Self { referee, weather }
    }

    async fn exchange<T: Send + 'static>(
        &self,
        claim: &Claim,
        request: impl Fn(&MemoryStore) -> T + Clone + Send + 'static,
    ) -> Result<T> {
        let weather = self.weather;
        // In a task of its own: a request that has left arrives whether or not its caller waits.
        let deliver = || {
            let (referee, claim, request) = (self.referee.clone(), claim.clone(), request.clone());
            tokio::spawn(async move {
                weather.travel().await;
                if weather.crowd > 0 {
                    referee.wait_for_store().await;
                }
                let reply = request(&referee.store);
                referee.audit(claim.name());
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
                .exchange(claim, move |store| at_once(store.acquire(&sent)))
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
        self.exchange(&renewal.claim, move |store| at_once(store.renew(&sent)))
            .await
    }

    async fn release(&self, release: &Release) -> Result<Released> {
        let sent = release.clone();
        self.exchange(&release.claim, move |store| at_once(store.release(&sent)))
            .await
    }

    fn limits(&self) -> Limits {
        self.referee.store.limits()
    }
}

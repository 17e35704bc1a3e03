//! Clients behind a proxy.

use anyhow::Result;

use super::{Actor, cycle, until};
use crate::{Context, Fault, Proxy};

impl Context {
    pub(crate) async fn linked(&self) -> Result<(Actor, Proxy)> {
        let link = self.link().await?;
        Ok((self.actor_at(&link.url).await?, link.proxy))
    }

    /// Like `linked`, for a client that has already opened what it opens on first use.
    pub(crate) async fn linked_and_warm(&self) -> Result<(Actor, Proxy)> {
        let (actor, proxy) = self.linked().await?;
        let name = format!("warm-{}", proxy.addresses()[0].port());
        cycle(actor.lock(name)).await?;
        Ok((actor, proxy))
    }
}

/// Starts a fault after so many requests. The future ends once the fault has stopped something.
pub(crate) fn strike(proxy: &Proxy, requests: u64, fault: Fault) -> impl Future<Output = ()> {
    let stopped = || proxy.traffic().stopped_requests + proxy.traffic().stopped_replies;
    let before = stopped();
    proxy.apply_after(requests, fault);
    until(move || stopped() > before)
}

/// How many requests some work makes.
pub(crate) async fn requests_of<T>(
    proxy: &Proxy,
    work: impl Future<Output = Result<T>>,
) -> Result<u64> {
    let before = proxy.traffic().requests;
    let _kept = work.await?;
    Ok(proxy.traffic().requests - before)
}

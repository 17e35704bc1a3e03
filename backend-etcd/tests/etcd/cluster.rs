//! One member of three fails, while the others go on.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::Context;
use distlock_core::Client;
use distlock_testbed::Testbed;
use tokio::net::TcpListener;
use tokio::time::sleep;

use crate::kit::{until_waiters, within};

/// Longer than an election, in case the failure of a follower sets one off.
const LEASE: Duration = Duration::from_secs(8);

async fn client_of(cx: &Context, endpoints: &[SocketAddr]) -> Result<Client> {
    let hosts = Vec::from_iter(endpoints.iter().map(SocketAddr::to_string)).join(",");
    let url = format!("etcd://{hosts}?namespace={}", cx.namespace());
    cx.connect(&url).await
}

pub(crate) async fn a_silent_endpoint_is_passed_over(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let silent = TcpListener::bind("127.0.0.1:0").await?;
    let mut endpoints = testbed.endpoints().await?;
    endpoints[0] = silent.local_addr()?;

    let client = client_of(&cx, &endpoints).await?;
    let guard = client.lock("job").ttl(cx.ttl()).acquire().await?;
    sleep(2 * cx.ttl()).await;
    Ok(guard.release().await?)
}

pub(crate) async fn clients_leave_a_member_that_freezes(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    outlast(&cx, &testbed, async |member| testbed.pause(member).await).await
}

pub(crate) async fn clients_leave_a_member_that_is_cut_off(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    outlast(&cx, &testbed, async |member| testbed.isolate(member).await).await
}

/// A holder and a waiter use a follower when it fails. The one keeps its lock, and the other gets a
/// lock whose release that follower never hears of.
async fn outlast(
    cx: &Context,
    testbed: &Testbed,
    fail: impl AsyncFnOnce(usize) -> Result<()>,
) -> Result<()> {
    let mut endpoints = testbed.endpoints().await?;
    let follower = (testbed.leader(cx.namespace(), "kept").await? + 1) % endpoints.len();
    endpoints.rotate_left(follower);
    let holder = client_of(cx, &endpoints).await?;
    let waiter = client_of(cx, &endpoints).await?;
    let elsewhere = client_of(cx, &endpoints[1..]).await?;

    let kept = holder.lock("kept").ttl(LEASE).acquire().await?;
    let passed = elsewhere.lock("passed").acquire().await?;
    let waiting = tokio::spawn(waiter.lock("passed").ttl(LEASE).acquire());
    until_waiters(&elsewhere, "passed", 1).await?;

    fail(follower).await?;
    passed.release().await?;
    let (taken, ()) = tokio::join!(within(LEASE, waiting), sleep(LEASE));
    taken???.release().await?;
    assert!(elsewhere.lock("kept").try_acquire().await?.is_none());
    Ok(kept.release().await?)
}

//! What the cases share.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use distlock_conformance::Context;
pub(crate) use distlock_core::backend::with_option;
use distlock_core::backend::{Acquired, Claim, Grant};
use distlock_core::{Client, DistLock, Mode, Name};
use distlock_testbed::Testbed;
use etcd_client::{GetOptions, KeyValue};
use tokio::time::{sleep, timeout};

/// With this lease a waiter asks again only after 6 s or more, so anything sooner was a wake-up.
pub(crate) const LONG_LEASE: Duration = Duration::from_secs(30);

/// The driver, for a set-up without TLS.
pub(crate) async fn driver(testbed: &Testbed) -> Result<etcd_client::Client> {
    let endpoint = testbed.endpoints().await?[0].to_string();
    Ok(etcd_client::Client::connect([endpoint], None).await?)
}

pub(crate) fn prefix(cx: &Context, name: &str) -> String {
    format!("/{}/{name}/", cx.namespace())
}

pub(crate) async fn keys_under(testbed: &Testbed, prefix: &str) -> Result<Vec<KeyValue>> {
    let options = GetOptions::new().with_prefix();
    let mut range = driver(testbed).await?.get(prefix, Some(options)).await?;
    Ok(range.take_kvs())
}

pub(crate) fn claim(name: &str, mode: Mode, lease: Duration) -> Result<Claim> {
    Ok(Claim::new(Name::new(name)?, mode, lease, "test".into()))
}

pub(crate) async fn grant(store: &dyn DistLock, claim: &Claim) -> Result<Grant> {
    match store.acquire(claim).await? {
        Acquired::Granted(grant) => Ok(grant),
        other => bail!("{:?} should be free, but: {other:?}", claim.name()),
    }
}

pub(crate) async fn until_waiters(client: &Client, name: &str, count: usize) -> Result<()> {
    while client.status(name).await?.waiters.len() != count {
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

pub(crate) async fn within<T>(bound: Duration, event: impl Future<Output = T>) -> Result<T> {
    let ended = timeout(bound, event).await;
    ended.with_context(|| format!("waited {bound:?} in vain"))
}

/// The URL with another `user` or `user:password`, or with none.
pub(crate) fn with_login(url: &str, login: Option<&str>) -> Result<String> {
    let (_, server) = url.split_once('@').context("the URL has a login")?;
    let login = login.map(|login| format!("{login}@")).unwrap_or_default();
    Ok(format!("etcds://{login}{server}"))
}

/// Adds a user named after the case's namespace, with one right on it.
pub(crate) async fn add_user(
    cx: &Context,
    testbed: &Testbed,
    password: &str,
    right: &str,
) -> Result<()> {
    let user = cx.namespace();
    for command in [
        format!("role add {user}"),
        format!("role grant-permission --prefix {user} {right} /{user}/"),
        format!("user add {user}:{password}"),
        format!("user grant-role {user} {user}"),
    ] {
        testbed.cli(&Vec::from_iter(command.split(' '))).await?;
    }
    Ok(())
}

//! A look at the servers from outside the backend.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use distlock_conformance::Context;
use distlock_core::backend::{Acquired, Claim};
use distlock_core::{DistLock, Mode, Name, Token};
use distlock_testbed::Testbed;
use zookeeper_client::{Client, Error};

/// A lease that no case waits out.
pub(crate) const LONG: Duration = Duration::from_secs(30);

/// Well short of [`LONG`], so that a session's end cannot be what a case waited for.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);

pub(crate) async fn servers(testbed: &Testbed) -> Result<String> {
    let endpoints = testbed.endpoints().await?;
    let endpoints: Vec<_> = endpoints.iter().map(ToString::to_string).collect();
    Ok(endpoints.join(","))
}

/// The driver's own client, with no login.
pub(crate) async fn driver(testbed: &Testbed) -> Result<Client> {
    let connector = Client::connector().with_session_timeout(LONG);
    Ok(connector.connect(&servers(testbed).await?).await?)
}

/// On a set-up without a chroot.
pub(crate) fn lock_path(cx: &Context, name: &str) -> String {
    format!("/@{}/{name}", cx.namespace())
}

pub(crate) async fn children(zk: &Client, path: &str) -> Result<Vec<String>> {
    match zk.list_children(path).await {
        Err(Error::NoNode) => Ok(Vec::new()),
        children => Ok(children?),
    }
}

pub(crate) async fn until_children(zk: &Client, path: &str, count: usize) -> Result<()> {
    let poll = async {
        while children(zk, path).await?.len() != count {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    };
    let ended = tokio::time::timeout(PATIENCE, poll).await;
    ended.with_context(|| format!("{path} never came to have {count} children"))?
}

pub(crate) fn claim(name: &str, mode: Mode, lease: Duration) -> Result<Claim> {
    Ok(Claim::new(Name::new(name)?, mode, lease, "tester".into()))
}

/// The token and the validity of a claim that holds or waits.
pub(crate) async fn place(store: &dyn DistLock, claim: &Claim) -> Result<(Token, Duration)> {
    match store.acquire(claim).await? {
        Acquired::Granted(grant) => Ok((grant.token, grant.validity)),
        Acquired::Queued(place) => Ok((place.token, place.validity)),
        other => bail!("a claim that queues got {other:?}"),
    }
}

//! Servers that take no new session, and what the client says and does then.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use distlock_conformance::{Context, Fault};
use distlock_core::{Error, ErrorKind, Mode, Name};
use distlock_testbed::Testbed;
use distlock_zookeeper::ZooKeeperStore;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use zookeeper_client::Client;

use crate::support::{LONG, PATIENCE, claim, place, servers};

/// The default of `maxClientCnxns`.
const LIMIT: usize = 60;

async fn connect_error(url: &str) -> Result<Error> {
    let error = ZooKeeperStore::connect(&url.parse()?).await.err();
    let error = error.with_context(|| format!("{url} gave a session"))?;
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    Ok(error)
}

/// Takes all the connections that are left for this address.
async fn fill(testbed: &Testbed) -> Result<Vec<Client>> {
    let connector = Client::connector().with_session_timeout(LONG);
    let (connector, servers) = (connector.with_fail_eagerly(), servers(testbed).await?);
    let mut others = Vec::new();
    // The clients of the case before may still be closing.
    sleep(Duration::from_secs(1)).await;
    while let Ok(other) = connector.clone().connect(&servers).await {
        others.push(other);
        ensure!(others.len() <= LIMIT, "the server has no limit");
    }
    Ok(others)
}

pub(crate) async fn a_full_server_is_named_and_a_connected_client_carries_on(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (unused, holder) = (cx.client().await?, cx.client().await?);
    let short = cx.limits().least_lease;
    let held = holder.lock("held").ttl(short).acquire().await?;
    let _others = fill(&testbed).await?;

    // The server's close races with each step of a dial, so one try would not show every outcome.
    for _ in 0..50 {
        let error = connect_error(cx.url()).await?;
        assert!(error.is_server_full(), "{error}");
        assert!(error.to_string().contains("maxClientCnxns"), "{error}");
    }

    // Each of these would open a session if there were room.
    let longer = holder.lock("longer").ttl(LONG).acquire().await?;
    assert!(longer.valid_for() <= short);
    assert_eq!(holder.status("held").await?.holders.len(), 1);
    assert!(unused.lock("held").try_acquire().await?.is_none());
    let shorter = unused.lock("shorter").ttl(short).acquire().await?;
    for guard in [held, longer, shorter] {
        guard.release().await?;
    }
    Ok(())
}

pub(crate) async fn a_waiter_has_one_connection(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let (link, holder) = (cx.link().await?, cx.store().await?);
    place(&*holder, &claim("job", Mode::Exclusive, LONG)?).await?;
    let waiter = cx.open(&link.url).await?;
    place(&*waiter, &claim("job", Mode::Exclusive, LONG / 2)?).await?;
    waiter.inspect(&Name::new("job")?).await?;
    let one_is_left = async {
        while link.proxy.traffic().open_connections != 1 {
            sleep(Duration::from_millis(20)).await;
        }
    };
    Ok(timeout(PATIENCE, one_is_left).await?)
}

pub(crate) async fn a_ping_reaches_the_server(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let (link, name) = (cx.link().await?, Name::new("job")?);
    let store = cx.open(&link.url).await?;
    store.ping(&name).await?;
    place(&*store, &claim("job", Mode::Exclusive, LONG)?).await?;
    store.ping(&name).await?;
    link.proxy.apply(Fault::Cut);
    assert!(store.ping(&name).await.is_err());
    Ok(())
}

pub(crate) async fn other_failures_are_not_taken_for_a_full_server(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let link = cx.link().await?;
    link.proxy.apply(Fault::Cut);
    // As a TLS port treats plain text.
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let other_protocol = format!("zookeeper://{}", listener.local_addr()?);
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            _ = stream.read_u8().await;
        }
    });
    for (url, cause) in [
        (&link.url, "nothing listens there"),
        (&other_protocol, "does not answer as ZooKeeper"),
    ] {
        let error = connect_error(url).await?;
        let message = error.to_string();
        assert!(message.contains("ZooKeeper at 127.0.0.1:"), "{message}");
        assert!(
            message.contains(cause) && !error.is_server_full(),
            "{message}"
        );
    }
    Ok(())
}

pub(crate) async fn a_lost_quorum_is_named(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let leader = testbed.leader(cx.namespace(), "job").await?;
    testbed.kill(leader).await?;
    testbed.kill((leader + 1) % 3).await?;
    let error = connect_error(cx.url()).await?;
    assert!(error.to_string().contains("no quorum"), "{error}");
    assert!(!error.is_server_full());
    Ok(())
}

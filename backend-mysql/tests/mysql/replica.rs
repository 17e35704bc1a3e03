//! A primary and its replica.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use distlock_conformance::{Context, Target};
use distlock_core::{DistLock, ErrorKind};
use distlock_testbed::Testbed;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use url::Url;

use crate::{await_sql, connect, refusal, sql};

const REPLICA: usize = 1;

pub(crate) fn cases(target: Target<Testbed>) -> Target<Testbed> {
    // One case, because a promotion cannot be undone.
    target.disturbing_case(
        "replica::it_grants_only_once_promoted",
        it_grants_only_once_promoted,
    )
}

async fn on_replica(testbed: &Testbed, statements: &str) -> Result<String> {
    let output = testbed.cli_on(REPLICA, &["-e", statements]).await?;
    Ok(output.trim().to_owned())
}

async fn catch_up(testbed: &Testbed) -> Result<()> {
    let written = sql(testbed, "SELECT @@gtid_executed").await?;
    let has_it = format!("SELECT GTID_SUBSET('{written}', @@gtid_executed)");
    await_sql(testbed, REPLICA, &has_it, "1").await
}

/// The URL at this port, for an account that may write even to a read-only server.
fn as_admin(cx: &Context, port: u16) -> Result<String> {
    let mut url = Url::parse(cx.url())?;
    ensure!(url.set_username("admin").is_ok() && url.set_password(Some("pw")).is_ok());
    ensure!(url.set_port(Some(port)).is_ok());
    Ok(url.into())
}

/// Like a host name that is moved: new connections go to `server`, and old ones stay where they are.
async fn forward(listener: TcpListener, server: Arc<Mutex<SocketAddr>>) -> Result<()> {
    loop {
        let (mut client, _) = listener.accept().await?;
        let server = *server.lock();
        tokio::spawn(async move {
            let mut server = TcpStream::connect(server).await?;
            client.set_nodelay(true)?;
            tokio::io::copy_bidirectional(&mut client, &mut server).await
        });
    }
}

async fn is_warned_of(url: &str, risk: &str) -> Result<()> {
    let warnings = connect(url).await?.warnings().await?;
    ensure!(
        matches!(&warnings[..], [only] if only.contains(risk)),
        "{warnings:?}"
    );
    Ok(())
}

async fn it_grants_only_once_promoted(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let admin = "CREATE USER admin IDENTIFIED BY 'pw'; GRANT ALL ON *.* TO admin";
    sql(&testbed, admin).await?;
    let primary = testbed.endpoints().await?[0];
    let port = on_replica(&testbed, "SELECT @@port").await?.parse()?;
    let replica_url = as_admin(&cx, port)?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let moving_url = as_admin(&cx, listener.local_addr()?.port())?;
    let server = Arc::new(Mutex::new(primary));
    tokio::spawn(forward(listener, server.clone()));

    let (holder, lease) = (cx.connect(&moving_url).await?, Duration::from_secs(60));
    let replicated = holder.lock("x").ttl(lease).acquire().await?;
    catch_up(&testbed).await?;
    let error = refusal(&replica_url).await?;
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("read_only"), "{error}");
    is_warned_of(&moving_url, "has replicas").await?;
    on_replica(&testbed, "SET GLOBAL read_only = 0").await?;
    is_warned_of(&replica_url, "replica without read_only").await?;

    on_replica(&testbed, "STOP REPLICA; RESET REPLICA ALL").await?;
    let unreplicated = holder.lock("y").ttl(lease).acquire().await?;
    sql(&testbed, "SET GLOBAL read_only = 1").await?;
    server.lock().set_port(port);

    replicated.renew().await?;
    let next = cx.connect(&moving_url).await?;
    assert!(next.lock("x").try_acquire().await?.is_none());
    let again = next.lock("y").try_acquire().await?;
    assert!(again.context("the replica did not lag")?.token() > unreplicated.token());
    let error = unreplicated.renew().await.expect_err("it was not told");
    assert_eq!(error.kind(), ErrorKind::Lost);
    Ok(replicated.release().await?)
}

//! URLs, logins and the other way to connect.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use distlock_conformance::Context;
use distlock_core::backend::Scope;
use distlock_core::{Client, ErrorKind};
use distlock_testbed::Testbed;
use distlock_zookeeper::ZooKeeperStore;
use zookeeper_client::{Acls, Error};

use crate::support::{driver, servers};

pub(crate) fn bad_urls_are_refused() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    for (url, complaint) in [
        ("zookeeper+tls://127.0.0.1:1", "starts with zookeeper://"),
        ("zookeeper:///locks", "lacks a host"),
        (
            "zookeeper://127.0.0.1:1/app,127.0.0.1:2/app",
            "host1,host2/path",
        ),
        ("zookeeper://127.0.0.1:0", "invalid address"),
        ("zookeeper://127.0.0.1:1/a//b", "cannot be the chroot"),
        ("zookeeper://127.0.0.1:1/a%00b", "cannot be the chroot"),
        ("zookeeper://me@127.0.0.1:1", "a user and a password"),
        ("zookeeper://:hunter2@127.0.0.1:1", "a user and a password"),
        ("zookeeper://127.0.0.1:1?acl=creator", "needs a login"),
        (
            "zookeeper://me:hunter2@127.0.0.1:1?acl=mine",
            "open or creator",
        ),
        (
            "zookeeper://me:hunter2@127.0.0.1:1?timeout=1",
            "namespace, token_base, acl, password_file",
        ),
        (
            "zookeeper://127.0.0.1:1/zookeeper/locks",
            "belongs to the servers",
        ),
    ] {
        let connected = runtime.block_on(async { ZooKeeperStore::connect(&url.parse()?).await });
        let error = connected
            .err()
            .with_context(|| format!("{url} was accepted"))?;
        assert_eq!(error.kind(), ErrorKind::Invalid, "{url}: {error}");
        assert!(format!("{error:#}").contains(complaint), "{url}: {error:#}");
        assert!(!format!("{error:?}").contains("hunter2"));
        let lazy = url
            .parse()
            .and_then(|url| ZooKeeperStore::connect_lazy(&url));
        assert!(lazy.is_err(), "{url}");
    }
    for cluster in [
        "127.0.0.1:1/app,127.0.0.1:2/app",
        "127.0.0.1:1/app,127.0.0.1/app",
    ] {
        let (connector, acls) = (zookeeper_client::Client::connector(), Acls::anyone_all());
        let store = ZooKeeperStore::from_connector(connector, cluster, acls, Scope::default());
        let error = runtime.block_on(store).unwrap_err();
        assert!(error.to_string().contains("chroot comes once"), "{error}");
    }
    Ok(())
}

pub(crate) async fn a_chroot_can_have_a_comma(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (servers, root) = (servers(&testbed).await?, cx.namespace());
    let client = cx
        .connect(&format!("zookeeper://{servers}/{root}%2Cb:2181/app"))
        .await?;
    let _guard = client.lock("job").acquire().await?;
    let path = format!("/{root},b:2181/app/job");
    assert_eq!(driver(&testbed).await?.list_children(&path).await?.len(), 1);
    Ok(())
}

pub(crate) async fn a_connector_can_replace_the_url(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let location = format!("{}/{}/locks", servers(&testbed).await?, cx.namespace());
    let by_url = cx
        .connect(&format!("zookeeper://{location}?namespace=shop"))
        .await?;
    let _guard = by_url.lock("job").acquire().await?;
    for cluster in [format!("tcp://{location}"), location] {
        let connector = zookeeper_client::Client::connector();
        let scope = Scope::default().with_namespace("shop")?;
        let store = ZooKeeperStore::from_connector(connector, &cluster, Acls::anyone_all(), scope);
        let client = Client::new(store.await?)?;
        assert!(client.lock("job").try_acquire().await?.is_none());
    }
    Ok(())
}

pub(crate) async fn a_login_keeps_its_nodes_to_itself(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let stranger = driver(&testbed).await?;
    let path = |name| format!("/locks/@{}/{name}", cx.namespace());
    let _private = cx.client().await?.lock("private").acquire().await?;
    assert_eq!(
        stranger.list_children(&path("private")).await,
        Err(Error::NoAuth)
    );

    // With no chroot, any password connects. Only the namespace's node refuses it.
    let open_root = format!(
        "zookeeper://{}/?namespace={}",
        servers(&testbed).await?,
        cx.namespace()
    );
    let login = |password| open_root.replace("://", &format!("://me:{password}@"));
    let (owner, other) = (
        cx.connect(&login("a")).await?,
        cx.connect(&login("b")).await?,
    );
    let _owned = owner.lock("private").acquire().await?;
    owner.health().await?;
    assert_eq!(
        other.health().await.map_err(|it| it.kind()),
        Err(ErrorKind::Denied)
    );

    let sharing = cx.connect(&format!("{}&acl=open", cx.url())).await?;
    let _open = sharing.lock("open").acquire().await?;
    assert_eq!(stranger.list_children(&path("open")).await?.len(), 1);
    Ok(())
}

pub(crate) async fn one_address_for_an_ensemble_is_warned_of(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    assert_eq!(cx.client().await?.warnings().await?, [""; 0]);
    let url = format!("zookeeper://{}", testbed.endpoints().await?[0]);
    let warnings = cx.connect(&url).await?.warnings().await?;
    assert!(warnings.concat().contains("one address"), "{warnings:?}");
    Ok(())
}

pub(crate) async fn a_server_is_reached_by_its_name(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let by_name = cx
        .connect(&cx.url().replace("127.0.0.1", "localhost"))
        .await?;
    let _guard = by_name.lock("job").acquire().await?;
    assert!(
        cx.client()
            .await?
            .lock("job")
            .try_acquire()
            .await?
            .is_none()
    );
    assert_eq!(by_name.warnings().await?, [""; 0]);
    Ok(())
}

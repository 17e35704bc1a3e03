//! A holder with a short lease, while its digest password is changed.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use distlock_conformance::{Context, Fault, Proxy};
use distlock_core::backend::{Credentials, StoreUrl};
use distlock_core::{Client, ErrorKind, Guard};
use distlock_testbed::Testbed;
use distlock_zookeeper::ZooKeeperStore;
use futures_util::future::try_join_all;
use tempfile::TempDir;
use tokio::time::sleep;
use zookeeper_client::{Acl, Acls, CreateMode, Error};

use crate::support::{LONG, children, servers};

const LEASE: Duration = Duration::from_secs(3);
const OLD: &str = "old-secret";
const NEW: &str = "new-secret";

/// Where the operator puts the new password in place of the old.
#[derive(Clone, Copy, Debug)]
enum AclChange {
    Chroot,
    EveryNode,
}

/// A chroot that belongs to the old password, and a file with that password in it.
struct Rotation {
    chroot: String,
    proxy: Proxy,
    /// Knows both passwords.
    operator: zookeeper_client::Client,
    new_acl: Vec<Acl>,
    folder: TempDir,
}

impl Rotation {
    async fn new(chroot: String, testbed: &Testbed) -> Result<Self> {
        let connector = zookeeper_client::Client::connector().with_session_timeout(LONG);
        let operator = connector.connect(&servers(testbed).await?).await?;
        let private = CreateMode::Persistent.with_acls(Acls::creator_all());
        operator
            .auth("digest", format!("app:{OLD}").as_bytes())
            .await?;
        operator.create(&chroot, b"", &private).await?;
        let (old_acl, _) = operator.get_acl(&chroot).await?;

        // The server works out the new password's digest, for a node made with both.
        let sample = format!("{chroot}-sample");
        operator
            .auth("digest", format!("app:{NEW}").as_bytes())
            .await?;
        operator.create(&sample, b"", &private).await?;
        let (mut new_acl, _) = operator.get_acl(&sample).await?;
        new_acl.retain(|entry| !old_acl.contains(entry));

        let rotation = Self {
            chroot,
            proxy: Proxy::open(&testbed.endpoints().await?)?,
            operator,
            new_acl,
            folder: TempDir::new()?,
        };
        std::fs::write(rotation.file(), format!("{OLD}\n"))?;
        Ok(rotation)
    }

    fn file(&self) -> PathBuf {
        self.folder.path().join("password")
    }

    fn url(&self, login: &str) -> String {
        let server = self.proxy.addresses()[0];
        format!("zookeeper://{login}{server}{}", self.chroot)
    }

    fn url_with_file(&self) -> String {
        format!(
            "{}?password_file={}",
            self.url("app@"),
            self.file().display()
        )
    }

    async fn rotate(&self, change: AclChange) -> Result<()> {
        std::fs::write(self.file(), format!("{NEW}\n"))?;
        let mut paths = vec![self.chroot.clone()];
        while let Some(path) = paths.pop() {
            self.operator.set_acl(&path, &self.new_acl, None).await?;
            if matches!(change, AclChange::EveryNode) {
                let below = children(&self.operator, &path).await?;
                paths.extend(below.iter().map(|child| format!("{path}/{child}")));
            }
        }
        Ok(())
    }

    /// The guard stays valid and is released, and from then on only the new password gets in.
    async fn expect_survival(&self, cx: &Context, guard: Guard) -> Result<()> {
        sleep(LEASE + cx.slack()).await;
        guard.check()?;
        guard.release().await?;
        let lock = format!("{}/job", self.chroot);
        assert_eq!(children(&self.operator, &lock).await?, [""; 0]);

        let newcomer = cx.connect(&self.url_with_file()).await?;
        newcomer.lock("other").acquire().await?.release().await?;
        let stale = StoreUrl::parse(&self.url(&format!("app:{OLD}@")))?;
        let error = ZooKeeperStore::connect(&stale).await.err();
        let error = error.context("the old password still works")?;
        assert_eq!(error.kind(), ErrorKind::Denied);
        let source = std::error::Error::source(&error);
        assert_eq!(
            source.and_then(|it| it.downcast_ref()),
            Some(&Error::NoAuth)
        );
        assert!(!format!("{error:#} {error:?}").contains("secret"));
        Ok(())
    }
}

pub(crate) async fn a_holder_keeps_its_nodes_without_the_new_password(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let rotation = Rotation::new(format!("/{}", cx.namespace()), &testbed).await?;
    let client = cx.connect(&rotation.url(&format!("app:{OLD}@"))).await?;
    let guard = client.lock("job").ttl(LEASE).acquire().await?;
    rotation.rotate(AclChange::Chroot).await?;
    rotation.expect_survival(&cx, guard).await
}

pub(crate) async fn a_denied_holder_reads_its_file_again(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let rotation = Rotation::new(format!("/{}", cx.namespace()), &testbed).await?;
    let client = cx.connect(&rotation.url_with_file()).await?;
    let guard = client.lock("job").ttl(LEASE).acquire().await?;
    rotation.rotate(AclChange::EveryNode).await?;
    rotation.expect_survival(&cx, guard).await
}

pub(crate) async fn a_holder_logs_in_again_from_its_file(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    survives_closed_connections(&cx, &testbed, |rotation| {
        Ok(StoreUrl::parse(&rotation.url_with_file())?)
    })
    .await
}

pub(crate) async fn a_holder_logs_in_again_from_its_callback(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let server = testbed.endpoints().await?[0];
    survives_closed_connections(&cx, &testbed, |rotation| {
        let file = rotation.file();
        let callback = move || {
            let file = file.clone();
            async move {
                // A real one would ask a service, which needs a runtime with I/O.
                tokio::net::TcpStream::connect(server).await?;
                let password = std::fs::read_to_string(file)?;
                std::io::Result::Ok(Credentials::new(password.trim()).with_user("app"))
            }
        };
        Ok(StoreUrl::parse(&rotation.url(""))?.with_credentials(callback))
    })
    .await
}

/// After one change the holder's nodes need the old password, and after the other the new.
async fn survives_closed_connections(
    cx: &Context,
    testbed: &Testbed,
    url: impl Fn(&Rotation) -> Result<StoreUrl>,
) -> Result<()> {
    let survives = async |change| {
        let rotation = Rotation::new(format!("/{}{change:?}", cx.namespace()), testbed).await?;
        let store = ZooKeeperStore::connect(&url(&rotation)?).await?;
        assert!(!format!("{store:?}").contains("secret"));
        let client = Client::new(store)?;
        let guard = client.lock("job").ttl(LEASE).acquire().await?;
        rotation.rotate(change).await?;
        rotation.proxy.apply(Fault::CloseExisting);
        rotation.expect_survival(cx, guard).await?;
        anyhow::Ok(client.lock("later").acquire().await?.release().await?)
    };
    let changes = [AclChange::Chroot, AclChange::EveryNode];
    try_join_all(changes.map(survives)).await.map(drop)
}

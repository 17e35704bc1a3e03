//! Passwords and certificates that change under a running client.

use std::convert::Infallible;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use distlock_conformance::{Context, Fault, Link};
use distlock_core::backend::{Credentials, StoreUrl};
use distlock_core::{Client, ErrorKind, Name};
use distlock_etcd::EtcdStore;
use distlock_testbed::Testbed;
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::time::sleep;

use crate::kit::{add_user, until_waiters, with_login, with_option, within};

const LEASE: Duration = Duration::from_secs(3);
const OLD: &str = "old-secret";
const NEW: &str = "new-secret";

async fn change_password(cx: &Context, testbed: &Testbed) -> Result<()> {
    let url = StoreUrl::parse(cx.url())?;
    let folder = certificate_folder(&url)?;
    let read = |name| fs::read(folder.join(name));
    let tls = etcd_client::TlsOptions::new()
        .ca_certificate(etcd_client::Certificate::from_pem(read("authority.pem")?))
        .identity(etcd_client::Identity::from_pem(
            read("root.pem")?,
            read("root.key")?,
        ));
    let options = etcd_client::ConnectOptions::new().with_tls(tls);
    let endpoint = testbed.endpoints().await?[0].to_string();
    let mut root = etcd_client::Client::connect([endpoint], Some(options)).await?;
    root.user_change_password(cx.namespace(), NEW).await?;
    Ok(())
}

/// Where the testbed keeps the files of the authority, the server, the client and `root`.
fn certificate_folder(url: &StoreUrl) -> Result<PathBuf> {
    let authority = url.option::<PathBuf>("tls_ca")?.context("no tls_ca")?;
    Ok(authority.parent().context("no folder")?.to_owned())
}

/// A hold and a wait from before `rotate` outlast it, and a wait that begins after it is woken too.
async fn outlasts(
    cx: &Context,
    client: &Client,
    other: &Client,
    rotate: impl Future<Output = Result<()>>,
) -> Result<()> {
    let blocking = other.lock_all(["early", "late"]).acquire().await?;
    let early = tokio::spawn(client.lock("early").acquire());
    until_waiters(other, "early", 1).await?;
    let place = other.status("early").await?.waiters[0].token;
    let guard = client.lock("held").ttl(LEASE).acquire().await?;

    rotate.await?;
    let late = tokio::spawn(client.lock("late").acquire());
    sleep(LEASE + Duration::from_secs(2)).await;
    assert!(guard.is_held());
    assert!(other.lock("held").try_acquire().await?.is_none());

    blocking.release().await?;
    let (early, late) = within(cx.slack(), async { tokio::try_join!(early, late) }).await??;
    assert_eq!(Some(early?.token()), place);
    assert!(late?.is_held());
    Ok(guard.release().await?)
}

pub(crate) async fn a_password_file_is_read_when_the_login_ends(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    with_password_file(&cx, &testbed, |_| {}).await
}

pub(crate) async fn a_password_file_is_read_when_connections_close(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    with_password_file(&cx, &testbed, |link| link.proxy.apply(Fault::CloseExisting)).await
}

async fn with_password_file(cx: &Context, testbed: &Testbed, then: fn(&Link)) -> Result<()> {
    add_user(cx, testbed, OLD, "readwrite").await?;
    let (link, file) = (cx.link().await?, NamedTempFile::new()?);
    fs::write(&file, format!("{OLD}\n"))?;
    let url = with_login(&link.url, Some(cx.namespace()))?;
    let url = with_option(&url, "password_file", file.path().to_str());
    let rotate = async {
        fs::write(&file, format!("{NEW}\n"))?;
        change_password(cx, testbed).await?;
        then(&link);
        Ok(())
    };
    outlasts(cx, &cx.connect(&url).await?, &cx.client().await?, rotate).await
}

pub(crate) async fn a_callback_gives_the_new_password(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    add_user(&cx, &testbed, OLD, "readwrite").await?;
    let (link, password) = (cx.link().await?, Arc::new(Mutex::new(OLD)));
    let (user, latest) = (cx.namespace().to_owned(), password.clone());
    let url = StoreUrl::parse(&with_login(&link.url, None)?)?.with_credentials(move || {
        let credentials = Credentials::new(*latest.lock()).with_user(&user);
        async { Ok::<_, Infallible>(credentials) }
    });
    let client = Client::new(EtcdStore::connect(&url).await?)?;
    let rotate = async {
        *password.lock() = NEW;
        change_password(&cx, &testbed).await?;
        link.proxy.apply(Fault::CloseExisting);
        Ok(())
    };
    outlasts(&cx, &client, &cx.client().await?, rotate).await
}

/// etcd ends a user's logins when its password changes, also on connections that stay open.
pub(crate) async fn a_password_in_the_url_is_denied_once_it_changes(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    add_user(&cx, &testbed, OLD, "readwrite").await?;
    let url = with_login(cx.url(), Some(&format!("{}:{OLD}", cx.namespace())))?;
    let client = cx.connect(&url).await?;
    let guard = client.lock("job").ttl(LEASE).acquire().await?;
    change_password(&cx, &testbed).await?;

    let error = client.lock("other").acquire().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
    assert!(error.to_string().contains("password_file"), "{error}");
    assert!(!format!("{error:#} {error:?} {client:?}").contains(OLD));
    // Just after a change, etcd now and then still takes the old password. A later change ends
    // such a login.
    sleep(Duration::from_millis(500)).await;
    change_password(&cx, &testbed).await?;
    let next = cx.client().await?.lock("job").wait(4 * LEASE + cx.slack());
    let _next = next.acquire().await?;
    assert!(!guard.is_held());
    Ok(())
}

pub(crate) async fn an_ended_login_is_renewed_without_a_new_connection(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let link = cx.link().await?;
    let rotate = async {
        link.proxy.apply(Fault::Refuse);
        testbed.cli(&["role", "add", cx.namespace()]).await?;
        Ok(())
    };
    let client = cx.connect(&link.url).await?;
    outlasts(&cx, &client, &cx.client().await?, rotate).await
}

/// With no user in the URL, the user is the certificate's common name.
pub(crate) async fn a_new_client_certificate_is_tried_before_a_denial(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let folder = certificate_folder(&cx.url().parse()?)?;
    let (cert, key) = (NamedTempFile::new()?, NamedTempFile::new()?);
    let install = |user: &str| {
        fs::copy(folder.join(format!("{user}.pem")), &cert)?;
        fs::copy(folder.join(format!("{user}.key")), &key)
    };
    let url = with_option(
        &with_login(cx.url(), None)?,
        "tls_cert",
        cert.path().to_str(),
    );
    install("client")?;
    let url = with_option(&url, "tls_key", key.path().to_str());
    let (store, name) = (cx.open(&url).await?, Name::new("job")?);
    let error = store.inspect(&name).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied, "{error}");

    install("root")?;
    assert!(store.inspect(&name).await?.is_free());
    Ok(())
}

/// A self-signed certificate for one name, in place of the server's until this is dropped. etcd
/// reads its files at each handshake.
struct ServerCertificate {
    pem: String,
    replaced: [(PathBuf, Vec<u8>); 2],
}

impl ServerCertificate {
    fn install(folder: &Path, name: &str) -> Result<Self> {
        let issued = rcgen::generate_simple_self_signed([name.to_owned()])?;
        let replace = |file: &str, text: String| {
            let (path, old) = (folder.join(file), fs::read(folder.join(file))?);
            fs::write(&path, text).map(|()| (path, old))
        };
        Ok(Self {
            pem: issued.cert.pem(),
            replaced: [
                replace("server.pem", issued.cert.pem())?,
                replace("server.key", issued.signing_key.serialize_pem())?,
            ],
        })
    }
}

impl Drop for ServerCertificate {
    fn drop(&mut self) {
        for (path, old) in &self.replaced {
            fs::write(path, old).expect("the file could be written before");
        }
    }
}

pub(crate) async fn a_new_authority_is_read_at_the_next_connection(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let folder = certificate_folder(&cx.url().parse()?)?;
    let (link, authority) = (cx.link().await?, NamedTempFile::new()?);
    fs::copy(folder.join("authority.pem"), &authority)?;
    let url = with_option(&link.url, "tls_ca", authority.path().to_str());
    let (client, other) = (cx.connect(&url).await?, cx.client().await?);
    let mut installed = None;
    let rotate = async {
        let certificate = installed.insert(ServerCertificate::install(&folder, "127.0.0.1")?);
        fs::write(&authority, &certificate.pem)?;
        link.proxy.apply(Fault::CloseExisting);
        Ok(())
    };
    outlasts(&cx, &client, &other, rotate).await
}

pub(crate) async fn the_certificate_need_name_no_address(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let folder = certificate_folder(&cx.url().parse()?)?;
    let certificate = ServerCertificate::install(&folder, "localhost")?;
    let authority = NamedTempFile::new()?;
    fs::write(&authority, &certificate.pem)?;
    let by_address = with_option(cx.url(), "tls_ca", authority.path().to_str());
    let with_name = |name| with_option(&by_address, "tls_server_name", Some(name));

    for url in [by_address.clone(), with_name("other.test")] {
        let error = EtcdStore::connect(&url.parse()?).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
        assert!(error.to_string().contains("tls_server_name"), "{error}");
    }
    let by_name = by_address.replace("127.0.0.1", "localhost");
    for url in [with_name("localhost"), by_name] {
        let guard = cx.connect(&url).await?.lock("job").acquire().await?;
        guard.release().await?;
    }
    Ok(())
}

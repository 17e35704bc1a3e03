//! Ways to make a store, right and wrong.

use std::net::TcpListener;
use std::sync::Arc;

use anyhow::Result;
use distlock_conformance::Context;
use distlock_core::backend::Scope;
use distlock_core::{Client, Error, ErrorKind};
use distlock_etcd::EtcdStore;
use distlock_testbed::Testbed;
use etcd_client::ConnectOptions;
use tokio::runtime::Builder;

/// `url` has `HOST` for a loopback port where nothing listens, and `secret` for any password.
fn failure_of(url: &str) -> Result<Error> {
    let closed = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let url = url.replace("HOST", &closed.to_string()).parse()?;
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let error = runtime.block_on(EtcdStore::connect(&url)).unwrap_err();
    assert!(!format!("{error} {error:?}").contains("secret"));
    let is_bad_url = error.kind() == ErrorKind::Invalid;
    assert_eq!(
        EtcdStore::connect_lazy(&url).is_err(),
        is_bad_url,
        "{error}"
    );
    Ok(error)
}

pub(crate) fn mistakes_are_named() -> Result<()> {
    let not_pem = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    for (url, complaint) in [
        ("redis://u:secret@HOST", "etcd:// or etcds://"),
        ("etcd://u:secret@HOST?pool=1", "key_prefix"),
        ("etcd://u:secret@HOST/path", "no path"),
        ("etcd://u:secret@HOST,", "host"),
        ("etcd://u@HOST", "a user and a password"),
        ("etcd://:secret@HOST", "a user and a password"),
        ("etcd://u@HOST?password_file=no-such", "no-such"),
        ("etcd://u:secret@HOST?tls_server_name=a", "etcds://"),
        ("etcd://u:secret@HOST?tls_ca=ca.pem", "etcds://"),
        ("etcds://u:secret@HOST?tls_ca=no-such.pem", "no-such.pem"),
        (&format!("etcds://HOST?tls_key={not_pem}"), "go together"),
        (&format!("etcds://HOST?tls_ca={not_pem}"), "PEM"),
        (
            &format!("etcds://HOST?tls_cert={not_pem}&tls_key={not_pem}"),
            "PEM",
        ),
    ] {
        let error = failure_of(url)?;
        assert_eq!(error.kind(), ErrorKind::Invalid, "{url}: {error}");
        assert!(error.to_string().contains(complaint), "{url}: {error}");
    }
    Ok(())
}

pub(crate) fn a_closed_port_is_unavailable() -> Result<()> {
    let error = failure_of("etcd://u:secret@HOST,HOST")?;
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    assert!(error.to_string().contains("nothing listens"), "{error}");
    Ok(())
}

pub(crate) async fn a_server_without_tls_or_logins_says_so(
    _: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let server = testbed.endpoints().await?[0];
    for (url, remedy) in [
        (format!("etcds://{server}"), "use etcd://"),
        (format!("etcd://u:secret@{server}"), "remove the user"),
    ] {
        let error = EtcdStore::connect(&url.parse()?).await.unwrap_err();
        assert!(error.to_string().contains(remedy), "{url}: {error:#}");
    }
    Ok(())
}

pub(crate) async fn the_drivers_options_make_a_store(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let endpoint = format!("http://{}", testbed.endpoints().await?[0]);
    let scope = Scope::default().with_namespace(cx.namespace())?;
    let store = EtcdStore::with_options([endpoint], ConnectOptions::new(), scope).await?;
    let guard = Client::new(store)?.lock("job").acquire().await?;
    assert!(
        cx.client()
            .await?
            .lock("job")
            .try_acquire()
            .await?
            .is_none()
    );
    Ok(guard.release().await?)
}

//! TLS, rights, and logins that expire.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::Context;
use distlock_core::backend::StoreUrl;
use distlock_core::{ErrorKind, Name};
use distlock_etcd::EtcdStore;
use distlock_testbed::Testbed;
use tokio::time::sleep;

use crate::kit::{add_user, until_waiters, with_login, with_option, within};

/// How long the set-up's logins last.
const LOGIN_TTL: Duration = Duration::from_secs(3);

pub(crate) async fn an_unknown_authority_is_refused(cx: Context, _: Arc<Testbed>) -> Result<()> {
    // The client's own certificate has signed nothing.
    let stranger = StoreUrl::parse(cx.url())?.option::<String>("tls_cert")?;
    let url = with_option(cx.url(), "tls_ca", stranger.as_deref());
    let error = EtcdStore::connect(&url.parse()?).await.unwrap_err();
    assert!(error.to_string().contains("tls_ca"), "{error}");
    assert_eq!(error.kind(), ErrorKind::Denied);

    let system_roots = with_option(cx.url(), "tls_ca", None);
    assert!(EtcdStore::connect(&system_roots.parse()?).await.is_err());
    Ok(())
}

pub(crate) async fn a_client_certificate_is_needed(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let url = with_option(&with_option(cx.url(), "tls_cert", None), "tls_key", None);
    let error = EtcdStore::connect(&url.parse()?).await.unwrap_err();
    // In TLS 1.3 the refusal follows the handshake, and the driver may see the connection close first.
    let expected = match format!("{error:#}").contains("received fatal alert") {
        true => ErrorKind::Denied,
        false => ErrorKind::Unavailable,
    };
    assert_eq!(error.kind(), expected, "{error:#}");
    assert!(error.to_string().contains("tls_cert"), "{error:#}");
    Ok(())
}

pub(crate) async fn a_url_without_tls_is_told_to_use_it(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let server = testbed.endpoints().await?[0];
    for login in [String::new(), format!("{}:any@", cx.namespace())] {
        let url = format!("etcd://{login}{server}").parse()?;
        let error = EtcdStore::connect(&url).await.unwrap_err();
        assert!(error.to_string().contains("use etcds://"), "{error:#}");
    }
    Ok(())
}

pub(crate) async fn a_key_of_another_certificate_is_invalid(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let url = cx.url().replace("client.key", "root.key");
    let error = EtcdStore::connect(&url.parse()?).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error:#}");
    assert!(error.to_string().contains("tls_key"), "{error:#}");
    Ok(())
}

pub(crate) async fn an_account_that_may_only_read_gets_no_lock(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    add_user(&cx, &testbed, "reader", "read").await?;
    let login = format!("{}:reader", cx.namespace());
    let reader = cx.connect(&with_login(cx.url(), Some(&login))?).await?;

    let error = reader.lock("job").acquire().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
    assert!(error.to_string().contains("readwrite"), "{error}");
    assert!(reader.status("job").await?.is_free());
    Ok(())
}

pub(crate) async fn watches_are_added_after_the_login_has_expired(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let (holder, client) = (cx.client().await?, cx.client().await?);
    let held = holder.lock_all(["early", "late"]).acquire().await?;
    let early = tokio::spawn(client.lock("early").acquire());
    until_waiters(&holder, "early", 1).await?;

    sleep(LOGIN_TTL + Duration::from_secs(1)).await;
    let late = tokio::spawn(client.lock("late").acquire());
    until_waiters(&holder, "late", 1).await?;

    held.release().await?;
    let (early, late) = within(cx.slack(), async { tokio::try_join!(early, late) }).await??;
    assert!(early?.is_held() && late?.is_held());
    Ok(())
}

pub(crate) async fn a_change_of_accounts_is_no_outage(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let store = cx.store().await?;
    testbed.cli(&["role", "add", cx.namespace()]).await?;
    assert!(store.inspect(&Name::new("job")?).await?.is_free());
    Ok(())
}

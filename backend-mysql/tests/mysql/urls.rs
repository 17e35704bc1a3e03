//! URLs, and what their TLS options verify.

use std::sync::Arc;

use anyhow::Result;
use distlock_conformance::{Context, Target};
use distlock_core::{DistLock, ErrorKind};
use distlock_testbed::Testbed;
use url::Url;

use crate::{connect, refusal};

pub(crate) fn bad_ones_name_the_cause() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    for (rest, cause) in [
        ("/db?pool=2", "pool_size"),
        ("/db?pool_size=0", "pool_size"),
        ("/db?ssl-mode=always", "the driver refuses"),
        ("/db?ssl-mode=VERIFY_CA&ssl-verify=false", "contradicts"),
        ("/db?ssl-ca=/no/such/file", "ssl-ca"),
        ("/db?password_file=/no/such/file", "keep one"),
        ("/db?tls_server_name=db:3306", "no port"),
        ("/db?tls_server_name=a&tls-sni-servername=b", "keep one"),
        ("/a,b", "%2C"),
        (",127.0.0.1:2/db", "one server"),
    ] {
        let error = runtime.block_on(refusal(&format!("mysql://app:s3cret@127.0.0.1:1{rest}")))?;
        assert_eq!(error.kind(), ErrorKind::Invalid, "{rest}");
        assert!(error.to_string().contains(cause), "{rest}: {error}");
        assert!(!format!("{error:?}").contains("s3cret"), "{error:?}");
    }
    Ok(())
}

pub(crate) fn tls_cases(target: Target<Testbed>) -> Target<Testbed> {
    target
        .case(
            "urls::the_server_is_verified_by_default",
            the_server_is_verified_by_default,
        )
        .case(
            "urls::a_missing_client_certificate_is_denied",
            a_missing_client_certificate_is_denied,
        )
}

fn edited(url: &str, without: &[&str], with: &str) -> Result<String> {
    let (given, mut url) = (Url::parse(url)?, Url::parse(url)?);
    let kept = given
        .query_pairs()
        .filter(|(key, _)| !without.contains(&&**key));
    url.query_pairs_mut().clear().extend_pairs(kept);
    Ok(format!("{url}{with}"))
}

async fn the_server_is_verified_by_default(cx: Context, _: Arc<Testbed>) -> Result<()> {
    connect(&edited(cx.url(), &["ssl-mode"], "")?).await?;
    let unknown_authority = ["ssl-mode", "ssl-ca"];
    for (without, with, remedy) in [
        (&unknown_authority[..], "", "ssl-ca="),
        (&unknown_authority, "&ssl-mode=REQUIRED", "ssl-ca="),
        (
            &["ssl-mode"],
            "&tls-sni-servername=other.invalid",
            "tls_server_name=",
        ),
        (
            &["ssl-mode"],
            "&tls_server_name=other.invalid",
            "tls_server_name=",
        ),
    ] {
        let error = refusal(&edited(cx.url(), without, with)?).await?;
        assert_eq!(error.kind(), ErrorKind::Denied, "{error:?}");
        let message = error.to_string();
        assert!(
            message.contains(remedy) && message.contains("ssl-verify=false"),
            "{error:?}"
        );
    }
    connect(&edited(cx.url(), &unknown_authority, "&ssl-verify=false")?).await?;
    let unverified = "&ssl-mode=REQUIRED&ssl-verify=false";
    let store = connect(&edited(cx.url(), &unknown_authority, unverified)?).await?;
    let warnings = store.warnings().await?;
    assert!(
        matches!(&warnings[..], [only] if only.contains("not verified")),
        "{warnings:?}"
    );
    Ok(())
}

async fn a_missing_client_certificate_is_denied(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let error = refusal(&edited(cx.url(), &["ssl-cert", "ssl-key"], "")?).await?;
    assert_eq!(error.kind(), ErrorKind::Denied, "{error:?}");
    Ok(())
}

pub(crate) async fn unverified_is_never_plain_text(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let error = refusal(&edited(cx.url(), &[], "&ssl-verify=false")?).await?;
    assert_eq!(error.kind(), ErrorKind::Denied, "{error:?}");
    assert!(error.to_string().contains("ssl-mode=disabled"), "{error}");
    Ok(())
}

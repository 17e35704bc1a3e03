//! URLs as hosts hand them out.

use std::collections::HashMap;
use std::process::{Command, ExitCode};
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use distlock_conformance::Context;
use distlock_core::DistLock;
use distlock_core::ErrorKind::{Denied, Invalid, Unavailable};
use distlock_testbed::Testbed;
use url::Url;

use crate::{connect, refused, run, session, sql};

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn bad_ones_name_the_remedy() -> Result<()> {
    for (options, words) in [
        ("channel_binding=require", "sslmode=verify-full"),
        ("gssencmode=require", "sslmode=verify-full"),
        ("target_session_attrs=standby", "use read-write"),
        ("target_session_attrs=prefer-standby", "use read-write"),
        ("sslcrl=revoked.pem", "no option \"sslcrl\""),
        ("require_auth=scram-sha-256", "no option \"require_auth\""),
        ("sslmode=verify", "bad value for the option sslmode"),
        ("sslmode=disable&sslrootcert=system", "contradicts"),
        ("sslrootcert=/no/such/file", "sslrootcert"),
        ("schema=", "1 to 63 bytes"),
        ("schema=a&options=-csearch_path%3Db", "keep one"),
        ("options=-csearch_path%3D%22$user%22", "schema=NAME"),
        ("application_name=a%00options", "%00"),
        ("port=1,2", "one for each"),
        ("password=top&secret", "& as %26"),
    ] {
        let url = format!("postgres://app:secret@127.0.0.1:1/shop?{options}");
        let error = refused(&url, Invalid, words).await?;
        ensure!(!format!("{error:#} {error:?}").contains("secret"));
    }
    refused(
        "postgresql://127.0.0.1:1,127.0.0.1:2",
        Unavailable,
        "nothing listens",
    )
    .await
    .map(drop)
}

/// Makes this program a child that only connects: a test cannot safely change its own environment.
pub(crate) const ONLY_CONNECT_TO: &str = "DISTLOCK_TEST_ONLY_CONNECT_TO";

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn only_connect(url: &str) -> ExitCode {
    match async { connect(url).await?.warnings().await }.await {
        Ok(warnings) => println!("connected, with {} warnings", warnings.len()),
        Err(error) => println!("{error:#}"),
    }
    ExitCode::SUCCESS
}

/// Requires these words from a child that connects with a variable, given as `NAME=VALUE`.
async fn child_says(url: &str, variable: &str, words: &str) -> Result<()> {
    let mut child = Command::new(std::env::current_exe()?);
    child
        .env(ONLY_CONNECT_TO, url)
        .envs(variable.split_once('='));
    let output = tokio::task::spawn_blocking(move || child.output()).await??;
    let said = String::from_utf8(output.stdout)?;
    ensure!(said.contains(words), "with {variable}: {said}");
    Ok(())
}

pub(crate) async fn safety_variables_are_never_ignored(cx: Context, _: Arc<Testbed>) -> Result<()> {
    for (variable, options, words) in [
        (
            "PGSSLMODE=verify_full",
            "",
            "bad value for the option PGSSLMODE",
        ),
        ("PGSSLMODE=require", "", "asks for TLS"),
        ("PGSSLROOTCERT=system", "", "asks for TLS"),
        ("PGSSLROOTCERT=system", "&sslmode=disable", "connected"),
        ("PGSSLCERT=client.pem", "", "asks for TLS"),
        (
            "PGCHANNELBINDING=require",
            "",
            "PGCHANNELBINDING=require is refused",
        ),
        (
            "PGCHANNELBINDING=require",
            "&channel_binding=prefer",
            "connected",
        ),
        (
            "PGGSSENCMODE=require",
            "",
            "PGGSSENCMODE=require is refused",
        ),
        (
            "PGREQUIREAUTH=scram-sha-256",
            "",
            "cannot honour PGREQUIREAUTH",
        ),
        ("PGSSLCRL=", "", "connected"),
    ] {
        child_says(&format!("{}{options}", cx.url()), variable, words).await?;
    }
    Ok(())
}

pub(crate) async fn an_authority_in_the_environment_verifies(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let mut url = Url::parse(cx.url())?;
    let mut options: HashMap<_, _> = url.query_pairs().into_owned().collect();
    let authority = options.remove("sslrootcert").context("no authority")?;
    options.insert("sslmode".into(), "require".into());
    url.query_pairs_mut().clear().extend_pairs(options);

    let trusted = format!("PGSSLROOTCERT={authority}");
    child_says(url.as_str(), &trusted, "connected, with 0 warnings").await?;
    child_says(url.as_str(), "PGSSLROOTCERT=system", "not trusted").await?;
    child_says(
        &format!("{url}&sslrootcert=system"),
        &trusted,
        "not trusted",
    )
    .await
}

/// Requires each URL to find the lock that is held through the first.
async fn share_their_locks(cx: &Context, urls: &[String]) -> Result<()> {
    let _guard = cx.connect(&urls[0]).await?.lock("x").acquire().await?;
    for url in &urls[1..] {
        let client = cx.connect(url).await.context(url.clone())?;
        ensure!(client.lock("x").try_acquire().await?.is_none(), "{url}");
    }
    Ok(())
}

pub(crate) async fn take_libpq_forms(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let (url, namespace) = (Url::parse(cx.url())?, cx.namespace());
    let (user, port) = (url.username(), url.port().context("no port")?);
    let password = url.password().context("no password")?;
    let socket = sql(&testbed, "SHOW unix_socket_directories").await?;
    let encoded = socket.replace('/', "%2F");
    let forms = [
        format!(
            "postgresql://{user}:{password}@127.0.0.1:1,127.0.0.1:{port}/distlock?target_session_attrs=primary"
        ),
        format!(
            "postgres://?host=127.0.0.1&port={port}&user={user}&password={password}&dbname=distlock"
        ),
        format!("postgres://{user}@/distlock?host={socket}&port={port}"),
        format!("postgres://{user}@{encoded}:{port}/distlock?application_name=shop"),
        format!("{url}&channel_binding=prefer&gssencmode=disable&connect_timeout=10&sslmode=allow"),
        format!("{url}&options=-c%20statement_timeout%3D9s%20--work-mem%3D8MB"),
    ];
    let mut urls = vec![url.to_string()];
    urls.extend(forms.map(|form| format!("{form}&namespace={namespace}")));
    share_their_locks(&cx, &urls).await?;
    refused(&format!("{url}&options=-cno_such%3D1"), Invalid, "options").await?;
    refused(
        &format!("{url}&dbname=none"),
        Invalid,
        "create the database",
    )
    .await
    .map(drop)
}

pub(crate) async fn name_a_schema(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let (url, name) = (cx.url(), cx.namespace());
    let create = format!("CREATE SCHEMA \"{name} A,\"\"'\"");
    run(&mut session(url).await?, &create).await?;
    let _in_public = cx.client().await?.lock("x").acquire().await?;
    let quoted = format!("%22{name}\\%20A%2C%22%22'%22");
    let urls = [
        format!("{url}&schema={name}%20A%2C%22'"),
        format!("{url}&options=-c%20search_path%3D{quoted},public"),
        format!("{url}&options=--search-path%3D{quoted}"),
    ];
    share_their_locks(&cx, &urls).await?;
    refused(&format!("{url}&schema=none"), Invalid, "create the schema")
        .await
        .map(drop)
}

pub(crate) async fn a_pooler_refusal_names_the_remedy(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let url = format!("{}&options=-c%20work_mem%3D8MB", cx.url());
    refused(&url, Invalid, "ALTER ROLE").await.map(drop)
}

pub(crate) async fn asking_for_tls_never_gives_plain_text(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    for option in [
        "sslmode=require",
        "sslrootcert=system",
        "tls_server_name=localhost",
    ] {
        refused(&format!("{}&{option}", cx.url()), Denied, "asks for TLS").await?;
    }
    Ok(())
}

pub(crate) async fn verify_the_server(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let with = |dropped: &[&str], added: &str| {
        let is_kept = |part: &&str| !dropped.iter().any(|it| part.starts_with(it));
        let (location, options) = cx.url().split_once('?').unwrap_or_default();
        let kept = Vec::from_iter(options.split('&').filter(is_kept));
        format!("{location}?{}&{added}", kept.join("&"))
    };
    for mode in ["prefer", "require", "verify-ca", "verify-full"] {
        let url = with(&["sslmode"], &format!("sslmode={mode}"));
        assert_eq!(connect(&url).await?.warnings().await?, [""; 0]);
        refused(
            &format!("{url}&tls_server_name=another"),
            Denied,
            "another name",
        )
        .await?;
    }
    connect(&with(&[], "tls_server_name=localhost")).await?;
    refused(
        &with(&["sslrootcert"], "sslrootcert=system"),
        Denied,
        "not trusted",
    )
    .await?;
    refused(&with(&["ssl"], "sslmode=disable"), Denied, "pg_hba.conf").await?;

    let unverified = connect(&with(&["sslmode", "sslrootcert"], "sslmode=require")).await?;
    ensure!(
        unverified
            .warnings()
            .await?
            .concat()
            .contains("not verified")
    );
    Ok(())
}

//! Passwords and certificates that change under a holder.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use distlock_conformance::Context;
use distlock_core::backend::{Credentials, StoreUrl};
use distlock_core::{Client, ErrorKind, Guard};
use distlock_postgres::PostgresStore;
use distlock_testbed::Testbed;
use parking_lot::Mutex;
use url::Url;

use crate::{refused, sql};

const LEASE: Duration = Duration::from_secs(3);
const FIRST: &str = "first-secret";
const SECOND: &str = "second-secret";

/// An account that one case has to itself, with the documented rights.
pub(crate) struct Account<'a> {
    testbed: &'a Testbed,
    user: String,
    /// With the password [`FIRST`].
    pub(crate) url: Url,
}

impl<'a> Account<'a> {
    /// `terms` is the end of its `CREATE USER`.
    pub(crate) async fn create(cx: &Context, testbed: &'a Testbed, terms: &str) -> Result<Self> {
        let user = cx.namespace().to_owned();
        // Two grants on one table at once would fail.
        let create = format!(
            "SELECT pg_advisory_xact_lock(1); CREATE USER \"{user}\" PASSWORD '{FIRST}' {terms}; \
             GRANT SELECT, INSERT, UPDATE, DELETE \
             ON distlock_claims, distlock_tokens, distlock_markers, distlock_layout TO \"{user}\""
        );
        sql(testbed, &create).await?;
        let mut url = Url::parse(cx.url())?;
        ensure!(url.set_username(&user).is_ok() && url.set_password(Some(FIRST)).is_ok());
        Ok(Self { testbed, user, url })
    }

    async fn change_password(&self) -> Result<()> {
        sql(
            self.testbed,
            &format!("ALTER USER \"{}\" PASSWORD '{SECOND}'", self.user),
        )
        .await?;
        let error = refused(self.url.as_str(), ErrorKind::Denied, "password").await?;
        ensure!(!format!("{error:#} {error:?}").contains(FIRST));
        Ok(())
    }

    async fn close_connections(&self) -> Result<()> {
        let close = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{}'",
            self.user
        );
        ensure!(
            !sql(self.testbed, &close).await?.is_empty(),
            "the account has no connection"
        );
        Ok(())
    }
}

async fn hold(client: &Client) -> Result<Guard> {
    Ok(client.lock("x").ttl(LEASE).acquire().await?)
}

async fn outlives_its_lease(guard: Guard) -> Result<()> {
    tokio::time::sleep(LEASE).await;
    guard.renew().await?;
    Ok(guard.release().await?)
}

pub(crate) async fn a_hold_outlives_a_change_of_its_password(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let account = Account::create(&cx, &testbed, "").await?;
    let guard = hold(&cx.connect(account.url.as_str()).await?).await?;
    account.change_password().await?;
    outlives_its_lease(guard).await
}

pub(crate) async fn a_password_file_is_read_at_each_login(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let account = Account::create(&cx, &testbed, "").await?;
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, FIRST)?;
    let mut url = account.url.clone();
    ensure!(url.set_password(None).is_ok());
    let url = format!("{url}&password_file={}", file.path().display());
    let guard = hold(&cx.connect(&url).await?).await?;

    account.change_password().await?;
    std::fs::write(&file, SECOND)?;
    account.close_connections().await?;
    outlives_its_lease(guard).await
}

pub(crate) async fn the_callback_is_called_at_each_login(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let account = Account::create(&cx, &testbed, "").await?;
    let credentials = |password| Credentials::new(password).with_user(&account.user);
    let latest = Arc::new(Mutex::new(credentials(FIRST)));
    let callback = {
        let latest = latest.clone();
        move || std::future::ready(anyhow::Ok(latest.lock().clone()))
    };
    let (_, address) = cx.url().split_once('@').context("no login")?;
    let url = StoreUrl::parse(&format!("postgres://{address}"))?.with_credentials(callback);
    let guard = hold(&Client::new(PostgresStore::connect(&url).await?)?).await?;

    account.change_password().await?;
    *latest.lock() = credentials(SECOND);
    account.close_connections().await?;
    outlives_its_lease(guard).await
}

pub(crate) async fn certificates_are_read_at_each_login(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let account = Account::create(&cx, &testbed, "").await?;
    let authority = account
        .url
        .query_pairs()
        .find(|(key, _)| key == "sslrootcert");
    let authority = authority.context("no authority")?.1.into_owned();
    let copy = tempfile::NamedTempFile::new()?;
    std::fs::copy(&authority, &copy)?;
    let url = account
        .url
        .as_str()
        .replace(&authority, &copy.path().display().to_string());
    let client = cx.connect(&url).await?;

    let stranger = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    std::fs::write(&copy, stranger.cert.pem())?;
    account.close_connections().await?;
    let error = client.lock("x").try_acquire().await.unwrap_err();
    ensure!(error.to_string().contains("not trusted"), "{error:#}");
    std::fs::copy(&authority, &copy)?;
    Ok(client.lock("y").acquire().await?.release().await?)
}

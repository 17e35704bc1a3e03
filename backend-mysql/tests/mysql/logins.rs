//! Passwords and certificates that change under a holder.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use distlock_conformance::{Context, Target};
use distlock_core::backend::{Credentials, StoreUrl};
use distlock_core::{Client, ErrorKind, Guard};
use distlock_mysql::MySqlStore;
use distlock_testbed::Testbed;
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use url::Url;

use crate::{connect, refusal, sql};

const LEASE: Duration = Duration::from_secs(3);

pub(crate) fn cases(target: Target<Testbed>) -> Target<Testbed> {
    target
        .case(
            "logins::a_hold_outlives_a_change_of_its_password",
            a_hold_outlives_a_change_of_its_password,
        )
        .case(
            "logins::a_password_file_is_read_at_each_login",
            a_password_file_is_read_at_each_login,
        )
        .case(
            "logins::the_callback_is_called_at_each_login",
            the_callback_is_called_at_each_login,
        )
}

pub(crate) fn tls_cases(target: Target<Testbed>) -> Target<Testbed> {
    target.disturbing_case(
        "logins::certificates_are_read_at_each_login",
        certificates_are_read_at_each_login,
    )
}

/// An account that one case has to itself.
pub(crate) struct Account<'a> {
    testbed: &'a Testbed,
    user: String,
    /// With the password [`FIRST`](Self::FIRST).
    pub(crate) url: Url,
}

impl<'a> Account<'a> {
    const FIRST: &'static str = "first-secret";
    const SECOND: &'static str = "second-secret";

    /// `terms` is the end of its `CREATE USER`.
    pub(crate) async fn create(cx: &Context, testbed: &'a Testbed, terms: &str) -> Result<Self> {
        let (user, password) = (cx.namespace().to_owned(), Self::FIRST);
        let create = format!(
            "CREATE USER {user} IDENTIFIED BY '{password}' {terms}; \
             GRANT ALL ON distlock.* TO {user}"
        );
        sql(testbed, &create).await?;
        let mut url = Url::parse(cx.url())?;
        ensure!(url.set_username(&user).is_ok() && url.set_password(Some(password)).is_ok());
        Ok(Self { testbed, user, url })
    }

    async fn change_password(&self) -> Result<()> {
        let alter = format!("ALTER USER {} IDENTIFIED BY '{}'", self.user, Self::SECOND);
        sql(self.testbed, &alter).await?;
        let error = refusal(self.url.as_str()).await?;
        assert_eq!(error.kind(), ErrorKind::Denied);
        assert!(!format!("{error:#} {error:?}").contains(Self::FIRST));
        Ok(())
    }

    async fn close_connections(&self) -> Result<()> {
        let kills = format!(
            "SELECT CONCAT('KILL ', id, ';') FROM information_schema.processlist WHERE user = '{}'",
            self.user
        );
        let kills = sql(self.testbed, &kills).await?;
        ensure!(!kills.is_empty(), "the account has no connection");
        sql(self.testbed, &kills).await.map(drop)
    }
}

pub(crate) async fn hold(client: &Client) -> Result<Guard> {
    Ok(client.lock("x").ttl(LEASE).acquire().await?)
}

pub(crate) async fn outlives_its_lease(guard: Guard) -> Result<()> {
    tokio::time::sleep(LEASE).await;
    guard.renew().await?;
    Ok(guard.release().await?)
}

async fn a_hold_outlives_a_change_of_its_password(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let account = Account::create(&cx, &testbed, "").await?;
    let guard = hold(&cx.connect(account.url.as_str()).await?).await?;
    account.change_password().await?;
    outlives_its_lease(guard).await
}

async fn a_password_file_is_read_at_each_login(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let account = Account::create(&cx, &testbed, "").await?;
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, format!("{}\n", Account::FIRST))?;
    let mut url = account.url.clone();
    ensure!(url.set_password(None).is_ok());
    let url = format!("{url}&password_file={}", file.path().display());
    let guard = hold(&cx.connect(&url).await?).await?;

    account.change_password().await?;
    std::fs::write(&file, format!("{}\n", Account::SECOND))?;
    account.close_connections().await?;
    outlives_its_lease(guard).await
}

async fn the_callback_is_called_at_each_login(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let account = Account::create(&cx, &testbed, "").await?;
    let credentials = |password| Credentials::new(password).with_user(&account.user);
    let latest = Arc::new(Mutex::new(credentials(Account::FIRST)));
    let callback = {
        let latest = latest.clone();
        move || std::future::ready(anyhow::Ok(latest.lock().clone()))
    };
    let (_, address) = cx.url().split_once('@').context("no login")?;
    let url = StoreUrl::parse(&format!("mysql://{address}"))?.with_credentials(callback);
    let guard = hold(&Client::new(MySqlStore::connect(&url).await?)?).await?;

    account.change_password().await?;
    *latest.lock() = credentials(Account::SECOND);
    account.close_connections().await?;
    outlives_its_lease(guard).await
}

/// PEM texts from a new authority. The certificate names `localhost`, and no IP address.
pub(crate) struct Issued {
    pub(crate) authority: String,
    pub(crate) certificate: String,
    pub(crate) key: String,
}

impl Issued {
    pub(crate) fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        (params.distinguished_name).push(DnType::CommonName, "another authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let certificate = CertificateParams::new(["localhost".to_owned()])?;
        Ok(Self {
            certificate: certificate.signed_by(&key, &authority)?.pem(),
            authority: authority.pem(),
            key: key.serialize_pem(),
        })
    }
}

async fn certificates_are_read_at_each_login(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let account = Account::create(&cx, &testbed, "REQUIRE X509").await?;
    let named = format!("{}&tls_server_name=localhost", account.url);
    let guard = hold(&cx.connect(&named).await?).await?;

    let new = Issued::new()?;
    let ours = |option| {
        let path = account.url.query_pairs().find(|(key, _)| key == option);
        path.map(|(_, path)| PathBuf::from(&*path)).context(option)
    };
    let servers = sql(&testbed, "SELECT @@ssl_cert, @@ssl_key").await?;
    let (servers_certificate, servers_key) = servers.split_once('\t').context("no files")?;
    let mut originals = Vec::new();
    for (path, text) in [
        (ours("ssl-ca")?, &new.authority),
        (ours("ssl-cert")?, &new.certificate),
        (ours("ssl-key")?, &new.key),
        (servers_certificate.into(), &new.certificate),
        (servers_key.into(), &new.key),
    ] {
        originals.push((std::fs::read(&path)?, path.clone()));
        std::fs::write(path, text)?;
    }
    let with_new_files = async {
        sql(&testbed, "ALTER INSTANCE RELOAD TLS").await?;
        account.close_connections().await?;
        outlives_its_lease(guard).await?;
        let error = refusal(account.url.as_str()).await?;
        ensure!(error.to_string().contains("tls_server_name="), "{error:#}");
        anyhow::Ok(())
    };
    let outcome = with_new_files.await;
    for (text, path) in originals {
        std::fs::write(path, text)?;
    }
    sql(&testbed, "ALTER INSTANCE RELOAD TLS").await?;
    connect(cx.url()).await?;
    outcome
}

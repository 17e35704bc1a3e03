//! Passwords and certificates that change under a holder, and servers that refuse new connections.

use std::convert::Infallible;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::Context;
use distlock_core::backend::{Credentials, Release, Released, Renewal, Renewed, Scope, StoreUrl};
use distlock_core::{Client, DistLock, ErrorKind, Guard, Mode};
use distlock_redis::RedisStore;
use distlock_testbed::{Setup, Testbed};
use futures_util::future::try_join_all;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tokio::net::TcpSocket;
use tokio::time::timeout;

use crate::kit::{
    Admin, LONG, SOON, claim, endpoints, fails_as, forwarding_socket, granted, until,
};

const LEASE: Duration = Duration::from_secs(3);
const OLD: &str = "old-hunter2";
const NEW: &str = "new-hunter2";

/// A user with every right, on some servers.
struct User {
    name: String,
    servers: Vec<Admin>,
}

impl User {
    /// On the servers that hold locks. Behind sentinels, that is the present primary.
    async fn of_servers(cx: &Context, testbed: &Testbed) -> Result<Self> {
        let mut servers = hosts(testbed).await?;
        if testbed.setup() == Setup::RedisSentinel {
            let sentinel = &endpoints(testbed).await?[0];
            let question = ["SENTINEL", "GET-MASTER-ADDR-BY-NAME", &sentinel.path()];
            let (_, port): (String, u16) = servers[0].run(&question).await?;
            let mut primary = url::Url::parse(sentinel.expose_url())?;
            primary.set_port(Some(port)).expect("it has a host");
            servers = vec![Admin::at(&StoreUrl::parse(primary.as_str())?.endpoints()?[0]).await?];
        }
        Self::new(cx, servers).await
    }

    async fn new(cx: &Context, servers: Vec<Admin>) -> Result<Self> {
        let name = cx.namespace().to_owned();
        let user = Self { name, servers };
        user.set_password(OLD).await?;
        Ok(user)
    }

    async fn set_password(&self, password: &str) -> Result<()> {
        let rules = format!(
            "ACL SETUSER {} on resetpass >{password} +@all ~* &*",
            self.name
        );
        self.exec(&Vec::from_iter(rules.split(' '))).await
    }

    async fn close_connections(&self) -> Result<()> {
        self.exec(&["CLIENT", "KILL", "USER", &self.name]).await
    }

    async fn exec(&self, words: &[&str]) -> Result<()> {
        let on_each = self.servers.iter().map(|server| server.exec(words));
        try_join_all(on_each).await.map(drop)
    }

    /// The case's URL with this user's login.
    fn url(&self, cx: &Context, password: &str) -> String {
        let (scheme, rest) = cx.url().split_once("://").expect("a scheme");
        let hosts = rest.split_once('@').map_or(rest, |(_, hosts)| hosts);
        format!("{scheme}://{}:{password}@{hosts}", self.name)
    }
}

async fn hosts(testbed: &Testbed) -> Result<Vec<Admin>> {
    try_join_all(endpoints(testbed).await?.iter().map(Admin::at)).await
}

async fn hold(client: &Client, name: &str) -> Result<Guard> {
    Ok(client.lock(name).ttl(LEASE).acquire().await?)
}

async fn outlives_its_lease(guard: Guard) -> Result<()> {
    let lost = timeout(LEASE + LEASE / 6, guard.lost()).await;
    assert!(lost.is_err(), "{lost:?}");
    Ok(guard.release().await?)
}

pub(crate) async fn a_hold_outlives_a_password_changed_after_the_grant(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let user = User::of_servers(&cx, &testbed).await?;
    let client = cx.connect(&user.url(&cx, OLD)).await?;
    // On a cluster, these are on several nodes.
    let names = ["{a}", "{b}", "{c}"];
    let guards = try_join_all(names.map(|name| hold(&client, name))).await?;
    user.set_password(NEW).await?;

    let refused = fails_as(ErrorKind::Denied, cx.open(&user.url(&cx, OLD)).await);
    assert!(
        refused.contains("check the user") && !refused.contains(OLD),
        "{refused}"
    );
    try_join_all(guards.into_iter().map(outlives_its_lease))
        .await
        .map(drop)
}

pub(crate) async fn a_file_and_a_callback_are_read_at_each_login(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (user, folder) = (User::of_servers(&cx, &testbed).await?, tempfile::tempdir()?);
    let file = folder.path().join("password");
    fs::write(&file, format!("{OLD}\n"))?;
    let from_file = format!("password_file={}", file.display());
    let callback = {
        let (file, name) = (file.clone(), user.name.clone());
        move || {
            let password = fs::read_to_string(&file).expect("it was written");
            let credentials = Credentials::new(password.trim()).with_user(&name);
            async { Ok::<_, Infallible>(credentials) }
        }
    };
    let url = user.url(&cx, "");
    let mut urls = vec![
        StoreUrl::parse(&format!("{url}&{from_file}"))?,
        StoreUrl::parse(&url.replacen(&user.name, "another", 1))?.with_credentials(callback),
    ];
    if testbed.node_count() == 1 {
        let socket = forwarding_socket(folder.path(), &testbed).await?;
        let options = format!("user={}&namespace={}", user.name, cx.namespace());
        urls.push(format!("{socket}?{options}&{from_file}").parse()?);
    }
    let mut guards = Vec::new();
    for (number, url) in urls.iter().enumerate() {
        let store = RedisStore::connect(url).await?;
        assert!(!format!("{store:?}").contains(OLD));
        guards.push(hold(&Client::new(store)?, &number.to_string()).await?);
    }

    fs::write(&file, format!("{NEW}\n"))?;
    user.set_password(NEW).await?;
    user.close_connections().await?;
    try_join_all(guards.into_iter().map(outlives_its_lease))
        .await
        .map(drop)
}

pub(crate) async fn the_drivers_client_keeps_its_login_and_database(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let user = User::of_servers(&cx, &testbed).await?;
    let url = |password| user.url(&cx, password).replace('?', "/3?");
    let scope = Scope::default().with_namespace(cx.namespace())?;
    let wrong = RedisStore::from_client(&redis::Client::open(url(NEW))?, scope.clone()).await;
    fails_as(ErrorKind::Denied, wrong);

    let store = RedisStore::from_client(&redis::Client::open(url(OLD))?, scope).await?;
    let _guard = hold(&Client::new(store)?, "a").await?;
    assert!(!cx.connect(&url(OLD)).await?.status("a").await?.is_free());
    assert!(cx.client().await?.status("a").await?.is_free());
    Ok(())
}

pub(crate) async fn the_sentinels_file_is_read_at_each_login(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let user = User::new(&cx, hosts(&testbed).await?).await?;
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, OLD)?;
    let (name, path) = (&user.name, file.path().display());
    let url = format!(
        "{}&sentinel_user={name}&sentinel_password_file={path}",
        cx.url()
    );
    let client = cx.connect(&url).await?;
    let twice = cx.open(&format!("{url}&sentinel_password={OLD}")).await;
    assert!(fails_as(ErrorKind::Invalid, twice).contains("keep one"));

    fs::write(&file, NEW)?;
    user.set_password(NEW).await?;
    user.close_connections().await?;
    until("the client has logged in again", 2 * SOON, async || {
        client.status("a").await?;
        let connections: String = user.servers[0].run(&["CLIENT", "LIST"]).await?;
        Ok(connections.contains(&format!("user={name} ")))
    })
    .await
}

/// With `min_replicas`, renewals and releases would each open a connection of their own.
pub(crate) async fn the_grants_connection_serves_when_no_other_can_be_had(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let user = User::of_servers(&cx, &testbed).await?;
    let url = format!("{}&min_replicas=1", user.url(&cx, OLD));
    let client = cx.connect(&url).await?;
    let guard = hold(&client, "a").await?;
    user.set_password(NEW).await?;

    guard.renew().await?;
    guard.release().await?;
    assert!(cx.client().await?.status("a").await?.is_free());
    Ok(())
}

pub(crate) async fn a_server_at_maxclients_is_full_and_keeps_its_holders(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let admin = Admin::for_key(&testbed, "").await?;
    let url = cx.url().replace('?', "/3?");
    let store = RedisStore::connect(&url.parse()?).await?;
    let holder = claim("a", Mode::Exclusive, LONG)?;
    let token = granted(store.acquire(&holder).await?)?;

    let limit = admin.setting("maxclients").await?;
    admin.exec(&["CONFIG", "SET", "maxclients", "1"]).await?;
    let refused = RedisStore::connect(&url.parse()?).await;
    let renewed = store.renew(&Renewal::new(holder.clone(), token, 1)).await;
    let released = store.release(&Release::new(holder, Duration::ZERO)).await;
    admin.exec(&["CONFIG", "SET", "maxclients", &limit]).await?;

    assert!(
        refused.as_ref().is_err_and(|error| error.is_server_full()),
        "{refused:?}"
    );
    assert!(fails_as(ErrorKind::Unavailable, refused).contains("maxclients"));
    assert_eq!(
        (renewed?, released?),
        (Renewed::ValidFor(LONG), Released::Removed)
    );
    Ok(())
}

/// The servers open a TLS port for this case. Their certificate names no IP address, while the URL
/// and a cluster's slot map have nothing else.
pub(crate) async fn certificates_for_a_name_are_replaced_under_a_holder(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (user, folder) = (User::of_servers(&cx, &testbed).await?, tempfile::tempdir()?);
    issue_certificates(folder.path(), &user.servers).await?;
    let mut ports = Vec::new();
    for server in &user.servers {
        // While it is bound and does not listen, the port is ours and the server can still use it.
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
        let port = socket.local_addr()?.port().to_string();
        server.exec(&["CONFIG", "SET", "tls-port", &port]).await?;
        ports.push(port);
    }
    let is_cluster = testbed.setup() == Setup::RedisCluster;
    until(
        "the nodes know each other's TLS ports",
        2 * SOON,
        async || {
            let shards = try_join_all(
                user.servers
                    .iter()
                    .map(async |server| server.run::<redis::Value>(&["CLUSTER", "SHARDS"]).await),
            );
            let has_all = |it| format!("{it:?}").matches("tls-port").count() == ports.len();
            Ok(!is_cluster || shards.await?.into_iter().all(has_all))
        },
    )
    .await?;
    let url = format!(
        "rediss{form}://{user}:{OLD}@127.0.0.1:{port}?namespace={user}\
         &tls_ca={files}/ca&tls_cert={files}/cert&tls_key={files}/key",
        form = if is_cluster { "+cluster" } else { "" },
        user = user.name,
        port = ports[0],
        files = folder.path().display(),
    );

    for wrong_name in [url.clone(), format!("{url}&tls_server_name=other.test")] {
        let refused = fails_as(ErrorKind::Denied, cx.open(&wrong_name).await);
        assert!(refused.contains("tls_server_name="), "{refused}");
    }
    let client = cx
        .connect(&format!("{url}&tls_server_name=redis.test"))
        .await?;
    let guards = try_join_all(["{a}", "{b}", "{c}"].map(|name| hold(&client, name))).await?;
    let old_key = fs::read(folder.path().join("key"))?;
    issue_certificates(folder.path(), &user.servers).await?;
    user.close_connections().await?;
    try_join_all(guards.into_iter().map(outlives_its_lease)).await?;

    fs::write(folder.path().join("key"), old_key)?;
    assert!(fails_as(ErrorKind::Invalid, cx.open(&url).await).contains("tls_key"));
    user.exec(&["CONFIG", "SET", "tls-port", "0"]).await?;
    // A node drops its link to a peer whose ports change, and the next case's messages with it.
    for server in user.servers.iter().filter(|_| is_cluster) {
        until("the nodes are linked again", 2 * SOON, async || {
            let shards = server.run::<redis::Value>(&["CLUSTER", "SHARDS"]).await?;
            let nodes = server.run::<String>(&["CLUSTER", "NODES"]).await?;
            Ok(!format!("{shards:?}").contains("tls-port") && !nodes.contains("disconnected"))
        })
        .await?;
    }
    Ok(())
}

/// Has the client's folder and the servers use one certificate of a new authority.
async fn issue_certificates(client: &Path, servers: &[Admin]) -> Result<()> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    (params.distinguished_name).push(rcgen::DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let cert = CertificateParams::new(["redis.test".to_owned()])?.signed_by(&key, &authority)?;
    let write = |folder: &Path| {
        fs::write(folder.join("ca"), authority.pem())?;
        fs::write(folder.join("cert"), cert.pem())?;
        fs::write(folder.join("key"), key.serialize_pem())
    };
    write(client)?;
    for server in servers {
        write(Path::new(&server.setting("dir").await?))?;
        // Other names than last time, or the server would not read the files again.
        let last = server.setting("tls-key-file").await?;
        let at = if last.starts_with("./") { "" } else { "./" };
        let set = format!(
            "CONFIG SET tls-ca-cert-file {at}ca tls-cert-file {at}cert tls-key-file {at}key"
        );
        server.exec(&Vec::from_iter(set.split(' '))).await?;
    }
    Ok(())
}

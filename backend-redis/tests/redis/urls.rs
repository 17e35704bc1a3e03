//! URLs, and the other way to make a store.

use std::sync::Arc;

use anyhow::Result;
use distlock_conformance::Context;
use distlock_core::backend::Scope;
use distlock_core::{Client, ErrorKind, Name};
use distlock_redis::RedisStore;
use distlock_testbed::{Setup, Testbed};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::kit::{Admin, LONG, PAGE, endpoints, fails_as, forwarding_socket};

pub(crate) fn bad_ones_name_the_cause() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    for (scheme, rest, cause) in [
        ("mysql", "", "not a Redis scheme"),
        ("redis+ring", "", "not a Redis scheme"),
        ("redis", ",127.0.0.1:2", "several hosts"),
        ("redis", "/one", "database"),
        ("redis", "?colour=red", "min_replicas"),
        ("redis", "?tls_ca=ca.pem", "no option \"tls_ca\""),
        ("redis", "?sentinel_password=hunter2", "no option"),
        ("redis", "?protocol=4", "protocol"),
        ("redis", "?min_replicas=-1", "min_replicas"),
        ("redis", "?restart_grace=soon", "restart_grace"),
        ("redis", "?restart_grace=infinity", "at most 30 days"),
        ("redis", "?restart_grace=5ms", "at least 100 ms"),
        ("valkeys", "?tls_ca=/no/such/file", "cannot read tls_ca"),
        ("rediss", "?tls_ca=Cargo.toml#insecure", "leave one"),
        ("rediss", "?tls_server_name=a#insecure", "leave one"),
        ("rediss", "?tls_server_name=a:1", "tls_server_name"),
        ("rediss", "?tls_server_name=a..b", "tls_server_name"),
        ("redis", "?password_file=Cargo.toml", "keep one"),
        (
            "redis+sentinel",
            "/locks?sentinel_password_file=/no/such/file",
            "cannot read sentinel_password_file",
        ),
        ("rediss", "#unsafe", "only #insecure"),
        ("rediss", "?tls_key=Cargo.toml", "go together"),
        (
            "rediss",
            "?tls_cert=Cargo.toml&tls_key=Cargo.toml",
            "not a PEM file",
        ),
        ("redis+sentinel", "", "service"),
        ("valkey+sentinel", "/locks/one", "database"),
        ("redis+cluster", ",", "address"),
    ] {
        let url = format!("{scheme}://me:hunter2@127.0.0.1:1{rest}").parse()?;
        let text = fails_as(
            ErrorKind::Invalid,
            runtime.block_on(RedisStore::connect(&url)),
        );
        assert!(text.contains(cause) && !text.contains("hunter2"), "{text}");
        assert!(RedisStore::connect_lazy(&url).is_err(), "{text}");
    }
    Ok(())
}

pub(crate) async fn the_path_picks_the_database(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let in_database = |number| cx.url().replace('?', &format!("/{number}?protocol=resp2&"));
    let first = cx.client().await?.lock("a").lease(LONG).acquire().await?;
    let ticket = first.into_ticket().await?;
    let other = cx.connect(&in_database(3)).await?;
    let refusal = other.release_ticket(&ticket).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Invalid);
    assert!(other.lock("a").try_acquire().await?.is_some());
    fails_as(ErrorKind::Invalid, cx.open(&in_database(9999)).await);
    Ok(())
}

pub(crate) async fn the_drivers_client_and_a_socket_reach_the_same_locks(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let _guard = cx.client().await?.lock("a").acquire().await?;

    let driver = Admin::for_key(&testbed, "").await?.client;
    let scope = Scope::default().with_namespace(cx.namespace())?;
    let client = Client::new(RedisStore::from_client(&driver, scope).await?)?;
    assert!(client.lock("a").try_acquire().await?.is_none());

    let folder = tempfile::tempdir()?;
    let socket = forwarding_socket(folder.path(), &testbed).await?;
    let url = format!("{socket}?db=0&namespace={}", cx.namespace());
    assert!(!cx.connect(&url).await?.status("a").await?.is_free());
    Ok(())
}

pub(crate) async fn the_wrong_topology_is_named(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let endpoint = &endpoints(&testbed).await?[0];
    let (_, server) = endpoint.expose_url().split_once("://").expect("a scheme");
    let (url, cause) = match testbed.setup() {
        Setup::RedisCluster => (format!("redis://{server}"), "redis+cluster://"),
        Setup::RedisSentinel => {
            let sentinel = testbed.endpoints().await?[0];
            (format!("redis://{sentinel}"), "redis+sentinel://")
        }
        _ => (format!("redis+cluster://{server}"), "use redis://"),
    };
    let text = fails_as(ErrorKind::Invalid, cx.open(&url).await);
    assert!(text.contains(cause), "{text}");
    if testbed.setup() != Setup::RedisSentinel {
        let url = format!("redis+sentinel://{}/locks", testbed.endpoints().await?[0]);
        let login = endpoint.user().zip(endpoint.password());
        let login = login.map(|(user, it)| format!("?sentinel_user={user}&sentinel_password={it}"));
        let refused = cx.open(&(url + &login.unwrap_or_default())).await;
        assert!(fails_as(ErrorKind::Invalid, refused).contains("not a sentinel"));
    }
    Ok(())
}

pub(crate) async fn sentinels_have_their_own_login(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let row = PAGE
        .lines()
        .find(|row| row.starts_with("| The sentinels' login"));
    let rights = row.and_then(|row| row.split('`').nth(1));
    let rights = rights.expect("the page has them").replace(r"\|", "|");
    let add_user = format!("ACL SETUSER asker on >hunter2 {rights}");
    for sentinel in endpoints(&testbed).await? {
        let words: Vec<_> = add_user.split(' ').collect();
        Admin::at(&sentinel).await?.exec(&words).await?;
    }
    let with = |password| {
        format!(
            "{}&sentinel_user=asker&sentinel_password={password}",
            cx.url()
        )
    };
    let store = RedisStore::connect(&with("hunter2").parse()?).await?;
    assert!(!format!("{store:?}").contains("hunter2"));
    fails_as(ErrorKind::Denied, cx.open(&with("mistaken")).await);

    let other_service = cx.url().replacen('?', "-not?", 1);
    fails_as(ErrorKind::Invalid, cx.open(&other_service).await);
    Ok(())
}

/// On a server that wants TLS and a login.
pub(crate) async fn a_missing_s_or_colon_is_named(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let endpoint = &endpoints(&testbed).await?[0];
    let (user, password) = endpoint.user().zip(endpoint.password()).expect("a login");
    let plain = endpoint.expose_url().replace("rediss://", "redis://");
    let no_colon = cx.url().replace(&format!("//{user}:"), "//");
    for (url, kind, remedy) in [
        (plain, ErrorKind::Unavailable, "use rediss://"),
        (no_colon, ErrorKind::Denied, "redis://:PASSWORD@host"),
    ] {
        let error = RedisStore::connect(&url.parse()?).await.expect_err(remedy);
        assert!(!format!("{error:?}").contains(&password), "{error:?}");
        assert!(fails_as(kind, Err::<(), _>(error)).contains(remedy));
    }
    Ok(())
}

/// The URL of a stand-in that takes one connection. It has one answer for `HELLO`, and another for
/// every other command.
async fn stand_in(hello: &'static str, other: &'static str) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("redis://:hunter2@{}", listener.local_addr()?);
    tokio::spawn(async move {
        let (requests, mut replies) = listener.accept().await?.0.into_split();
        drop(listener);
        let mut lines = BufReader::new(requests).lines();
        while let Some(line) = lines.next_line().await? {
            if line.starts_with('*') {
                let (_length, command) = (lines.next_line().await?, lines.next_line().await?);
                let is_hello = command.as_deref() == Some("HELLO");
                let answer = if is_hello { hello } else { other };
                replies.write_all(answer.as_bytes()).await?;
            }
        }
        anyhow::Ok(())
    });
    Ok(url)
}

pub(crate) async fn dragonfly_is_refused_by_name(cx: Context, _: Arc<Testbed>) -> Result<()> {
    const HELLO: &str =
        "%3\r\n+server\r\n+redis\r\n+version\r\n+7.4.0\r\n+dragonfly_version\r\n+df-v1.30.0\r\n";
    let url = stand_in(HELLO, HELLO).await?;
    assert!(fails_as(ErrorKind::Unsupported, cx.open(&url).await).contains("Dragonfly"));
    Ok(())
}

pub(crate) async fn a_refusal_that_quotes_the_login_shows_no_password(
    _: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    for refusal in [
        "-ERR unknown command 'HELLO', with args beginning with: '3' 'AUTH' 'default' 'hunter2'\r\n",
        "-ERR Unsupported command: hello 3 AUTH default hunter2\r\n",
    ] {
        let url = stand_in(refusal, refusal).await?;
        let error = RedisStore::connect(&url.parse()?).await.expect_err(refusal);
        assert!(
            !format!("{error:#} {error:?}").contains("hunter2"),
            "{error:?}"
        );
        assert_eq!(error.kind(), ErrorKind::Unsupported);
    }
    Ok(())
}

pub(crate) async fn a_busy_server_keeps_its_connection(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let busy = "-BUSY Redis is busy running a script.\r\n";
    let store = cx
        .open(&stand_in("%1\r\n+version\r\n+8.0.0\r\n", busy).await?)
        .await?;
    for _ in 0..2 {
        let refused = fails_as(ErrorKind::Unavailable, store.ping(&Name::new("a")?).await);
        assert!(refused.contains("SCRIPT KILL"), "{refused}");
    }
    Ok(())
}

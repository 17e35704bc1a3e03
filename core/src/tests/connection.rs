//! The managed connection, over a dialer whose faults are switched on by hand.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::backend::{
    DIAL_TIMEOUT, Dialer, Login, ManagedConnection, RoundRobin, StoreUrl, async_trait,
};
use crate::{Credentials, Error, ErrorKind, Result};

const DIAL_TIME: Duration = Duration::from_millis(100);

/// Its connections are their own numbers, from 1.
#[derive(Default)]
struct Server {
    logins: Mutex<Vec<Credentials>>,
    refusal: Mutex<Option<Error>>,
    closed_up_to: AtomicU32,
}

#[async_trait]
impl Dialer for Server {
    type Connection = u32;

    fn server(&self) -> String {
        "the server".to_owned()
    }

    async fn dial(&self, credentials: Credentials) -> Result<u32> {
        self.logins.lock().push(credentials);
        let number = self.logins.lock().len() as u32;
        sleep(DIAL_TIME).await;
        self.refusal.lock().take().map_or(Ok(number), Err)
    }

    fn is_open(&self, connection: &u32) -> bool {
        *connection > self.closed_up_to.load(SeqCst)
    }
}

fn managed() -> ManagedConnection<Server> {
    ManagedConnection::new(Server::default(), Login::default())
}

async fn number(connection: &ManagedConnection<Server>) -> u32 {
    *connection.connect().await.unwrap()
}

async fn fail(connection: &ManagedConnection<Server>, error: Error) -> Error {
    let work = |_| async { Err::<(), _>(error) };
    connection.exchange(work).await.unwrap_err()
}

#[tokio::test(start_paused = true)]
async fn callers_share_one_dial_which_outlasts_those_who_give_up() {
    let connection = managed();
    assert!(timeout(DIAL_TIME / 2, connection.connect()).await.is_err());
    let numbers = join_all((0..10).map(|_| number(&connection))).await;
    assert_eq!(numbers, [1; 10]);
    assert_eq!(number(&connection.fork()).await, 2);
}

#[tokio::test(start_paused = true)]
async fn only_a_broken_or_closed_connection_is_replaced() {
    let connection = managed();
    fail(&connection, Error::denied("no right")).await;
    let first = connection.connect().await.unwrap();
    assert_eq!(*first, 1);

    let error = fail(&connection, Error::unavailable("reset")).await;
    assert_eq!(error.to_string(), "store unavailable: the server: reset");
    assert!(!error.is_unsent());
    assert_eq!(number(&connection).await, 2);

    connection.discard(&first);
    assert_eq!(number(&connection).await, 2);
    connection.dialer().closed_up_to.store(2, SeqCst);
    assert_eq!(number(&connection).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_failed_dial_sent_nothing_and_is_not_remembered() {
    let connection = managed();
    *connection.dialer().refusal.lock() = Some(Error::denied("wrong password"));
    let error = connection.connect().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Denied && error.is_unsent());
    assert_eq!(number(&connection).await, 2);
}

#[tokio::test]
async fn a_silent_connection_is_given_up_and_an_idle_one_is_kept() {
    let connection = managed();
    assert_eq!(number(&connection).await, 1);
    sleep(3 * DIAL_TIME).await;
    assert!(!connection.reconnect());

    let silent = connection.exchange(|_| std::future::pending::<Result<()>>());
    let (outcome, gave_up) = tokio::join!(silent, async {
        sleep(3 * DIAL_TIME).await;
        connection.reconnect()
    });
    assert!(gave_up);
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(number(&connection).await, 2);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_over_a_connection_that_was_given_up() {
    let (connection, sent) = (managed(), AtomicU32::new(0));
    let mut exchange = pin!(connection.exchange(|_| async { Ok(sent.fetch_add(1, SeqCst)) }));
    assert!((&mut exchange).now_or_never().is_none());
    sleep(2 * DIAL_TIME).await;
    connection.disconnect();
    assert!(exchange.await.is_err());
    assert_eq!(sent.load(SeqCst), 0);
}

#[tokio::test(start_paused = true)]
async fn a_dial_that_was_cut_short_gets_longer_the_next_time() {
    let connection = managed();
    for _ in 0..2 {
        let mut cut_short = pin!(connection.connect());
        assert!((&mut cut_short).now_or_never().is_none());
        connection.disconnect();
        // The dial's task ends before the caller looks, as it can on several threads.
        sleep(DIAL_TIME).await;
        assert!(cut_short.await.is_err());
    }
    let mut third = pin!(connection.connect());
    assert!((&mut third).now_or_never().is_none());
    // A stall is measured in real time. A first dial gets one second, and a third gets four.
    std::thread::sleep(Duration::from_millis(1050));
    assert!(!connection.reconnect());
}

#[tokio::test]
async fn a_callback_that_panics_is_named() {
    async fn broken() -> std::io::Result<Credentials> {
        panic!("no token")
    }
    let url = StoreUrl::parse("any://host").unwrap();
    let login = url.with_credentials(broken).login().unwrap();
    let connection = ManagedConnection::<Server>::new(Server::default(), login);
    let error = connection.connect().await.unwrap_err();
    assert!(error.to_string().contains("callback panicked"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn one_servers_refusal_is_reported_only_if_no_other_answers() {
    let ask = |server: &&'static str| {
        let server = *server;
        async move {
            match server {
                "refuses" => Err(Error::denied("its certificate has expired")),
                "down" => Err(Error::unavailable("nothing listens")),
                "silent" => std::future::pending().await,
                answers => Ok(answers),
            }
        }
    };
    let (next, servers) = (RoundRobin::default(), ["refuses", "silent", "a", "b"]);
    assert_eq!(next.first_to_answer(&servers, ask).await.unwrap(), "a");
    let fork = next.fork();
    assert_eq!(fork.first_to_answer(&servers, ask).await.unwrap(), "a");
    assert_eq!(next.first_to_answer(&servers, ask).await.unwrap(), "b");

    let search = next.first_to_answer(&["refuses", "silent", "down"], ask);
    let error = timeout(DIAL_TIMEOUT, search).await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied);
}

#[cfg(feature = "rustls")]
#[test]
fn only_a_refused_certificate_makes_a_tls_failure_denied() {
    use rustls::Error::{DecryptError, InvalidCertificate, InvalidMessage};
    let expired = InvalidCertificate(rustls::CertificateError::Expired);
    let plain_text = InvalidMessage(rustls::InvalidMessage::InvalidContentType);
    for (cause, kind, words) in [
        (expired, ErrorKind::Denied, "check its dates"),
        (plain_text, ErrorKind::Unavailable, "without TLS"),
        (DecryptError, ErrorKind::Unavailable, "TLS connection"),
    ] {
        let error = Error::network(&std::io::Error::other(cause));
        assert!(
            error.kind() == kind && error.to_string().contains(words),
            "{error}"
        );
    }
}

#[test]
fn a_dial_that_ended_with_its_runtime_is_made_again() {
    let runtime = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true).build().unwrap()
    };
    let connection = managed();
    let cut_short =
        runtime().block_on(async { timeout(DIAL_TIME / 2, connection.connect()).await });
    assert!(cut_short.is_err());
    assert_eq!(runtime().block_on(number(&connection)), 2);
}

#[tokio::test(start_paused = true)]
async fn each_dial_calls_the_callback() {
    let calls = Arc::new(AtomicU32::new(0));
    let url = StoreUrl::parse("x://app@host").unwrap();
    let url = url.with_credentials(move || {
        let call = calls.fetch_add(1, SeqCst);
        async move {
            match call {
                0 => Ok(Credentials::new("first")),
                1 => Err("the vault is sealed"),
                2 => std::future::pending().await,
                _ => Ok(Credentials::new("second").with_user("other")),
            }
        }
    });
    let connection = ManagedConnection::<Server>::new(Server::default(), url.login().unwrap());
    connection.connect().await.unwrap();
    connection.disconnect();

    let failed = connection.connect().await.unwrap_err();
    assert_eq!(failed.kind(), ErrorKind::Unavailable);
    assert!(format!("{failed:#}").ends_with("callback failed: the vault is sealed"));
    let began = Instant::now();
    let hung = connection.connect().await.unwrap_err();
    assert!(hung.to_string().contains("callback did not return"));
    assert_eq!(began.elapsed(), DIAL_TIMEOUT);

    connection.connect().await.unwrap();
    let first = Credentials::new("first").with_user("app");
    let second = Credentials::new("second").with_user("other");
    assert_eq!(*connection.dialer().logins.lock(), [first, second]);
}

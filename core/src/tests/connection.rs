//! The managed connection, over a dialer whose faults are switched on by hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::backend::{DIAL_TIMEOUT, Dialer, Login, ManagedConnection, StoreUrl, async_trait};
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

//! Finds out why no session could be opened. The driver says only that no host was available.
//!
//! A server that is at `maxClientCnxns` accepts a connection and closes it before reading anything.
//! Any other answers the `srvr` command, which cannot be turned off.

use std::io;
use std::time::Duration;

use distlock_core::Error;
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};

/// How long a full server may take to close a new connection.
const CLOSE_WITHIN: Duration = Duration::from_secs(1);

const MAX_REPLY_BYTES: u64 = 4096;

/// What one server does with a new connection. Those that are nearest to serving come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Serving,
    Full,
    NoQuorum,
    OtherProtocol,
}

/// The cause, or `None` if a server can take a session by now.
pub(crate) async fn diagnose(addresses: &[String], time_limit: Duration) -> Option<Error> {
    let deadline = Instant::now() + time_limit;
    let examinations = addresses.iter().map(|address| examine(address, deadline));
    let outcomes: Vec<io::Result<Verdict>> = join_all(Vec::from_iter(examinations)).await;
    Some(match outcomes.iter().flatten().min() {
        Some(Verdict::Serving) => return None,
        Some(Verdict::Full) => server_full(),
        Some(Verdict::NoQuorum) => Error::unavailable(
            "it runs, but serves no requests: it is starting, or its ensemble has no quorum",
        ),
        Some(Verdict::OtherProtocol) => Error::unavailable(
            "it does not answer as ZooKeeper does; check that the port is its clientPort. \
             A secureClientPort needs ZooKeeperStore::from_connector, with TLS set up",
        ),
        None => {
            let cause = outcomes.into_iter().find_map(Result::err)?;
            Error::network(&cause).with_source(cause)
        }
    })
}

pub(crate) fn server_full() -> Error {
    Error::unavailable(
        "it closes new connections at once, most likely because this address has as many as \
         maxClientCnxns allows (60 by default); raise that, or run fewer clients here",
    )
    .with_server_full()
}

async fn examine(address: &str, deadline: Instant) -> io::Result<Verdict> {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
    match connect_and_ask(address, deadline).await {
        // The server accepted the connection, and closed it before `connect` had returned.
        Err(error)
            if matches!(
                error.kind(),
                BrokenPipe | ConnectionAborted | ConnectionReset
            ) =>
        {
            Ok(Verdict::Full)
        }
        outcome => outcome,
    }
}

/// Fails if it cannot connect, or the server is silent.
async fn connect_and_ask(address: &str, deadline: Instant) -> io::Result<Verdict> {
    let ask_at_once =
        async { io::Result::Ok(ask_status(TcpStream::connect(address).await?).await) };
    if let Some(verdict) = timeout_at(deadline, ask_at_once).await?? {
        return Ok(verdict);
    }
    // A TLS port closes without a reply too, but only once it has read something.
    let wait_then_ask = async {
        let stream = TcpStream::connect(address).await?;
        Ok(match timeout(CLOSE_WITHIN, stream.peek(&mut [0])).await {
            Ok(Ok(0) | Err(_)) => Verdict::Full,
            _ => ask_status(stream).await.unwrap_or(Verdict::OtherProtocol),
        })
    };
    // With no time to tell them apart, the limit is the likelier cause.
    timeout_at(deadline, wait_then_ask)
        .await
        .unwrap_or(Ok(Verdict::Full))
}

/// `None` if the connection is closed without a reply.
async fn ask_status(mut stream: TcpStream) -> Option<Verdict> {
    let mut reply = Vec::new();
    stream.write_all(b"srvr").await.ok()?;
    // A reset may follow the reply.
    _ = stream.take(MAX_REPLY_BYTES).read_to_end(&mut reply).await;
    let says = |text| String::from_utf8_lossy(&reply).contains(text);
    if says("not currently serving") || says("Mode: read-only") {
        Some(Verdict::NoQuorum)
    } else if says("Mode: ") {
        Some(Verdict::Serving)
    } else {
        (!reply.is_empty()).then_some(Verdict::OtherProtocol)
    }
}

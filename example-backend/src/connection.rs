//! One connection that speaks memcached's text protocol.
//!
//! A task owns the socket and reads every reply. So a caller that is cancelled leaves none unread,
//! to be taken for the answer to the next request.

use std::convert::Infallible;
use std::io;

use distlock_core::{Error, Result};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

/// A command, and who waits for the lines of its reply.
type Request = (String, oneshot::Sender<Vec<String>>);

pub(crate) struct Connection {
    requests: mpsc::UnboundedSender<Request>,
    /// Dropping it closes the socket.
    _task: JoinSet<io::Result<Infallible>>,
}

impl Connection {
    pub(crate) async fn open(address: &str) -> io::Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (requests, queue) = mpsc::unbounded_channel();
        let mut task = JoinSet::new();
        task.spawn(serve(socket, queue));
        Ok(Self {
            requests,
            _task: task,
        })
    }

    pub(crate) fn is_open(&self) -> bool {
        !self.requests.is_closed()
    }

    /// Sends a command, and returns the lines of its reply. There is at least one.
    pub(crate) async fn ask(&self, command: &str) -> Result<Vec<String>> {
        let closed = || Error::unavailable("the connection has closed");
        let (caller, reply) = oneshot::channel();
        let request = (format!("{command}\r\n"), caller);
        self.requests.send(request).map_err(|_| closed())?;
        reply.await.map_err(|_| closed())
    }
}

/// Sends commands as they come, and gives out the replies in the same order.
async fn serve(
    mut socket: TcpStream,
    mut queue: mpsc::UnboundedReceiver<Request>,
) -> io::Result<Infallible> {
    let (reader, mut writer) = socket.split();
    let (sent, mut callers) = mpsc::unbounded_channel();
    let write = async {
        while let Some((command, caller)) = queue.recv().await {
            _ = sent.send(caller);
            writer.write_all(command.as_bytes()).await?;
        }
        Err(io::ErrorKind::BrokenPipe.into())
    };
    let read = async {
        let mut reader = BufReader::new(reader);
        loop {
            let reply = read_reply(&mut reader).await?;
            let caller = callers.try_recv().map_err(io::Error::other)?;
            // It may have been cancelled.
            _ = caller.send(reply);
        }
    };
    tokio::select! {
        ended = write => ended,
        ended = read => ended,
    }
}

async fn read_reply(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Vec<String>> {
    let mut lines = Vec::new();
    loop {
        let mut line = String::new();
        reader.read_line(&mut line).await?;
        let line = line.strip_suffix("\r\n");
        let line = line.ok_or(io::ErrorKind::UnexpectedEof)?;
        lines.push(line.to_owned());
        // A value follows its header, and ours are one line long. Statistics go on until `END`.
        if !line.starts_with("VA ") && !line.starts_with("STAT ") {
            return Ok(lines);
        }
    }
}

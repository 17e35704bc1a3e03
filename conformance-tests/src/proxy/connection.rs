//! Carries one connection's bytes, as the faults in force allow.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use super::Direction;
use super::rewrite::Rewrite;
use super::state::{Flow, State};

/// What one read returned. An empty burst is the end of the stream, which faults hold back too.
struct Burst {
    bytes: Vec<u8>,
    arrived: Instant,
}

struct Connection {
    number: u64,
    state: watch::Sender<State>,
    rewrite: Arc<Rewrite>,
    client_spoke_last: AtomicBool,
}

pub(super) async fn carry(
    state: watch::Sender<State>,
    client: TcpStream,
    endpoint: SocketAddr,
    rewrite: Arc<Rewrite>,
) {
    let Some(number) = quietly(&state, State::admit) else {
        return;
    };
    let mut changes = state.subscribe();
    let connection = Connection {
        number,
        state,
        rewrite,
        client_spoke_last: false.into(),
    };
    tokio::select! {
        _ = changes.wait_for(|state| !state.is_open(number)) => {}
        _ = connection.join(client, endpoint) => {}
    }
    quietly(&connection.state, |state| state.forget(number));
}

impl Connection {
    async fn join(&self, mut client: TcpStream, endpoint: SocketAddr) -> io::Result<()> {
        let mut server = TcpStream::connect(endpoint).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        tokio::join!(
            self.pump(Direction::Requests, from_client, to_server),
            self.pump(Direction::Replies, from_server, to_client),
        );
        Ok(())
    }

    async fn pump(&self, way: Direction, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) {
        // Reading runs ahead of writing, so that the delays of successive bursts overlap.
        let (queue, mut queued) = mpsc::unbounded_channel();
        let read = async move {
            let mut buffer = vec![0; 64 * 1024];
            loop {
                let length = from.read(&mut buffer).await.unwrap_or(0);
                let burst = Burst {
                    bytes: buffer[..length].to_vec(),
                    arrived: Instant::now(),
                };
                if queue.send(burst).is_err() || length == 0 {
                    return;
                }
            }
        };
        let write = async move {
            while let Some(mut burst) = queued.recv().await {
                if !self.wait_for_turn(way, &burst).await {
                    continue;
                }
                if way == Direction::Replies {
                    self.rewrite.apply(&mut burst.bytes);
                    // Before the write, so that a client that has its reply finds it counted.
                    self.count_reply(&burst);
                }
                if burst.bytes.is_empty() || to.write_all(&burst.bytes).await.is_err() {
                    // Fails only if the peer has gone already.
                    let _ = to.shutdown().await;
                    return;
                }
                if way == Direction::Requests {
                    self.count_request();
                }
            }
        };
        tokio::join!(read, write);
    }

    /// Returns whether the burst is to be delivered.
    async fn wait_for_turn(&self, way: Direction, burst: &Burst) -> bool {
        let mut changes = self.state.subscribe();
        let is_end = burst.bytes.is_empty();
        let mut counted = is_end;
        loop {
            let flow = changes.borrow_and_update().flow(self.number, way);
            if matches!(flow, Flow::Hold | Flow::Drop) && !std::mem::replace(&mut counted, true) {
                quietly(&self.state, |state| match way {
                    Direction::Requests => state.traffic.stopped_requests += 1,
                    Direction::Replies => state.traffic.stopped_replies += 1,
                });
            }
            match flow {
                Flow::Deliver { delay } if burst.arrived.elapsed() >= delay => return true,
                Flow::Deliver { delay } => tokio::select! {
                    () = sleep_until(burst.arrived + delay) => {}
                    _ = changes.changed() => {}
                },
                Flow::Drop if !is_end => {
                    // Decided again under the lock: a restore may have come in between.
                    let dropped = quietly(&self.state, |state| {
                        let dropping = state.flow(self.number, way) == Flow::Drop;
                        dropping.then(|| state.note_gap(self.number, way)).is_some()
                    });
                    if dropped {
                        return false;
                    }
                }
                Flow::Hold | Flow::Drop => drop(changes.changed().await),
            }
        }
    }

    /// Runs straight after the write, on the proxies' only thread, so no reply can overtake it.
    fn count_request(&self) {
        self.client_spoke_last.store(true, Relaxed);
        self.state.send_if_modified(|state| {
            state.traffic.requests += 1;
            state.apply_if_due()
        });
    }

    fn count_reply(&self, burst: &Burst) {
        if !burst.bytes.is_empty() && self.client_spoke_last.swap(false, Relaxed) {
            quietly(&self.state, |state| state.traffic.round_trips += 1);
        }
    }
}

/// Changes the state without waking every connection.
fn quietly<T: Default>(state: &watch::Sender<State>, change: impl FnOnce(&mut State) -> T) -> T {
    let mut result = T::default();
    state.send_if_modified(|state| {
        result = change(state);
        false
    });
    result
}

//! A loopback TCP proxy that misbehaves on request.

mod connection;
mod rewrite;
mod state;
#[cfg(test)]
mod tests;

use std::future::{pending, poll_fn};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::task::Poll;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::sync::watch;

use rewrite::Rewrite;
use state::{Door, State};

/// One thread carries all proxies, so traffic flows while a case blocks or drops its own runtime.
static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build();
    let runtime = runtime.expect("the proxies' runtime starts");
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(pending::<()>()));
    handle
});

/// Which way bytes travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client to the server.
    Requests,
    /// From the server to the client, pushed messages included.
    Replies,
}

/// A way for a [`Proxy`] to misbehave. Faults add up, and last until [`Proxy::restore`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Delivers bytes this long after they arrived.
    Delay(Direction, Duration),
    /// Keeps bytes back, and delivers them on restore even if their sender has gone.
    Hold(Direction),
    /// Discards bytes. A stream with a gap is useless, so a connection that lost any delivers
    /// nothing more that way, and is closed on restore.
    Drop(Direction),
    /// Holds both directions, as a network that loses every packet does.
    Silence,
    /// Closes every connection and refuses new ones.
    Cut,
    /// Refuses new connections. Existing ones work.
    Refuse,
    /// Closes the existing connections. New ones work.
    CloseExisting,
    /// Holds both directions of the existing connections. New ones work.
    SilenceExisting,
}

/// What a [`Proxy`] has seen, over all its endpoints.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bursts of bytes delivered to a server. Commands sent together count once.
    pub requests: u64,
    /// Times that a server answered on a connection where the client spoke last.
    pub round_trips: u64,
    /// Connections accepted so far.
    pub connections: u64,
    /// Connections open now.
    pub open_connections: u64,
    /// Bursts from clients that a fault has held back or discarded.
    pub stopped_requests: u64,
    /// Bursts from servers that a fault has held back or discarded.
    pub stopped_replies: u64,
}

/// Loopback listeners in front of a store's endpoints, all under one control.
///
/// A fault is in force when the method that sets it returns. Dropping the proxy closes everything.
pub struct Proxy {
    addresses: Vec<SocketAddr>,
    state: watch::Sender<State>,
}

impl Proxy {
    /// Opens one listener for each endpoint.
    pub fn open(endpoints: &[SocketAddr]) -> io::Result<Self> {
        Self::open_rewriting(endpoints, &[])
    }

    /// Like [`open`](Self::open), for servers that tell clients where to connect. In replies, an
    /// endpoint's port that directly follows one of `prefixes` becomes the port of its listener.
    /// The endpoints' ports must have five digits, so that lengths do not change.
    pub fn open_rewriting(endpoints: &[SocketAddr], prefixes: &[&str]) -> io::Result<Self> {
        let doors: Vec<Door> = endpoints
            .iter()
            .map(|_| Door::open())
            .collect::<Result<_, _>>()?;
        let addresses: Vec<_> = doors.iter().map(Door::address).collect();
        let rewrite = Arc::new(Rewrite::new(prefixes, endpoints, &addresses)?);
        let state = watch::Sender::new(State::new(doors));
        for (door, &endpoint) in endpoints.iter().enumerate() {
            RUNTIME.spawn(accept(state.clone(), door, endpoint, rewrite.clone()));
        }
        Ok(Self { addresses, state })
    }

    /// Where the proxy listens, in the order of the endpoints.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Starts a fault now.
    pub fn apply(&self, fault: Fault) {
        self.state.send_modify(|state| state.apply(fault));
    }

    /// Delivers this many more requests, then starts the fault, before the last one is answered.
    /// Replaces a fault that is still waiting for its turn.
    pub fn apply_after(&self, requests: u64, fault: Fault) {
        self.state
            .send_modify(|state| state.apply_after(requests, fault));
    }

    /// Whether a fault given to [`apply_after`](Self::apply_after) is still waiting for its turn.
    pub fn is_armed(&self) -> bool {
        self.state.borrow().is_armed()
    }

    /// Ends every fault, including one still waiting, and lets go of what was held back.
    ///
    /// # Panics
    ///
    /// If the system will not let the proxy listen again.
    pub fn restore(&self) {
        self.state
            .send_modify(|state| state.restore().expect("the proxy listens again"));
    }

    /// The counts so far.
    pub fn traffic(&self) -> Traffic {
        self.state.borrow().traffic
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.send_modify(State::shut_down);
    }
}

async fn accept(
    state: watch::Sender<State>,
    door: usize,
    endpoint: SocketAddr,
    rewrite: Arc<Rewrite>,
) {
    let mut changes = state.subscribe();
    while !changes.borrow_and_update().is_shut_down() {
        let next = poll_fn(|cx| match state.borrow().listener(door) {
            Some(listener) => listener.poll_accept(cx),
            None => Poll::Pending,
        });
        tokio::select! {
            _ = changes.changed() => {}
            accepted = next => match accepted {
                Ok((client, _)) => {
                    tokio::spawn(connection::carry(state.clone(), client, endpoint, rewrite.clone()));
                }
                // Out of file descriptors, most likely: give the others time to close some.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            },
        }
    }
}

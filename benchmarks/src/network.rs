//! The link between clients and a server: loopback, or a proxy that holds replies back.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use distlock_testbed::Testbed;
use serde::Serialize;

use crate::stats::Summary;
use crate::workload::millis;

const DELAY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
pub(crate) enum Network {
    /// Every reply is held back for 1 ms
    #[serde(rename = "1ms")]
    #[value(name = "1ms")]
    Delayed,
    /// Straight to the server
    #[serde(rename = "loopback")]
    Loopback,
}

impl Network {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Delayed => "1 ms",
            Self::Loopback => "loopback",
        }
    }

    /// The address that leads to `server` over this network, until the process ends.
    fn route(self, server: SocketAddr) -> io::Result<SocketAddr> {
        match self {
            Self::Delayed => start_proxy(server),
            Self::Loopback => Ok(server),
        }
    }

    /// The median time for one byte to reach a server that echoes it, and to come back.
    pub(crate) fn round_trip_ms(self) -> Result<f64> {
        let echo = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let mut client = TcpStream::connect(self.route(echo.local_addr()?)?)?;
        let (server, _) = echo.accept()?;
        thread::spawn(move || io::copy(&mut &server, &mut &server));
        let round_trip = |_| {
            let start = Instant::now();
            client.write_all(&[0])?;
            client.read_exact(&mut [0])?;
            Ok(millis(start.elapsed()))
        };
        Ok(Summary::of((0..200).map(round_trip).collect::<Result<_>>()?).median)
    }
}

/// A store's one server, as clients reach it over one network.
pub(crate) struct Link<'a> {
    testbed: &'a Testbed,
    pub(crate) network: Network,
    pub(crate) server: SocketAddr,
    /// What clients dial.
    pub(crate) address: SocketAddr,
}

impl<'a> Link<'a> {
    pub(crate) async fn open(testbed: &'a Testbed, network: Network) -> Result<Self> {
        let server = testbed.endpoints().await?[0];
        Ok(Self {
            testbed,
            network,
            server,
            address: network.route(server)?,
        })
    }

    pub(crate) async fn url(&self, namespace: &str) -> Result<String> {
        Ok(self.reroute(&self.testbed.url(namespace).await?))
    }

    pub(crate) async fn bare_url(&self) -> Result<String> {
        Ok(self.reroute(&self.testbed.bare_url().await?))
    }

    fn reroute(&self, url: &str) -> String {
        url.replace(&self.server.to_string(), &self.address.to_string())
    }
}

struct Reply {
    due: Instant,
    client: Arc<TcpStream>,
    /// Empty once the server has closed.
    bytes: Vec<u8>,
}

/// It uses threads, because Tokio's timer rounds up to whole milliseconds.
fn start_proxy(server: SocketAddr) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let address = listener.local_addr()?;
    let (replies, held) = channel();
    thread::spawn(move || deliver(held));
    thread::spawn(move || {
        for client in listener.incoming() {
            if let Err(error) = client.and_then(|it| forward(it, server, replies.clone())) {
                eprintln!("The proxy to {server} dropped a connection: {error}");
            }
        }
    });
    Ok(address)
}

fn forward(client: TcpStream, server: SocketAddr, replies: Sender<Reply>) -> io::Result<()> {
    let (client, server) = (Arc::new(client), Arc::new(TcpStream::connect(server)?));
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (from, to) = (client.clone(), server.clone());
    thread::spawn(move || {
        read_each(&from, |bytes| (&*to).write_all(bytes).is_ok());
        _ = to.shutdown(Shutdown::Both);
    });
    thread::spawn(move || {
        let hold = |bytes: &[u8]| {
            let reply = Reply {
                due: Instant::now() + DELAY,
                client: client.clone(),
                bytes: bytes.to_vec(),
            };
            replies.send(reply).is_ok()
        };
        read_each(&server, hold);
        hold(&[]);
    });
    Ok(())
}

/// Ends with the stream, or when `take` gives false.
fn read_each(mut stream: &TcpStream, take: impl Fn(&[u8]) -> bool) {
    let mut buffer = [0; 64 * 1024];
    while let Ok(length @ 1..) = stream.read(&mut buffer) {
        if !take(&buffer[..length]) {
            return;
        }
    }
}

/// All replies are held equally long, so they arrive here in the order in which they are due.
fn deliver(held: Receiver<Reply>) {
    for reply in held {
        thread::sleep(reply.due.saturating_duration_since(Instant::now()));
        if reply.bytes.is_empty() || (&*reply.client).write_all(&reply.bytes).is_err() {
            _ = reply.client.shutdown(Shutdown::Both);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_trip_through_the_proxy_takes_at_least_the_delay() {
        assert!(Network::Delayed.round_trip_ms().unwrap() >= millis(DELAY));
    }
}

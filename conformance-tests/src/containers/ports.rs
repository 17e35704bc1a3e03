//! Loopback ports that stay ours while their server is down.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result};

/// Five digits, so that a link can rewrite them, and below the range that the system hands out.
const PORTS: Range<u16> = 12_000..32_000;

/// Holding the UDP port of the same number keeps every other site, in any process, off ours.
pub(super) struct Reservation {
    pub(super) address: SocketAddr,
    _marker: UdpSocket,
}

pub(super) fn reserve() -> Result<Reservation> {
    let attempt = |_| {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, fastrand::u16(PORTS)));
        let marker = UdpSocket::bind(address).ok()?;
        TcpListener::bind(address).ok()?;
        Some(Reservation {
            address,
            _marker: marker,
        })
    };
    (0..1000).find_map(attempt).context("no free loopback port")
}

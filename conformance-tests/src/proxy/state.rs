//! The faults in force on one proxy, and its listeners.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};

use super::{Direction, Fault, RUNTIME, Traffic};

/// What happens to the next bytes of one direction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flow {
    Deliver { delay: Duration },
    Hold,
    Drop,
}

const FREE: Flow = Flow::Deliver {
    delay: Duration::ZERO,
};

/// The faults that stick to one connection.
#[derive(Default)]
struct Damage {
    silenced: bool,
    has_gap: [bool; 2],
}

pub(super) struct State {
    pub(super) traffic: Traffic,
    doors: Vec<Door>,
    flows: [Flow; 2],
    /// By connection number. Removing an entry closes its connection.
    open: HashMap<u64, Damage>,
    /// A fault, and the request count at which it starts.
    armed: Option<(u64, Fault)>,
}

impl State {
    pub(super) fn new(doors: Vec<Door>) -> Self {
        let (traffic, open) = Default::default();
        Self {
            traffic,
            doors,
            flows: [FREE; 2],
            open,
            armed: None,
        }
    }

    pub(super) fn apply(&mut self, fault: Fault) {
        match fault {
            Fault::Delay(way, delay) => self.flows[way as usize] = Flow::Deliver { delay },
            Fault::Hold(way) => self.flows[way as usize] = Flow::Hold,
            Fault::Drop(way) => self.flows[way as usize] = Flow::Drop,
            Fault::Silence => self.flows = [Flow::Hold; 2],
            Fault::Cut => {
                self.apply(Fault::Refuse);
                self.apply(Fault::CloseExisting);
            }
            Fault::Refuse => self.doors.iter_mut().for_each(|door| door.listener = None),
            Fault::CloseExisting => self.open.clear(),
            Fault::SilenceExisting => self.open.values_mut().for_each(|it| it.silenced = true),
        }
    }

    pub(super) fn apply_after(&mut self, requests: u64, fault: Fault) {
        self.armed = Some((self.traffic.requests.saturating_add(requests), fault));
        self.apply_if_due();
    }

    /// Returns whether a fault started.
    pub(super) fn apply_if_due(&mut self) -> bool {
        let due = self.armed.take_if(|(at, _)| *at <= self.traffic.requests);
        due.map(|(_, fault)| self.apply(fault)).is_some()
    }

    pub(super) fn is_armed(&self) -> bool {
        self.armed.is_some()
    }

    pub(super) fn restore(&mut self) -> io::Result<()> {
        self.armed = None;
        self.flows = [FREE; 2];
        self.open
            .retain(|_, damage| !damage.has_gap.contains(&true));
        self.open
            .values_mut()
            .for_each(|damage| damage.silenced = false);
        self.doors.iter_mut().try_for_each(Door::listen)
    }

    pub(super) fn shut_down(&mut self) {
        self.doors.clear();
        self.open.clear();
    }

    pub(super) fn is_shut_down(&self) -> bool {
        self.doors.is_empty()
    }

    pub(super) fn listener(&self, door: usize) -> Option<&TcpListener> {
        self.doors.get(door)?.listener.as_ref()
    }

    /// Numbers a new connection, unless the proxy began refusing just after accepting it.
    pub(super) fn admit(&mut self) -> Option<u64> {
        self.listener(0)?;
        self.traffic.connections += 1;
        self.traffic.open_connections += 1;
        self.open
            .insert(self.traffic.connections, Damage::default());
        Some(self.traffic.connections)
    }

    pub(super) fn forget(&mut self, connection: u64) {
        self.open.remove(&connection);
        self.traffic.open_connections -= 1;
    }

    pub(super) fn is_open(&self, connection: u64) -> bool {
        self.open.contains_key(&connection)
    }

    pub(super) fn flow(&self, connection: u64, way: Direction) -> Flow {
        match self.open.get(&connection) {
            Some(damage) if damage.has_gap[way as usize] => Flow::Drop,
            Some(damage) if !damage.silenced => self.flows[way as usize],
            _ => Flow::Hold,
        }
    }

    pub(super) fn note_gap(&mut self, connection: u64, way: Direction) {
        if let Some(damage) = self.open.get_mut(&connection) {
            damage.has_gap[way as usize] = true;
        }
    }
}

/// A port that can stop listening, so that connections are really refused, and start again.
pub(super) struct Door {
    address: SocketAddr,
    /// Never listens. It keeps the system from giving the port away meanwhile.
    _reservation: TcpSocket,
    listener: Option<TcpListener>,
}

impl Door {
    pub(super) fn open() -> io::Result<Self> {
        let reservation = bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = reservation.local_addr()?;
        let mut door = Self {
            address,
            _reservation: reservation,
            listener: None,
        };
        door.listen()?;
        Ok(door)
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    fn listen(&mut self) -> io::Result<()> {
        if self.listener.is_none() {
            let _context = RUNTIME.enter();
            self.listener = Some(bind(self.address)?.listen(1024)?);
        }
        Ok(())
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    #[cfg(unix)]
    socket.set_reuseport(true)?;
    socket.bind(address)?;
    Ok(socket)
}

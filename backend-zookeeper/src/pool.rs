//! A few sessions, and which of them a claim lives in.
//!
//! A session has one timeout, and that is all that frees the locks of a dead process. So a claim
//! goes in a session whose timeout is as near its lease as can be had, and never above it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use distlock_core::{Error, Result};
use parking_lot::Mutex;

use crate::bounds::Bounds;
use crate::connection::{Connection, End};
use crate::options::Options;
use crate::session::Session;

/// One more is opened, with the least timeout, for a lease shorter than all of theirs.
const MAX_SESSIONS: usize = 8;

/// The transaction that ends a session names all its nodes. Past 2 MiB the servers cannot read it
/// back, from a peer or from their own log (ZOOKEEPER-4306).
const MAX_PATH_BYTES: usize = 1_800_000;

pub(crate) struct Pool {
    pub(crate) options: Arc<Options>,
    pub(crate) bounds: Bounds,
    members: Mutex<Vec<Arc<Member>>>,
}

struct Member {
    session: Session,
    path_bytes: AtomicUsize,
    draining: AtomicBool,
}

impl Member {
    fn is_idle(&self) -> bool {
        self.path_bytes.load(Relaxed) == 0
    }

    fn has_room(&self, bytes: usize) -> bool {
        !self.draining.load(Relaxed) && self.path_bytes.load(Relaxed) + bytes <= MAX_PATH_BYTES
    }
}

/// Room for one node in a session, which it keeps open.
pub(crate) struct Seat {
    member: Arc<Member>,
    bytes: usize,
}

impl Seat {
    fn new(member: &Arc<Member>, bytes: usize) -> Self {
        member.path_bytes.fetch_add(bytes, Relaxed);
        Self {
            member: member.clone(),
            bytes,
        }
    }

    pub(crate) fn session(&self) -> &Session {
        &self.member.session
    }

    /// Has the session take no new claims and close after its last, for a node that cannot be deleted.
    pub(crate) fn drain(&self) {
        self.member.draining.store(true, Relaxed);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.member.path_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl Pool {
    pub(crate) fn new(options: Arc<Options>, bounds: Bounds) -> Self {
        Self {
            options,
            bounds,
            members: Mutex::default(),
        }
    }

    pub(crate) fn seat(&self, lease: Duration, path_length: usize) -> Result<Seat> {
        let bytes = path_length + size_of::<i32>();
        let wanted = self.bounds.timeout_for(lease);
        self.tidy();
        let mut members = self.members.lock();
        let nearest = (members.iter())
            .filter(|member| member.session.timeout <= wanted && member.has_room(bytes))
            .max_by_key(|member| member.session.timeout)
            .map(|member| Seat::new(member, bytes));
        let nearest = match nearest {
            Some(seat) if seat.session().timeout >= wanted * 9 / 10 => return Ok(seat),
            other => other,
        };
        while members.len() >= MAX_SESSIONS
            && let Some(idle) = members.iter().position(|member| member.is_idle())
        {
            members.remove(idle);
        }
        let timeout = match nearest {
            _ if members.len() < MAX_SESSIONS => wanted,
            Some(seat) => return Ok(seat),
            None if members.len() == MAX_SESSIONS => self.bounds.least,
            None => {
                return Err(Error::unsupported(format!(
                    "this client's ZooKeeper sessions are full: each takes {MAX_PATH_BYTES} bytes of claims' paths"
                )));
            }
        };
        let member = Arc::new(Member {
            session: Session::new(timeout, self.bounds.report_delay(), self.options.clone()),
            path_bytes: AtomicUsize::new(0),
            draining: AtomicBool::new(false),
        });
        members.push(member.clone());
        Ok(Seat::new(&member, bytes))
    }

    /// A connection for requests that make no claim, good for as long as the seat is kept.
    pub(crate) async fn visit(&self) -> Result<(Seat, Arc<Connection>)> {
        loop {
            self.tidy();
            let longest = (self.members.lock().iter())
                .max_by_key(|member| member.session.timeout)
                .map(|member| Seat::new(member, 1));
            let seat = longest.map_or_else(|| self.seat(Duration::MAX, 0), Ok)?;
            if let Some(connection) = seat.session().connection().await? {
                return Ok((seat, connection));
            }
        }
    }

    pub(crate) fn open_connection(&self) -> Option<Arc<Connection>> {
        let members = self.members.lock();
        (members.iter()).find_map(|member| member.session.open_connection())
    }

    pub(crate) fn hang_up(&self) {
        let members = self.members.lock();
        members.iter().for_each(|member| member.session.hang_up());
    }

    /// Lets go of the sessions that are over or have drained.
    pub(crate) fn tidy(&self) {
        self.members.lock().retain(|member| {
            !(member.session.is_over() || (member.draining.load(Relaxed) && member.is_idle()))
        });
    }

    /// Starts to close the sessions that have no claims.
    pub(crate) fn close_idle(&self) -> Vec<End> {
        (self.members.lock())
            .extract_if(.., |member| member.is_idle())
            .filter_map(|member| member.session.end_of_connection())
            .collect()
    }
}

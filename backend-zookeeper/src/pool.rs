//! A few sessions, and which of them a claim lives in.
//!
//! A session has one timeout, and that is all that frees the locks of a dead process. So a claim
//! goes in a session whose timeout is as near its lease as can be had, and never above it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use distlock_core::{Error, Result};
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;

use crate::bounds::Bounds;
use crate::connection::Connection;
use crate::driver_task::DriverTask;
use crate::error::{is_refusal, translate};
use crate::options::Options;
use crate::session::Session;

/// One more is opened, with the least timeout, for a lease shorter than all of theirs.
const MAX_SESSIONS: usize = 8;

/// The transaction that ends a session names all its nodes. Past 2 MiB the servers cannot read it
/// back, from a peer or from their own log (ZOOKEEPER-4306).
const MAX_PATH_BYTES: usize = 1_800_000;

pub(crate) struct Pool {
    options: Arc<Options>,
    pub(crate) bounds: Bounds,
    members: Mutex<Vec<Arc<Member>>>,
    /// The connection that measured the bounds. It stays open until a session has another, so that
    /// a server that fills up meanwhile still has room for this client.
    first_connection: Mutex<Option<Arc<Connection>>>,
}

struct Member {
    session: Arc<Session>,
    path_bytes: AtomicUsize,
    draining: AtomicBool,
}

impl Member {
    fn is_idle(&self) -> bool {
        self.path_bytes.load(Relaxed) == 0
    }

    fn is_connected(&self) -> bool {
        self.session.current().is_some()
    }

    fn can_take(&self, timeout: Duration, bytes: usize) -> bool {
        self.session.timeout <= timeout
            && !self.draining.load(Relaxed)
            && self.path_bytes.load(Relaxed) + bytes <= MAX_PATH_BYTES
    }
}

/// Room for one node in a session, which it keeps open.
pub(crate) struct Reservation {
    member: Arc<Member>,
    bytes: usize,
}

impl Reservation {
    fn new(member: &Arc<Member>, bytes: usize) -> Self {
        member.path_bytes.fetch_add(bytes, Relaxed);
        Self {
            member: member.clone(),
            bytes,
        }
    }

    /// In the session with the longest timeout among `members`.
    fn longest<'a>(members: impl Iterator<Item = &'a Arc<Member>>, bytes: usize) -> Option<Self> {
        let longest = members.max_by_key(|member| member.session.timeout)?;
        Some(Self::new(longest, bytes))
    }

    pub(crate) fn session(&self) -> &Arc<Session> {
        &self.member.session
    }

    /// Has the session take no new claims and close after its last, for a node that cannot be deleted.
    pub(crate) fn drain(&self) {
        self.member.draining.store(true, Relaxed);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.member.path_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl Pool {
    pub(crate) async fn open(options: Arc<Options>) -> Result<Self> {
        let (bounds, connection) = Bounds::measure(&options).await?;
        Ok(Self {
            options,
            bounds,
            members: Mutex::default(),
            first_connection: Mutex::new(Some(connection)),
        })
    }

    /// Room for a claim, in a session that is connected.
    ///
    /// If the server is full, the client makes do with the connections that it has: it closes its
    /// idle ones to make room, or else uses a session with a shorter timeout.
    pub(crate) async fn reserve(&self, lease: Duration, path_length: usize) -> Result<Reservation> {
        let bytes = path_length + size_of::<i32>();
        let wanted = self.bounds.timeout_for(lease);
        loop {
            let reservation = self.choose(wanted, bytes)?;
            if reservation.member.is_connected() {
                return Ok(reservation);
            }
            match reservation.session().exchange(|_| async { Ok(()) }).await {
                Ok(Some(())) => {
                    self.first_connection.lock().take();
                    return Ok(reservation);
                }
                Ok(None) => {}
                Err(error) if !error.is_server_full() => return Err(error),
                Err(error) => {
                    if !self.close_idle().await {
                        let members = self.members.lock();
                        let usable = (members.iter())
                            .filter(|it| it.is_connected() && it.can_take(wanted, bytes));
                        return Reservation::longest(usable, bytes).ok_or(error);
                    }
                }
            }
        }
    }

    fn choose(&self, wanted: Duration, bytes: usize) -> Result<Reservation> {
        self.remove_finished();
        let mut members = self.members.lock();
        let usable = members.iter().filter(|it| it.can_take(wanted, bytes));
        let nearest = match Reservation::longest(usable, bytes) {
            Some(near) if near.session().timeout >= wanted * 9 / 10 => return Ok(near),
            other => other,
        };
        while members.len() >= MAX_SESSIONS
            && let Some(idle) = members.iter().position(|member| member.is_idle())
        {
            members.remove(idle);
        }
        let timeout = match nearest {
            _ if members.len() < MAX_SESSIONS => wanted,
            Some(reservation) => return Ok(reservation),
            None if members.len() == MAX_SESSIONS => self.bounds.least,
            None => {
                return Err(Error::unsupported(format!(
                    "this client's ZooKeeper sessions are full: each takes {MAX_PATH_BYTES} bytes of claims' paths"
                )));
            }
        };
        let session = Session::new(timeout, self.bounds.report_delay(), self.options.clone());
        let member = Arc::new(Member {
            session: Arc::new(session),
            path_bytes: AtomicUsize::new(0),
            draining: AtomicBool::new(false),
        });
        members.push(member.clone());
        Ok(Reservation::new(&member, bytes))
    }

    /// Runs requests that make no claim, on a connection that is open already if there is one.
    pub(crate) async fn exchange<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce(Arc<Connection>) -> F,
    ) -> Result<T> {
        let connected =
            Reservation::longest(self.members.lock().iter().filter(|it| it.is_connected()), 1);
        let reservation = match connected {
            Some(reservation) => reservation,
            None => self.reserve(Duration::MAX, 0).await?,
        };
        let outcome = reservation.session().exchange(work).await?;
        outcome.ok_or_else(|| translate(zookeeper_client::Error::SessionExpired))
    }

    /// Makes a round trip in each session that has claims, or else in any.
    pub(crate) async fn ping(&self) -> Result<()> {
        let ping = |connection: Arc<Connection>| async move {
            match connection.ask(connection.client.check_stat("/")).await {
                Err(error) if !is_refusal(&error) => Err(translate(error)),
                _ => Ok(()),
            }
        };
        let in_use: Vec<_> = (self.members.lock().iter())
            .filter(|member| !member.is_idle())
            .map(|member| member.session.clone())
            .collect();
        let pings = Vec::from_iter(in_use.iter().map(|session| session.exchange(ping)));
        match try_join_all(pings).await?.contains(&Some(())) {
            true => Ok(()),
            false => self.exchange(ping).await,
        }
    }

    pub(crate) fn open_connection(&self) -> Option<Arc<Connection>> {
        let members = self.members.lock();
        members.iter().find_map(|member| member.session.current())
    }

    pub(crate) fn reconnect(&self) {
        let members = self.members.lock();
        members.iter().for_each(|member| member.session.reconnect());
    }

    /// Lets go of the sessions that have expired or drained.
    pub(crate) fn remove_finished(&self) {
        self.members.lock().retain(|member| {
            !(member.session.is_expired() || (member.draining.load(Relaxed) && member.is_idle()))
        });
    }

    /// Closes the sessions that have no claims, and says whether any of them was connected.
    pub(crate) async fn close_idle(&self) -> bool {
        let closing: Vec<_> = (self.members.lock())
            .extract_if(.., |member| member.is_idle())
            .filter_map(|member| member.session.current())
            .chain(self.first_connection.lock().take())
            .map(|connection| connection.task.clone())
            .collect();
        join_all(closing.iter().map(DriverTask::stopped)).await;
        !closing.is_empty()
    }
}

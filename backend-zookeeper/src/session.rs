//! One ZooKeeper session, across its connections.

use std::sync::Arc;
use std::time::{Duration, Instant};

use distlock_core::Result;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::sync::Notify;
use zookeeper_client::Error as ZkError;

use crate::connection::{Connection, End};
use crate::error::{ZkResult, translate};
use crate::options::Options;

/// A link that showed life this recently is not the one that left a request unanswered.
const RECENT: Duration = Duration::from_millis(300);

/// Opened on first use, and closed on drop.
pub(crate) struct Session {
    /// The timeout asked for. [`Connection::client`] has the one granted.
    pub(crate) timeout: Duration,
    report_delay: Duration,
    options: Arc<Options>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The latest connection, which may have ended.
    connection: Option<Arc<Connection>>,
    dial: Option<Dial>,
    over: bool,
}

#[derive(Clone)]
struct Dial {
    outcome: Shared<BoxFuture<'static, ZkResult<Arc<Connection>>>>,
    started: Instant,
    give_up: Arc<Notify>,
}

impl State {
    fn open_connection(&self) -> Option<Arc<Connection>> {
        self.connection.clone().filter(|it| it.ended_at().is_none())
    }

    fn is_over(&mut self) -> bool {
        // By then no claim of it is valid, and it expires unless it is resumed.
        self.over |= self.connection.as_ref().is_some_and(|last| {
            (last.ended_at()).is_some_and(|at| at.elapsed() > last.client.session_timeout())
        });
        self.over
    }
}

impl Session {
    pub(crate) fn new(timeout: Duration, report_delay: Duration, options: Arc<Options>) -> Self {
        Self {
            timeout,
            report_delay,
            options,
            state: Mutex::default(),
        }
    }

    /// The present connection, or a new one. From then on the servers refuse whatever comes late
    /// over an earlier one.
    ///
    /// `None` if the session is over, and its nodes gone or about to go.
    pub(crate) async fn connection(&self) -> Result<Option<Arc<Connection>>> {
        let dial = {
            let mut state = self.state.lock();
            if state.is_over() {
                return Ok(None);
            }
            if let Some(open) = state.open_connection() {
                return Ok(Some(open));
            }
            let last = state.connection.clone();
            state.dial.get_or_insert_with(|| self.dial(last)).clone()
        };
        let outcome = dial.outcome.await;
        let mut state = self.state.lock();
        let ours = |present: &mut Dial| Arc::ptr_eq(&present.give_up, &dial.give_up);
        if state.dial.take_if(ours).is_some() {
            match &outcome {
                Ok(connection) => state.connection = Some(connection.clone()),
                Err(error) => state.over |= *error == ZkError::SessionExpired,
            }
        }
        if state.over {
            return Ok(None);
        }
        outcome.map(Some).map_err(translate)
    }

    fn dial(&self, last: Option<Arc<Connection>>) -> Dial {
        let (options, report_delay) = (self.options.clone(), self.report_delay);
        let mut connector = options.connector(self.timeout);
        if let Some(last) = last {
            connector = connector.with_session(last.client.session().clone());
        }
        let give_up = Arc::new(Notify::new());
        let given_up = give_up.clone();
        let outcome = async move {
            tokio::select! {
                opened = Connection::open(connector, options, report_delay) => opened.map(Arc::new),
                () = given_up.notified() => Err(ZkError::Timeout),
            }
        };
        Dial {
            outcome: outcome.boxed().shared(),
            started: Instant::now(),
            give_up,
        }
    }

    pub(crate) fn open_connection(&self) -> Option<Arc<Connection>> {
        self.state.lock().open_connection()
    }

    pub(crate) fn end_of_connection(&self) -> Option<End> {
        self.open_connection().map(|open| open.end())
    }

    pub(crate) fn is_over(&self) -> bool {
        self.state.lock().is_over()
    }

    /// Gives up a connection that may have gone silent, or the attempt to open one.
    pub(crate) fn hang_up(&self) {
        let state = self.state.lock();
        if let Some(dial) = state
            .dial
            .as_ref()
            .filter(|it| it.started.elapsed() > RECENT)
        {
            dial.give_up.notify_one();
        }
        if let Some(open) = state
            .open_connection()
            .filter(|it| it.silent_for() > RECENT)
        {
            open.cut();
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(connection) = &self.state.get_mut().connection {
            connection.close_on_drop();
        }
    }
}

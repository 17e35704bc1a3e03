//! Sends requests to one server in batches, as runs of the Lua script.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use distlock_core::backend::{
    Batcher, Carrier, Dialer, ManagedConnection, Priority, Waiters, Wakeup, async_trait,
};
use distlock_core::{Error, Result};
use redis::{Cmd, FromRedisValue, Pipeline, Value, cmd};
use uuid::Uuid;

use crate::address::Address;
use crate::connection::{Connection, RedisDialer, query};
use crate::error::{from_driver, no_longer_primary};
use crate::options::Options;
use crate::script::{self, Eval, Request, Verb};

/// With several small batches under way, the client, the network and the server work at once.
const LANES: usize = 16;
const MAX_BATCH: usize = 16;

/// `WAIT` blocks its connection, so batches that end with it take turns, and should be few.
const REPLICATED_LANES: usize = 2;
const MAX_REPLICATED_BATCH: usize = 128;

/// The reads of watches cost a server at most eight round trips a second.
const WATCH_INTERVAL: Duration = Duration::from_millis(125);
const MAX_WATCH_BATCH: usize = 4096;

/// Other clients wait while a script runs.
const MAX_REQUESTS_PER_CALL: usize = 128;

/// Below the least time that the client gives a request, so that slow replicas are not taken for
/// a dead connection.
const REPLICA_WAIT_MILLIS: u32 = 300;

/// What a primary answers once it has become a replica.
const DEMOTED: [&str; 3] = ["READONLY", "LOADING", "MASTERDOWN"];

/// A managed connection to one server, and the requests that wait for it.
pub(crate) struct BatchedConnection {
    server: Arc<Server>,
    requests: Batcher<ScriptCarrier>,
    watches: Batcher<ScriptCarrier>,
}

/// The script's answer to one request.
pub(crate) struct Reply {
    pub(crate) value: Value,
    /// Whether as many replicas as the connection waits for have what the request wrote.
    is_replicated: bool,
    pub(crate) connection: Arc<Connection>,
    /// For a claim that queues. It was registered before the request left, so it misses nothing.
    pub(crate) wakeup: Option<Wakeup>,
}

struct ScriptCarrier {
    server: Arc<Server>,
    interval: Option<Duration>,
}

struct Server {
    managed: ManagedConnection<RedisDialer>,
    min_replicas: u16,
    is_closed: AtomicBool,
}

impl BatchedConnection {
    pub(crate) fn new(options: Arc<Options>, address: Address, min_replicas: u16) -> Self {
        let login = options.access.login.clone();
        let dialer = RedisDialer {
            options,
            address,
            listener_id: Uuid::new_v4().simple().to_string(),
            waiters: Waiters::default(),
        };
        let server = Arc::new(Server {
            managed: ManagedConnection::new(dialer, login),
            min_replicas,
            is_closed: AtomicBool::new(false),
        });
        let carrier = |interval| ScriptCarrier {
            server: server.clone(),
            interval,
        };
        let (lanes, max_batch) = match min_replicas {
            0 => (LANES, MAX_BATCH),
            _ => (REPLICATED_LANES, MAX_REPLICATED_BATCH),
        };
        Self {
            requests: Batcher::new(carrier(None), lanes, max_batch),
            watches: Batcher::new(carrier(Some(WATCH_INTERVAL)), 1, MAX_WATCH_BATCH),
            server,
        }
    }

    pub(crate) fn managed(&self) -> &ManagedConnection<RedisDialer> {
        &self.server.managed
    }

    pub(crate) fn address(&self) -> &Address {
        &self.managed().dialer().address
    }

    pub(crate) async fn send(&self, request: Request) -> Result<Reply> {
        let wakeup = match &request.verb {
            Verb::Acquire(claim) if claim.queues() => Some(self.waiters().register(claim)),
            _ => None,
        };
        let reply = match request.verb {
            Verb::Watch => self.watches.submit(request).await?,
            // One more `WAIT` would delay the others.
            _ if self.server.min_replicas > 0 => self.requests.submit(request).await?,
            _ => self.requests.carry_or_submit(request).await?,
        };
        let reply = reply.map_err(|error| error.with_server(self.managed().dialer().server()))?;
        Ok(Reply { wakeup, ..reply })
    }

    pub(crate) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        let ask =
            |connection: Arc<Connection>| async move { query(&connection.driver, command).await };
        self.managed().exchange(ask).await
    }

    pub(crate) fn reconnect(&self) {
        if self.managed().reconnect() {
            self.waiters().wake_all();
        }
    }

    /// For a server that is no longer a primary. It may not know that itself, and would go on
    /// granting, so the requests that still wait fail and do not dial it again.
    pub(crate) fn close(&self) {
        self.server.is_closed.store(true, Ordering::Release);
        self.managed().disconnect();
        self.waiters().wake_all();
    }

    fn waiters(&self) -> &Waiters {
        &self.managed().dialer().waiters
    }
}

#[async_trait]
impl Carrier for ScriptCarrier {
    type Request = Request;
    type Reply = Result<Reply>;

    async fn carry(&self, batch: Vec<Request>) -> Result<Vec<Result<Reply>>> {
        let server = &self.server;
        if server.is_closed.load(Ordering::Acquire) {
            return Err(no_longer_primary().with_server(server.managed.dialer().server()));
        }
        let run = |connection| server.run(connection, &batch);
        server.managed.exchange(run).await
    }

    fn priority(&self, request: &Request) -> Priority {
        match request.verb {
            Verb::Renew(_) => Priority::Renewal,
            Verb::Release { .. } | Verb::Evict(_) => Priority::Release,
            Verb::Acquire(_) | Verb::Inspect | Verb::Watch => Priority::Other,
        }
    }

    fn interval(&self) -> Option<Duration> {
        self.interval
    }
}

impl Server {
    /// Sends again only calls that the server has refused to start.
    async fn run(
        &self,
        connection: Arc<Connection>,
        batch: &[Request],
    ) -> Result<Vec<Result<Reply>>> {
        let mut values = vec![Value::Nil; batch.len()];
        let mut calls = self.group(batch);
        let (mut is_replicated, mut has_loaded) = (false, false);
        let mut eval = Eval::ByHash;
        while !calls.is_empty() {
            let answers;
            (answers, is_replicated) = self.round_trip(&connection, batch, &calls, eval).await?;
            let mut lacks_script = false;
            for (call, answer) in std::mem::take(&mut calls).into_iter().zip(answers) {
                match answer {
                    Value::Array(items) => {
                        (call.into_iter().zip(items)).for_each(|(at, item)| values[at] = item);
                    }
                    _ if has_code(&answer, &["NOSCRIPT"]) && !has_loaded => {
                        lacks_script = true;
                        calls.push(call);
                    }
                    // One key that is forbidden, or is being moved, must not fail the others.
                    _ if has_code(&answer, &["NOPERM", "TRYAGAIN"]) && call.len() > 1 => {
                        calls.extend(call.into_iter().map(|at| vec![at]));
                    }
                    _ => call.into_iter().for_each(|at| values[at] = answer.clone()),
                }
            }
            if lacks_script {
                // Some servers hide SCRIPT, and some users may run it but not EVAL.
                if query::<()>(&connection.driver, &script::load())
                    .await
                    .is_err()
                {
                    eval = Eval::BySource;
                }
                has_loaded = true;
            }
        }
        let reply = |value| match value {
            Value::ServerError(error) => Err(from_driver(error)),
            value => Ok(Reply {
                value,
                is_replicated,
                connection: connection.clone(),
                wakeup: None,
            }),
        };
        Ok(values.into_iter().map(reply).collect())
    }

    /// The positions of the requests that can share a call: on a cluster, those of one slot.
    fn group(&self, batch: &[Request]) -> Vec<Vec<usize>> {
        if !self.managed.dialer().options.is_cluster() {
            let starts = (0..batch.len()).step_by(MAX_REQUESTS_PER_CALL);
            let call = |start| (start..batch.len()).take(MAX_REQUESTS_PER_CALL).collect();
            return starts.map(call).collect();
        }
        let mut by_slot = BTreeMap::<_, Vec<_>>::new();
        for (at, request) in batch.iter().enumerate() {
            let alone = request.is_redirected.then_some(at);
            by_slot
                .entry((request.keys.slot, alone))
                .or_default()
                .push(at);
        }
        let calls = (by_slot.values()).flat_map(|all| all.chunks(MAX_REQUESTS_PER_CALL));
        calls.map(<[_]>::to_vec).collect()
    }

    /// The answer to each call, and whether enough replicas have followed.
    async fn round_trip(
        &self,
        connection: &Arc<Connection>,
        batch: &[Request],
        calls: &[Vec<usize>],
        eval: Eval,
    ) -> Result<(Vec<Value>, bool)> {
        let dialer = self.managed.dialer();
        let mut pipeline = Pipeline::with_capacity(calls.len() + 1);
        let mut positions = Vec::with_capacity(calls.len());
        for call in calls {
            let requests: Vec<_> = call.iter().map(|&at| &batch[at]).collect();
            if requests[0].is_redirected {
                pipeline.add_command(cmd("ASKING"));
            }
            positions.push(pipeline.len());
            let call = script::call(eval, &dialer.options, &dialer.listener_id, &requests);
            pipeline.add_command(call);
        }
        if self.min_replicas > 0 {
            (pipeline.cmd("WAIT").arg(self.min_replicas)).arg(REPLICA_WAIT_MILLIS);
        }
        let mut driver = connection.driver.clone();
        let sending = driver.send_packed_commands(&pipeline, 0, pipeline.len());
        let mut answers = sending.await.map_err(from_driver)?;
        if answers.iter().any(is_from_demoted_server) {
            // The address may lead to the new primary by now.
            self.managed.discard(connection);
        }
        let is_replicated = match answers.pop_if(|_| self.min_replicas > 0) {
            None => true,
            Some(Value::Int(replicas)) => replicas >= self.min_replicas.into(),
            Some(Value::ServerError(error)) => return Err(from_driver(error)),
            Some(_) => false,
        };
        let answers = positions
            .into_iter()
            .map(|at| std::mem::take(&mut answers[at]));
        Ok((answers.collect(), is_replicated))
    }
}

impl Reply {
    pub(crate) fn parse<T: FromRedisValue>(self) -> Result<T> {
        T::from_redis_value(self.value).map_err(from_driver)
    }

    pub(crate) fn require_replicas(&self) -> Result<()> {
        self.is_replicated.then_some(()).ok_or_else(|| {
            Error::unavailable("fewer replicas than min_replicas acknowledged the write")
        })
    }
}

fn has_code(value: &Value, codes: &[&str]) -> bool {
    matches!(value, Value::ServerError(error) if codes.contains(&error.code()))
}

/// The server refuses either the whole call, or each request's first write.
fn is_from_demoted_server(answer: &Value) -> bool {
    match answer {
        Value::Array(items) => items.iter().any(|item| has_code(item, &DEMOTED)),
        refusal => has_code(refusal, &DEMOTED),
    }
}

//! One connection's worth of traffic to one server, sent in batches.

use std::collections::BTreeMap;
use std::sync::Arc;

use distlock_core::backend::{
    Batcher, Carrier, Priority, Progress, Redial, Waiters, Wakeup, async_trait,
};
use distlock_core::{Error, ErrorKind, Result};
use redis::{Cmd, FromRedisValue, Pipeline, Value, cmd};
use uuid::Uuid;

use crate::connection::{Address, Connection, query};
use crate::error::from_driver;
use crate::options::Options;
use crate::script::{self, Eval, Request, Verb};

/// With two batches under way, the server works on one while the client prepares the other.
const LANES: usize = 2;
const MAX_BATCH: usize = 128;

/// Below the least time that the client gives a request, so that slow replicas are not taken for
/// a dead connection.
const REPLICA_WAIT_MILLIS: u32 = 300;

/// What a primary answers once it has become a replica.
const DEMOTED: [&str; 3] = ["READONLY", "LOADING", "MASTERDOWN"];

pub(crate) struct Line(Batcher<Courier>);

/// The script's answer to one request.
pub(crate) struct Reply {
    pub(crate) value: Value,
    /// Whether as many replicas as the line asks for have what the request wrote.
    pub(crate) is_replicated: bool,
    pub(crate) connection: Arc<Connection>,
    /// For a claim that queues. It was installed before the request left, so it misses nothing.
    pub(crate) wakeup: Option<Wakeup>,
}

struct Courier {
    options: Arc<Options>,
    address: Address,
    min_replicas: u16,
    /// Outlives connections, so that a late request from an old one still names a live channel.
    listener_id: String,
    waiters: Waiters,
    connection: Redial<Connection>,
    progress: Progress,
}

impl Line {
    pub(crate) fn new(options: Arc<Options>, address: Address, min_replicas: u16) -> Self {
        let courier = Courier {
            options,
            address,
            min_replicas,
            listener_id: Uuid::new_v4().simple().to_string(),
            waiters: Waiters::default(),
            connection: Redial::default(),
            progress: Progress::default(),
        };
        Self(Batcher::new(courier, LANES, MAX_BATCH))
    }

    pub(crate) async fn connect(&self) -> Result<()> {
        self.0.carrier().connection().await.map(drop)
    }

    pub(crate) fn address(&self) -> &Address {
        &self.0.carrier().address
    }

    pub(crate) async fn send(&self, request: Request) -> Result<Reply> {
        let wakeup = match &request.verb {
            Verb::Acquire(claim) if claim.queues() => {
                Some(self.0.carrier().waiters.register(claim))
            }
            _ => None,
        };
        let reply = self.0.submit(request).await??;
        Ok(Reply { wakeup, ..reply })
    }

    pub(crate) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        let courier = self.0.carrier();
        let exchange = async {
            let connection = courier.connection().await?;
            query(&connection.driver, command)
                .await
                .inspect_err(|error| {
                    if error.kind() == ErrorKind::Unavailable {
                        courier.connection.discard(&connection);
                    }
                })
        };
        courier.progress.track(exchange).await
    }

    /// Leaves a healthy line alone, so that one dead server of a cluster disturbs no other.
    pub(crate) fn hang_up_if_stalled(&self) {
        if self.0.carrier().progress.is_stalled() {
            self.hang_up();
        }
    }

    pub(crate) fn hang_up(&self) {
        let courier = self.0.carrier();
        courier.connection.reset();
        courier.progress.give_up();
        self.0.abort();
        courier.waiters.wake_all();
    }
}

#[async_trait]
impl Carrier for Courier {
    type Request = Request;
    type Reply = Result<Reply>;

    async fn carry(&self, batch: Vec<Request>) -> Result<Vec<Result<Reply>>> {
        self.progress.track(self.run(&batch)).await
    }

    fn priority(&self, request: &Request) -> Priority {
        match request.verb {
            Verb::Renew(_) => Priority::Renewal,
            Verb::Release { .. } | Verb::Evict(_) => Priority::Release,
            Verb::Acquire(_) | Verb::Inspect => Priority::Other,
        }
    }
}

impl Courier {
    async fn connection(&self) -> Result<Arc<Connection>> {
        let open = || {
            self.progress.allow_for_dialing();
            let (id, waiters) = (&self.listener_id, &self.waiters);
            Box::pin(Connection::open(&self.options, &self.address, id, waiters))
        };
        let connection = self.connection.get(open).await?;
        if !connection.listener.is_deaf() {
            return Ok(connection);
        }
        self.connection.discard(&connection);
        self.connection.get(open).await
    }

    /// Sends again only calls that the server has refused to start.
    async fn run(&self, batch: &[Request]) -> Result<Vec<Result<Reply>>> {
        let connection = self
            .connection()
            .await
            .map_err(|error| error.with_unsent(true))?;
        let mut values = vec![Value::Nil; batch.len()];
        let mut calls = self.group(batch);
        let (mut is_replicated, mut has_loaded) = (false, false);
        let mut eval = Eval::ByHash;
        while !calls.is_empty() {
            let answers;
            (answers, is_replicated) = self.exchange(&connection, batch, &calls, eval).await?;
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
        if !self.options.is_cluster() {
            return vec![(0..batch.len()).collect()];
        }
        let mut by_slot = BTreeMap::<_, Vec<_>>::new();
        for (at, request) in batch.iter().enumerate() {
            let alone = request.is_redirected.then_some(at);
            by_slot
                .entry((request.keys.slot, alone))
                .or_default()
                .push(at);
        }
        by_slot.into_values().collect()
    }

    /// One round trip: the answer to each call, and whether enough replicas have followed.
    async fn exchange(
        &self,
        connection: &Arc<Connection>,
        batch: &[Request],
        calls: &[Vec<usize>],
        eval: Eval,
    ) -> Result<(Vec<Value>, bool)> {
        let mut pipeline = Pipeline::with_capacity(calls.len() + 1);
        let mut positions = Vec::with_capacity(calls.len());
        for call in calls {
            let requests: Vec<_> = call.iter().map(|&at| &batch[at]).collect();
            if requests[0].is_redirected {
                pipeline.add_command(cmd("ASKING"));
            }
            positions.push(pipeline.len());
            pipeline.add_command(script::call(
                eval,
                &self.options,
                &self.listener_id,
                &requests,
            ));
        }
        if self.min_replicas > 0 {
            (pipeline.cmd("WAIT").arg(self.min_replicas)).arg(REPLICA_WAIT_MILLIS);
        }
        let mut driver = connection.driver.clone();
        let sending = driver.send_packed_commands(&pipeline, 0, pipeline.len());
        let mut answers = sending.await.map_err(|error| {
            self.connection.discard(connection);
            from_driver(error)
        })?;
        if answers.iter().any(is_from_demoted_server) {
            // The address may lead to the new primary by now.
            self.connection.discard(connection);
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

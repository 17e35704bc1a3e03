//! The resource that the locks protect: a counter for each name, which checks tokens.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Mutex as AsyncMutex;
use tokio::task::JoinSet;

use crate::history::{AttemptId, Event, Name, Step, json_line};
use crate::run::Log;

/// A read, or a write if it has a value. The answer is the counter, or null for a stale token.
#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) attempt: AttemptId,
    pub(crate) name: Name,
    pub(crate) token: i64,
    pub(crate) value: Option<u64>,
}

#[derive(Default)]
struct Counter {
    value: u64,
    highest_token: i64,
}

type Counters = Arc<Mutex<HashMap<Name, Counter>>>;

pub(crate) async fn serve(listener: UnixListener, log: Log) -> Result<()> {
    let counters = Counters::default();
    let mut connections = JoinSet::new();
    loop {
        let (stream, _) = listener.accept().await?;
        // A connection fails when its worker is killed, which is no error here.
        connections.spawn(converse(stream, counters.clone(), log.clone()));
    }
}

async fn converse(mut stream: UnixStream, counters: Counters, log: Log) -> Result<()> {
    let (input, mut output) = stream.split();
    let mut lines = BufReader::new(input).lines();
    while let Some(line) = lines.next_line().await? {
        let answer = apply(serde_json::from_str(&line)?, &counters, &log);
        output.write_all(json_line(&answer).as_bytes()).await?;
    }
    Ok(())
}

fn apply(request: Request, counters: &Counters, log: &Log) -> Option<u64> {
    let mut counters = counters.lock();
    let counter = counters.entry(request.name).or_default();
    // A read raises the fence too. Otherwise a stale write could land between it and its own write.
    let accepted = request.token >= counter.highest_token;
    if accepted {
        counter.highest_token = request.token;
        counter.value = request.value.unwrap_or(counter.value);
    }
    if let Some(value) = request.value {
        let name = request.name;
        log.add(Event::Step(
            request.attempt,
            Step::Wrote {
                name,
                value,
                accepted,
            },
        ));
    }
    accepted.then_some(counter.value)
}

/// A worker's connection to the register. No fault touches it.
pub(crate) struct Register(AsyncMutex<BufReader<UnixStream>>);

impl Register {
    pub(crate) async fn connect(path: &Path) -> Result<Self> {
        let stream = UnixStream::connect(path).await?;
        Ok(Self(BufReader::new(stream).into()))
    }

    pub(crate) async fn send(&self, request: &Request) -> Result<Option<u64>> {
        let mut stream = self.0.lock().await;
        stream.write_all(json_line(request).as_bytes()).await?;
        let mut line = String::new();
        stream.read_line(&mut line).await?;
        serde_json::from_str(&line).context("the register has gone")
    }
}

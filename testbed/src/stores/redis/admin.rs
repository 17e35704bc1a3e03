//! Commands to one server, as its administrator.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use redis::{AsyncConnectionConfig, Client, Value};

use crate::address::PASSWORD;

/// The account that no test meddles with.
pub(super) const ADMIN: &str = "admin";

/// Runs a command, and returns the strings and numbers of its reply in order, without nesting.
pub(super) async fn call(server: SocketAddr, command: &[&str]) -> Result<Vec<String>> {
    // The driver's own time limits are too short for a busy machine.
    let patient = AsyncConnectionConfig::new()
        .set_connection_timeout(None)
        .set_response_timeout(None);
    let mut connection = Client::open(format!("redis://{ADMIN}:{PASSWORD}@{server}"))?
        .get_multiplexed_async_connection_with_config(&patient)
        .await?;
    let mut request = redis::cmd(command[0]);
    let reply = request
        .arg(&command[1..])
        .query_async(&mut connection)
        .await;
    flatten(reply.with_context(|| format!("{} failed", command[0]))?)
}

/// Runs a command whose reply is one value.
pub(super) async fn text(server: SocketAddr, command: &[&str]) -> Result<String> {
    Ok(call(server, command).await?.concat())
}

fn flatten(reply: Value) -> Result<Vec<String>> {
    Ok(match reply {
        Value::Nil => Vec::new(),
        Value::Array(items) => {
            let nested: Result<Vec<_>> = items.into_iter().map(flatten).collect();
            nested?.concat()
        }
        Value::BulkString(bytes) => vec![String::from_utf8_lossy(&bytes).into_owned()],
        other => vec![redis::from_redis_value(other)?],
    })
}

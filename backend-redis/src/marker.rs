//! The marker of a finished move: the one key that never expires.

use distlock_core::Result;
use distlock_core::backend::Marker;
use redis::{FromRedisValue, cmd};

use crate::layout::MARKER_SLOT;
use crate::servers::{Servers, Traffic};

pub(crate) async fn read(servers: &Servers) -> Result<Option<Marker>> {
    let text: Option<String> = send(servers, "GET", &[]).await?;
    text.map(|text| text.parse()).transpose()
}

pub(crate) async fn add(servers: &Servers, marker: Marker) -> Result<()> {
    send(servers, "SET", &[&marker.to_string(), "NX"]).await
}

pub(crate) async fn remove(servers: &Servers) -> Result<()> {
    send(servers, "DEL", &[]).await
}

async fn send<T: FromRedisValue>(servers: &Servers, verb: &str, args: &[&str]) -> Result<T> {
    let mut command = cmd(verb);
    command.arg(servers.options().layout.marker()).arg(args);
    let connection = servers.connection_for(MARKER_SLOT, Traffic::Other).await?;
    servers.note_outage(connection.query(&command).await)
}

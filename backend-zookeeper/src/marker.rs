//! The marker of a finished move: the one node that is persistent.

use distlock_core::Result;
use distlock_core::backend::Marker;
use zookeeper_client::{Acls, CreateMode, Error as ZkError};

use crate::connection::Connection;
use crate::context::Context;
use crate::error::{found, translate};

pub(crate) async fn read(context: &Context, connection: &Connection) -> Result<Option<Marker>> {
    connection.catch_up().await?;
    let path = context.layout.marker();
    let node = found(connection.ask(connection.client.get_data(&path)).await)?;
    (node.map(|(data, _)| String::from_utf8_lossy(&data).parse())).transpose()
}

pub(crate) async fn add(context: &Context, connection: &Connection, marker: Marker) -> Result<()> {
    let (client, acls) = (&connection.client, Acls::new(&context.options.acls));
    let (path, text) = (context.layout.marker(), marker.to_string());
    let persistent = CreateMode::Persistent.with_acls(acls);
    let create = || connection.ask(client.create(&path, text.as_bytes(), &persistent));
    let mut created = create().await;
    if matches!(created, Err(ZkError::NoNode)) {
        let container = CreateMode::Container.with_acls(acls);
        found(
            connection
                .ask(client.mkdir(context.layout.base(), &container))
                .await,
        )?;
        created = create().await;
    }
    match created {
        Ok(_) | Err(ZkError::NodeExists) => Ok(()),
        Err(error) => Err(translate(error)),
    }
}

pub(crate) async fn remove(context: &Context, connection: &Connection) -> Result<()> {
    let path = context.layout.marker();
    found(connection.ask(connection.client.delete(&path, None)).await).map(drop)
}

//! The marker of a finished move: the one key that has no lease.

use distlock_core::Result;
use distlock_core::backend::Marker;
use etcd_client::{Compare, CompareOp, KeyValue, Txn, TxnOp};

use crate::connection::Connection;
use crate::inspect::succeeds;
use crate::layout::Layout;

pub(crate) async fn read(connection: &Connection, layout: &Layout) -> Result<Option<Marker>> {
    let client = &connection.client;
    let found =
        client.call(|etcd| async move { etcd.kv_client().get(layout.marker(), None).await });
    let parse = |stored: &KeyValue| String::from_utf8_lossy(stored.value()).parse();
    found.await?.kvs().first().map(parse).transpose()
}

pub(crate) async fn add(connection: &Connection, layout: &Layout, marker: Marker) -> Result<()> {
    let txn = Txn::new()
        .when([Compare::version(layout.marker(), CompareOp::Equal, 0)])
        .and_then([TxnOp::put(layout.marker(), marker.to_string(), None)]);
    succeeds(connection, &txn).await.map(drop)
}

pub(crate) async fn remove(connection: &Connection, layout: &Layout) -> Result<()> {
    let txn = Txn::new().and_then([TxnOp::delete(layout.marker(), None)]);
    succeeds(connection, &txn).await.map(drop)
}

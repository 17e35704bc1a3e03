//! What operators see and do: status, listing and eviction.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use distlock_core::backend::{Page, Released};
use distlock_core::{ClaimStatus, Error, LockStatus, Name, Result, Token};
use etcd_client::{Client, Compare, CompareOp, GetOptions, Txn, TxnOp};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

use crate::connection::Connection;
use crate::layout::{Entry, Layout, Snapshot};
use crate::lease::LeaseStatus;

const KEYS_PER_PAGE: i64 = 1000;
const QUERIES_AT_ONCE: usize = 32;

/// Keys are bytes, and ids and cursors are text.
const NOT_TEXT: &AsciiSet = &CONTROLS.add(b'%');

pub(crate) async fn statuses(
    connection: &Connection,
    layout: &Layout,
    names: Vec<Name>,
) -> Result<Vec<LockStatus>> {
    let read = |name| connection.read(layout.prefix(name), None);
    let snapshots = try_join_all(names.iter().map(read)).await?;
    let leases = leases_of(connection, &snapshots).await?;
    let status = |(name, snapshot): (Name, &Arc<Snapshot>)| {
        let prefix = layout.prefix(&name);
        let claims = snapshot.entries.iter().map(|entry| {
            let mut claim = describe(entry, &prefix);
            if let Some(lease) = leases.get(&entry.lease) {
                claim.time_left = Some(lease.time_left);
                claim.age = claim.age.map(|age| lease.correct_age(age));
            }
            claim
        });
        LockStatus::new(name, claims.collect())
    };
    Ok(names.into_iter().zip(&snapshots).map(status).collect())
}

/// Leaves out the time left, which would cost a request for each lease.
pub(crate) async fn without_leases(
    connection: &Connection,
    layout: &Layout,
    names: &[Name],
) -> Result<Vec<Result<LockStatus>>> {
    let prefixes = Vec::from_iter(names.iter().map(|name| layout.prefix(name)));
    let snapshots = connection.read_many(&prefixes).await?;
    let status = |((name, prefix), snapshot): ((&Name, &Vec<u8>), Result<Arc<Snapshot>>)| {
        let claims = Vec::from_iter(snapshot?.entries.iter().map(|it| describe(it, prefix)));
        Ok(LockStatus::new(name.clone(), claims))
    };
    Ok(names
        .iter()
        .zip(&prefixes)
        .zip(snapshots)
        .map(status)
        .collect())
}

/// Never repeats, though other libraries reuse their keys too.
fn id_of(entry: &Entry, prefix: &[u8]) -> String {
    let suffix = percent_encode(&entry.key[prefix.len()..], NOT_TEXT);
    match &entry.record {
        Some(record) => record.id.clone(),
        None => format!("{suffix}@{}", entry.token),
    }
}

fn describe(entry: &Entry, prefix: &[u8]) -> ClaimStatus {
    let mut claim = ClaimStatus::new(id_of(entry, prefix), entry.mode());
    claim.token = Some(Token::new(entry.token));
    if let Some(record) = &entry.record {
        claim.age = Some(record.age());
        claim.label = Some(record.label.clone());
        claim.hold_count = record.holds;
    }
    claim
}

async fn leases_of(
    connection: &Connection,
    snapshots: &[Arc<Snapshot>],
) -> Result<HashMap<i64, LeaseStatus>> {
    let entries = snapshots.iter().flat_map(|snapshot| &snapshot.entries);
    let mut leases: HashSet<i64> = entries.map(|entry| entry.lease).collect();
    leases.remove(&0);
    let ask = |lease| async move { Ok((lease, LeaseStatus::read(connection, lease).await?)) };
    let answers = stream::iter(leases).map(ask);
    answers
        .buffer_unordered(QUERIES_AT_ONCE)
        .try_collect()
        .await
}

/// Finds names among the keys, without their values, which may be another application's.
pub(crate) async fn list(
    connection: &Connection,
    layout: &Layout,
    prefix: &str,
    cursor: Option<&str>,
) -> Result<Page> {
    let first = layout.names_from(prefix);
    // No name has this byte, which is not UTF-8.
    let end = [&first[..], &[u8::MAX]].concat();
    let cursor = percent_decode_str(cursor.unwrap_or_default()).collect();
    // etcd has no empty key.
    let start = first.max(cursor).max(vec![0]);
    let options = GetOptions::new().with_range(end).with_keys_only();
    let read = |etcd: &Client| {
        let (mut kv, start) = (etcd.kv_client(), start.clone());
        let options = options.clone().with_limit(KEYS_PER_PAGE);
        async move { kv.get(start, Some(options)).await }
    };
    let page = connection.client.call(read).await?;

    let mut found: Vec<(Name, bool)> = Vec::new();
    for stored in page.kvs() {
        if let Some((_, Some(name))) = layout.split(stored.key()) {
            found.push((name, stored.lease() != 0));
        }
    }
    found.dedup_by(|next, first| next.0 == first.0);
    // From etcd 3.7 on, a range without values shows no leases either.
    let if_leased = |(name, shows_lease): (Name, bool)| async move {
        let leased = shows_lease || has_leased_key(connection, layout.prefix(&name)).await?;
        Ok::<_, Error>(leased.then_some(name))
    };
    let names = stream::iter(found).map(if_leased).buffered(QUERIES_AT_ONCE);
    let names: Vec<_> = names.try_collect().await?;
    let names = names.into_iter().flatten().collect();
    let mut locks = statuses(connection, layout, names).await?;
    locks.retain(|lock| !lock.is_free());

    let next = page.kvs().last().filter(|_| page.more()).map(|last| {
        let after = match layout.split(last.key()) {
            // The byte after `/`, which passes the rest of that name's keys.
            Some((up_to_slash, _)) => [up_to_slash, b"0"].concat(),
            None => [last.key(), b"\0"].concat(),
        };
        percent_encode(&after, NOT_TEXT).to_string()
    });
    Ok(Page::new(locks, next))
}

async fn has_leased_key(connection: &Connection, prefix: Vec<u8>) -> Result<bool> {
    let none_has = Compare::lease(prefix, CompareOp::Equal, 0).with_prefix();
    Ok(!succeeds(connection, &Txn::new().when([none_has])).await?)
}

pub(crate) async fn succeeds(connection: &Connection, txn: &Txn) -> Result<bool> {
    let client = &connection.client;
    let response = client.call(|etcd| async move { etcd.kv_client().txn(txn.clone()).await });
    Ok(response.await?.succeeded())
}

pub(crate) async fn evict(connection: &Connection, prefix: &[u8], id: &str) -> Result<Released> {
    let snapshot = connection.read(prefix.to_owned(), None).await?;
    let mut entries = snapshot.entries.iter();
    let Some(entry) = entries.find(|entry| id_of(entry, prefix) == id) else {
        return Ok(Released::Gone);
    };
    if entry.lease == 0 {
        return Err(Error::invalid(format!(
            "{id:?} has no lease, so it is taken for another application's key and left alone"
        )));
    }
    let unchanged = Compare::create_revision(entry.key.clone(), CompareOp::Equal, entry.token);
    let txn = Txn::new()
        .when([unchanged])
        .and_then([TxnOp::delete(entry.key.clone(), None)]);
    Ok(match succeeds(connection, &txn).await? {
        true => Released::Removed,
        false => Released::Gone,
    })
}

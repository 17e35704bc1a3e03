//! Showing and listing locks.

use std::time::Duration;

use distlock_core::backend::Page;
use distlock_core::{
    ClaimStatus, DistLock, Error, ErrorKind, LockStatus, Mode, Name, Result, Token,
};
use futures_util::future::join_all;
use redis::cmd;

use crate::address::Address;
use crate::servers::{Servers, Traffic};

/// About how many keys the server looks at for one page.
const KEYS_PER_PAGE: usize = 1000;

/// What `inspect.lua` says of one claim.
pub(crate) type Row = (
    Vec<u8>,
    i64,
    i64,
    i64,
    Option<i64>,
    Option<i64>,
    Option<Vec<u8>>,
);

pub(crate) fn status(name: Name, rows: Vec<Row>) -> LockStatus {
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    let duration = |millis: i64| Duration::from_millis(millis.max(0).unsigned_abs());
    let describe = |(id, mode, hold_count, time_left, token, age, label): Row| {
        let mut claim = ClaimStatus::new(text(id), Mode::from_code(mode));
        claim.hold_count = hold_count.try_into().unwrap_or(1);
        claim.time_left = Some(duration(time_left));
        claim.token = token.map(Token::new);
        claim.age = age.map(duration);
        claim.label = label.map(text);
        claim
    };
    let mut claims: Vec<_> = rows.into_iter().map(describe).collect();
    // Tokens rise along the queue, and a holder without one is ahead of it.
    claims.sort_by_key(|claim| claim.token);
    LockStatus::new(name, claims)
}

/// Scans one primary after another. A cursor is `<cursor of SCAN>@<address>`.
pub(crate) async fn list(
    store: &dyn DistLock,
    servers: &Servers,
    prefix: &str,
    cursor: Option<&str>,
) -> Result<Page> {
    let primaries = Vec::from_iter(servers.primaries());
    let (at, position) = cursor.map_or(Ok((0, 0)), |cursor| resume(cursor, &primaries))?;
    let Some(primary) = primaries.get(at) else {
        return Ok(Page::new(Vec::new(), None));
    };
    let layout = &servers.options().layout;
    let mut scan = cmd("SCAN");
    scan.arg(position).arg("COUNT").arg(KEYS_PER_PAGE);
    scan.arg("MATCH").arg(layout.helper_pattern(prefix));
    let connection = servers.connection_to(primary, Traffic::Other);
    let (position, keys): (u64, Vec<Vec<u8>>) =
        servers.note_outage(connection.query(&scan).await)?;

    let mut names: Vec<_> = keys.iter().filter_map(|key| layout.name_of(key)).collect();
    names.sort();
    names.dedup();
    let mut locks = Vec::new();
    for status in join_all(names.iter().map(|name| store.inspect(name))).await {
        match status {
            Ok(status) => locks.extend((!status.is_free()).then_some(status)),
            // Its key has been overwritten with other data, so it is a lock no longer.
            Err(error) if error.kind() == ErrorKind::Invalid => {}
            Err(error) => return Err(error),
        }
    }
    let next = primaries.get(if position == 0 { at + 1 } else { at });
    let next = next.map(|primary| format!("{position}@{primary}"));
    Ok(Page::new(locks, next))
}

fn resume(cursor: &str, primaries: &[Address]) -> Result<(usize, u64)> {
    let (position, address) = (cursor.split_once('@'))
        .and_then(|(position, address)| Some((position.parse().ok()?, address)))
        .ok_or_else(|| Error::invalid(format!("{cursor:?} is not a cursor of this store")))?;
    let at = (primaries.iter())
        .position(|primary| primary.to_string() == address)
        .ok_or_else(|| Error::unavailable("the primary changed during the listing; start again"))?;
    Ok((at, position))
}

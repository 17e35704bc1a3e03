//! Showing, listing and evicting claims, whoever made them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use distlock_core::backend::{Claim, Page, Released};
use distlock_core::{ClaimStatus, Error, LockStatus, Name, Result, Token};
use parking_lot::Mutex;
use zookeeper_client::{Error as ZkError, MultiReadResult, Stat};

use crate::batch::Write;
use crate::connection::Connection;
use crate::context::Context;
use crate::error::{ZkResult, found, is_refusal, translate};
use crate::layout::{ClaimNode, Record, lock_name};

/// Locks to a page, and reads to a request. The longest paths then stay below the limit of 1 MB.
const PAGE: usize = 400;

pub(crate) async fn inspect(
    context: &Context,
    connection: &Connection,
    name: Name,
) -> Result<LockStatus> {
    let now_ms = catch_up(context, connection).await?;
    let children = connection.children(&context.layout.lock(&name)).await?;
    let locks = vec![(name, children)];
    Ok(describe(context, connection, locks, now_ms)
        .await?
        .remove(0))
}

pub(crate) async fn evict(
    context: &Context,
    connection: &Connection,
    name: &Name,
    claim_id: &str,
) -> Result<Released> {
    connection.catch_up().await?;
    let lock = context.layout.lock(name);
    let children = connection.children(&lock).await?;
    let queue = ClaimNode::queue(&children);
    let Some(node) = queue.iter().find(|node| node.id == claim_id) else {
        return Ok(Released::Gone);
    };
    node.check_version()?;
    let delete = Write::DeleteClaim(format!("{lock}/{}", node.name));
    Ok(found(connection.write(delete).await)?.map_or(Released::Gone, |_| Released::Removed))
}

/// Pages through locks. A server gives a node's children only all at once, so the names that the
/// latest listing has yet to show are kept for its next page.
#[derive(Default)]
pub(crate) struct Lister {
    listings: AtomicU64,
    rest: Mutex<Option<(String, VecDeque<Name>)>>,
}

impl Lister {
    /// A cursor is `<number of the page>/<last name shown>`.
    pub(crate) async fn page(
        &self,
        context: &Context,
        connection: &Connection,
        prefix: &str,
        cursor: Option<&str>,
    ) -> Result<Page> {
        let after = match cursor.map(|cursor| cursor.split_once('/')) {
            None => "",
            Some(Some((_, last))) => last,
            Some(None) => return Err(Error::invalid("this is not the cursor of a page")),
        };
        let now_ms = catch_up(context, connection).await?;
        let kept = (self.rest.lock()).take_if(|(next, _)| Some(next.as_str()) == cursor);
        let mut names = match kept {
            Some((_, names)) => names,
            None => names_after(context, connection, prefix, after).await?,
        };
        let page: Vec<_> = names.drain(..names.len().min(PAGE)).collect();
        let next = (page.last().filter(|_| !names.is_empty()))
            .map(|last| format!("{}/{last}", self.listings.fetch_add(1, Relaxed)));

        let mut reader = connection.client.new_multi_reader();
        for name in &page {
            (reader.add_get_children(&context.layout.lock(name))).map_err(translate)?;
        }
        let listings = connection.ask(reader.commit()).await.map_err(translate)?;
        // The others have gone, or are nodes that this account may not read.
        let locks = (page.into_iter().zip(listings)).filter_map(|(name, listing)| match listing {
            MultiReadResult::Children { children } => Some((name, children)),
            _ => None,
        });
        let mut locks = describe(context, connection, locks.collect(), now_ms).await?;
        locks.retain(|lock| !lock.is_free());
        if let Some(next) = &next {
            *self.rest.lock() = Some((next.clone(), names));
        }
        Ok(Page::new(locks, next))
    }
}

async fn names_after(
    context: &Context,
    connection: &Connection,
    prefix: &str,
    after: &str,
) -> Result<VecDeque<Name>> {
    let children = connection.children(context.layout.base()).await?;
    let mut names: Vec<_> = (children.iter())
        .filter_map(|child| lock_name(child))
        .filter(|name| name.starts_with(prefix) && name.as_str() > after)
        .collect();
    names.sort_unstable();
    Ok(names.into())
}

/// Brings the server up to date, and returns the leader's time if this account may write.
async fn catch_up(context: &Context, connection: &Connection) -> Result<Option<i64>> {
    match connection
        .write(Write::Stamp(context.layout.scratch()))
        .await
    {
        Ok(written) => Ok(Some(written.time_ms)),
        Err(error) if is_refusal(&error) => Ok(None),
        Err(error) => Err(translate(error)),
    }
}

/// Reads the claims among each lock's children.
async fn describe(
    context: &Context,
    connection: &Connection,
    locks: Vec<(Name, Vec<String>)>,
    now_ms: Option<i64>,
) -> Result<Vec<LockStatus>> {
    let mut paths = Vec::new();
    let mut queues = Vec::new();
    for (name, children) in &locks {
        let (lock, queue) = (context.layout.lock(name), ClaimNode::queue(children));
        queue.iter().try_for_each(ClaimNode::check_version)?;
        paths.extend(queue.iter().map(|node| format!("{lock}/{}", node.name)));
        queues.push((name, queue));
    }
    let mut contents = read(connection, &paths)
        .await
        .map_err(translate)?
        .into_iter();
    let statuses = queues.into_iter().map(|(name, queue)| {
        let claims = (queue.iter().zip(contents.by_ref())).filter_map(|(node, content)| {
            let unread = ClaimStatus::new(node.id, node.mode);
            match content {
                MultiReadResult::Data { data, stat } => {
                    Some(with_details(unread, &data, &stat, now_ms))
                }
                MultiReadResult::Error {
                    err: ZkError::NoNode,
                } => None,
                _ => Some(unread),
            }
        });
        LockStatus::new(name.clone(), claims.collect())
    });
    Ok(statuses.collect())
}

async fn read(connection: &Connection, paths: &[String]) -> ZkResult<Vec<MultiReadResult>> {
    let mut contents = Vec::with_capacity(paths.len());
    for paths in paths.chunks(PAGE) {
        let mut reader = connection.client.new_multi_reader();
        paths
            .iter()
            .try_for_each(|path| reader.add_get_data(path))?;
        contents.extend(connection.ask(reader.commit()).await?);
    }
    Ok(contents)
}

fn with_details(
    mut status: ClaimStatus,
    data: &[u8],
    stat: &Stat,
    now_ms: Option<i64>,
) -> ClaimStatus {
    let since = |then: i64| {
        Some(Duration::from_millis(
            (now_ms? - then).try_into().unwrap_or(0),
        ))
    };
    status.token = Some(Token::new(stat.czxid));
    status.age = since(stat.ctime);
    if let Some(record) = Record::decode(data) {
        let lease = Duration::from_millis(record.lease_ms);
        status.time_left = since(stat.mtime).map(|gone| lease.saturating_sub(gone));
        status.hold_count = record.hold_count;
        status.label = Some(record.label);
    } else if (1..=Claim::MAX_LABEL_BYTES).contains(&data.len()) {
        // Curator stores its host's address.
        status.label = Some(String::from_utf8_lossy(data).into_owned());
    }
    status
}

//! Whom a waiting claim waits for, and its watches on them.

use std::collections::HashMap;

use distlock_core::{Mode, Result};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, join_all, select_all};
use zookeeper_client::EventType;

use crate::connection::Connection;
use crate::error::found;
use crate::layout::ClaimNode;

/// The claims of which one must leave before a claim behind `ahead` can hold; none if it holds.
pub(crate) fn blockers<'a>(ahead: &'a [ClaimNode<'a>], mode: Mode) -> &'a [ClaimNode<'a>] {
    let conflicts = |node: &ClaimNode| node.mode != mode || mode == Mode::Exclusive;
    match (
        ahead.iter().rposition(conflicts),
        ahead.len().checked_sub(mode.capacity()),
    ) {
        (Some(nearest), _) => &ahead[nearest..=nearest],
        (None, Some(first)) => &ahead[first..],
        (None, None) => &[],
    }
}

/// Gives true when its node is deleted, and false when the connection ends. Polled on the store's
/// thread alone.
type Watch = Shared<BoxFuture<'static, bool>>;

/// A waiting claim's watches, by path.
#[derive(Default)]
pub(crate) struct Watches(Box<[(String, Watch)]>);

impl Watches {
    /// Watches these children of `lock` and no others. `None` if one of them has gone already.
    pub(crate) async fn move_to(
        self,
        connection: &Connection,
        lock: &str,
        nodes: &[ClaimNode<'_>],
    ) -> Result<Option<Self>> {
        let mut kept: HashMap<_, _> = self
            .0
            .into_iter()
            .filter(|(_, it)| !has_fired(it))
            .collect();
        let watches = nodes.iter().map(|node| {
            let path = format!("{lock}/{}", node.name);
            let kept = kept.remove(&path);
            async move {
                let watch = match kept {
                    None => watch(connection, &path).await?,
                    kept => kept,
                };
                Ok(watch.map(|watch| (path, watch)))
            }
        });
        let watches: Result<Option<_>> = join_all(watches).await.into_iter().collect();
        Ok(watches?.map(Self))
    }

    /// Whether all the watched nodes were still there at the connection's latest reply.
    pub(crate) fn are_pending(&self) -> bool {
        !self.0.is_empty() && !self.0.iter().any(|(_, watch)| has_fired(watch))
    }

    /// Whether these are the two watches of a claim that was second in its queue, and the first node
    /// went while the claim's own was still there. Events arrive in the order of the changes.
    pub(crate) fn has_become_first(&self, own_path: &str) -> bool {
        matches!(&*self.0, [(_, first), (path, own)]
            if path == own_path && outcome(first) == Some(true) && !has_fired(own))
    }

    /// Ends once one of them fires.
    pub(crate) fn fired(&self) -> impl Future<Output = ()> + use<> {
        let watches: Vec<_> = self.0.iter().map(|(_, watch)| watch.clone()).collect();
        async {
            if !watches.is_empty() {
                select_all(watches).await;
            }
        }
    }
}

fn has_fired(watch: &Watch) -> bool {
    outcome(watch).is_some()
}

fn outcome(watch: &Watch) -> Option<bool> {
    // Unconstrained, or a task that has used up its tokio budget would see nothing.
    tokio::task::unconstrained(watch.clone()).now_or_never()
}

async fn watch(connection: &Connection, path: &str) -> Result<Option<Watch>> {
    // A claim has no children, so this watch fires when it is deleted, and not when it is renewed.
    let request = connection.client.list_and_watch_children(path);
    let Some((_, watcher)) = found(connection.ask(request).await)? else {
        return Ok(None);
    };
    let task = connection.task.clone();
    let watch = async move {
        // In this order, because a watcher panics if it is polled after the driver has stopped.
        tokio::select! {
            biased;
            () = tokio::task::unconstrained(task.stopped()) => false,
            event = watcher.changed() => event.event_type == EventType::NodeDeleted,
        }
    };
    Ok(Some(watch.boxed().shared()))
}

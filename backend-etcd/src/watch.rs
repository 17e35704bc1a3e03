//! The one stream that carries all of a connection's watches. It is open only while it has some.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::{Error, Result};
use etcd_client::{Event, GetOptions, WatchFilterType, WatchOptions, WatchResponse};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::error::from_driver;
use crate::login::LoggedInClient;

/// How long a watch outlasts its waiters, so that a lock in demand is not watched anew each time.
pub(crate) const LINGER: Duration = Duration::from_millis(500);

/// How often idle watches are cancelled, and a quiet connection is probed.
const CHECK_INTERVAL: Duration = LINGER;

/// The same while every waiter is far back in its queue. A long queue of processes would otherwise
/// spend more on these checks than on its locks.
const FAR_BACK_CHECK_INTERVAL: Duration = Duration::from_secs(3);

/// A connection that answers nothing for this many checks is taken for dead.
const MAX_SILENT_CHECKS: u32 = 4;

/// Is told of the deletions of some keys. It is dropped if it may have missed one.
pub(crate) trait Watcher: Send + Sync {
    /// May return another watch, to take the place of its own.
    fn deleted(&mut self, events: &[Event]) -> Option<Watch>;
    /// Whether its watch can be cancelled.
    fn is_idle(&self) -> bool;
    /// Whether its waiter is far back in its queue.
    fn is_far_back(&self) -> bool {
        false
    }
}

/// A watcher of the keys that start with `prefix`.
pub(crate) struct Watch {
    /// Before `confirm`, so that it is dropped by the time anyone learns that the watch failed.
    watcher: Box<dyn Watcher>,
    prefix: Vec<u8>,
    confirm: Option<oneshot::Sender<i64>>,
    /// Zero for the present.
    start_revision: i64,
}

impl Watch {
    /// `confirm` gets the revision after which every deletion is reported.
    pub(crate) fn new(
        prefix: &[u8],
        watcher: impl Watcher + 'static,
        confirm: oneshot::Sender<i64>,
    ) -> Self {
        Self {
            watcher: Box::new(watcher),
            prefix: prefix.to_owned(),
            confirm: Some(confirm),
            start_revision: 0,
        }
    }

    /// Reports every deletion after `revision`, though the first may come 100 ms late.
    pub(crate) fn after(revision: i64, prefix: &[u8], watcher: impl Watcher + 'static) -> Self {
        Self {
            watcher: Box::new(watcher),
            prefix: prefix.to_owned(),
            confirm: None,
            // If history is compacted up to where a watch starts, etcd can drop a deletion there.
            start_revision: revision,
        }
    }

    fn options(&self, id: i64) -> Option<WatchOptions> {
        let options = WatchOptions::new().with_prefix().with_watch_id(id);
        let options = options.with_start_revision(self.start_revision);
        Some(options.with_filters([WatchFilterType::NoPut]))
    }
}

/// etcd's gRPC proxy may ignore the ids that it is given, and count a stream's watches from 0.
const FIRST_ID: i64 = 0;

pub(crate) struct WatchStream {
    client: Arc<LoggedInClient>,
    stream: Mutex<Option<StreamTask>>,
}

struct StreamTask {
    additions: UnboundedSender<Watch>,
    _aborted_on_drop: JoinSet<()>,
}

type WatchesById = HashMap<i64, Watch>;

impl WatchStream {
    pub(crate) fn new(client: Arc<LoggedInClient>) -> Self {
        Self {
            client,
            stream: Mutex::default(),
        }
    }

    /// Starts the watch, and drops it if that fails.
    pub(crate) fn add(&self, watch: Watch) {
        let mut stream = self.stream.lock();
        let sent = match &*stream {
            Some(task) => task.additions.send(watch).map_err(|unsent| unsent.0),
            None => Err(watch),
        };
        if let Err(first) = sent {
            let (additions, receiver) = unbounded_channel();
            let mut task = JoinSet::new();
            task.spawn(run(self.client.clone(), first, receiver));
            *stream = Some(StreamTask {
                additions,
                _aborted_on_drop: task,
            });
        }
    }
}

async fn run(client: Arc<LoggedInClient>, first: Watch, mut additions: UnboundedReceiver<Watch>) {
    let mut watches = WatchesById::from([(FIRST_ID, first)]);
    if let Err(error) = serve(client, &mut watches, &mut additions).await {
        tracing::debug!("an etcd watch stream ended: {error:#}");
    }
    // Before the watches are dropped, so that their waiters get a new stream.
    additions.close();
}

async fn serve(
    client: Arc<LoggedInClient>,
    watches: &mut WatchesById,
    additions: &mut UnboundedReceiver<Watch>,
) -> Result<()> {
    let mut last_id = FIRST_ID;
    let prefix = watches[&last_id].prefix.clone();
    let (first_key, options) = (&prefix[..], &watches[&last_id].options(last_id));
    let open = client.call(|etcd| async move {
        let mut watch_client = etcd.watch_client().max_decoding_message_size(usize::MAX);
        watch_client.watch(first_key, options.clone()).await
    });
    let mut stream = open.await?;
    let mut probes = FuturesUnordered::new();
    let mut check = pin!(sleep(check_interval(watches.values())));
    let mut silent_checks = 0;
    while !watches.is_empty() && silent_checks <= MAX_SILENT_CHECKS {
        let mut addition = None;
        tokio::select! {
            response = stream.message() => {
                let Some(response) = response.map_err(from_driver)? else { break };
                silent_checks = 0;
                addition = dispatch(&response, watches)?;
                if addition.is_some() {
                    watches.remove(&response.watch_id());
                    stream.cancel(response.watch_id()).await.map_err(from_driver)?;
                }
            }
            Some(watch) = additions.recv() => addition = Some(watch),
            Some(answered) = probes.next() => {
                if answered {
                    silent_checks = 0;
                }
            }
            () = &mut check => {
                let idle = watches.extract_if(|_, watch| watch.watcher.is_idle());
                for id in Vec::from_iter(idle.map(|(id, _)| id)) {
                    stream.cancel(id).await.map_err(from_driver)?;
                }
                if silent_checks > 0 {
                    probes.push(probe(&client, &prefix).map(|answer| answer.is_ok()));
                }
                silent_checks += 1;
                check.as_mut().reset(Instant::now() + check_interval(watches.values()));
            }
        }
        if let Some(watch) = addition {
            last_id += 1;
            let (prefix, options) = (watch.prefix.clone(), watch.options(last_id));
            let check_at = check
                .deadline()
                .min(Instant::now() + check_interval([&watch]));
            check.as_mut().reset(check_at);
            watches.insert(last_id, watch);
            stream.watch(prefix, options).await.map_err(from_driver)?;
        }
    }
    Ok(())
}

fn check_interval<'a>(watches: impl IntoIterator<Item = &'a Watch>) -> Duration {
    match watches.into_iter().all(|it| it.watcher.is_far_back()) {
        true => FAR_BACK_CHECK_INTERVAL,
        false => CHECK_INTERVAL,
    }
}

/// A read that the member answers by itself. A watch stream's own progress request would do for
/// one, but etcd's gRPC proxy does not answer it, and old releases of the proxy crash on it.
pub(crate) async fn probe(client: &LoggedInClient, key: &[u8]) -> Result<()> {
    let read = client.call(|etcd| async move {
        let local = GetOptions::new().with_serializable().with_count_only();
        etcd.kv_client().get(key, Some(local)).await
    });
    read.await.map(drop)
}

/// Returns the watch that is to replace the one that the response is for, if any.
fn dispatch(response: &WatchResponse, watches: &mut WatchesById) -> Result<Option<Watch>> {
    let id = response.watch_id();
    match (response.created(), response.canceled()) {
        // A refusal does not say which watch it is for.
        (true, true) => return Err(Error::unavailable(response.cancel_reason())),
        // It fell behind, and the history that it needs was compacted.
        (false, true) => drop(watches.remove(&id)),
        (true, false) => {
            let confirm = watches.get_mut(&id).and_then(|it| it.confirm.take());
            if let Some((confirm, header)) = confirm.zip(response.header()) {
                _ = confirm.send(header.revision());
            }
        }
        (false, false) => {
            if let Some(watch) = watches.get_mut(&id) {
                return Ok(watch.watcher.deleted(response.events()));
            }
        }
    }
    Ok(None)
}

//! The one stream that carries all of a connection's watches. It is open only while it has some.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use etcd_client::{Client, Error, Event, GetOptions, WatchFilterType, WatchOptions, WatchResponse};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::error::{from_driver, is_expired_login};

/// How long a watch outlasts its waiters, so that a lock in demand is not watched anew each time.
pub(crate) const LINGER: Duration = Duration::from_millis(500);

/// A connection that says nothing for this many sweeps, though probed at each, is taken for dead.
const SILENT_SWEEPS: u32 = 4;

/// The time between sweeps while every waiter is far from its turn. A queue of processes would
/// otherwise spend more on sweeps than on its locks.
const DISTANT_SWEEP: Duration = Duration::from_secs(3);

/// Hears of the deletions of some keys. It is dropped if it may have missed one.
pub(crate) trait Watcher: Send + Sync {
    /// What its keys start with.
    fn prefix(&self) -> Vec<u8>;
    /// It will hear of every deletion after this revision.
    fn confirm(&mut self, revision: i64);
    fn deleted(&mut self, events: &[Event]);
    /// Whether its watch can be cancelled.
    fn is_idle(&self) -> bool;
    /// Whether its waiter is far from its turn.
    fn is_distant(&self) -> bool {
        false
    }
}

type Subscription = Box<dyn Watcher>;

/// etcd's gRPC proxy may ignore the ids that it is given, and count a stream's watches from 0.
const FIRST_ID: i64 = 0;

pub(crate) struct Watches {
    client: Client,
    stream: Mutex<Option<StreamTask>>,
}

struct StreamTask {
    additions: UnboundedSender<Subscription>,
    _aborted_on_drop: JoinSet<()>,
}

type Subscriptions = HashMap<i64, Subscription>;

impl Watches {
    pub(crate) fn new(client: Client) -> Self {
        Self {
            client,
            stream: Mutex::default(),
        }
    }

    /// Reports deletions to the subscription from now on, and drops it if that fails.
    pub(crate) fn add(&self, subscription: Subscription) {
        let mut stream = self.stream.lock();
        let sent = match &*stream {
            Some(task) => task.additions.send(subscription).map_err(|unsent| unsent.0),
            None => Err(subscription),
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

async fn run(client: Client, first: Subscription, mut additions: UnboundedReceiver<Subscription>) {
    let mut subscriptions = Subscriptions::from([(FIRST_ID, first)]);
    if let Err(error) = serve(client, &mut subscriptions, &mut additions).await {
        tracing::debug!(%error, "an etcd watch stream ended");
    }
    // Before the subscriptions are dropped, so that their waiters get a new stream.
    additions.close();
}

async fn serve(
    client: Client,
    subscriptions: &mut Subscriptions,
    additions: &mut UnboundedReceiver<Subscription>,
) -> Result<(), Error> {
    let mut last_id = FIRST_ID;
    let prefix = subscriptions[&last_id].prefix();
    let mut watcher = client.watch_client().max_decoding_message_size(usize::MAX);
    let mut stream = watcher.watch(prefix.clone(), deletions(last_id)).await?;
    let mut probes = FuturesUnordered::new();
    let mut sweep = pin!(sleep(sweep_pause(subscriptions.values())));
    let mut silent_sweeps = 0;
    while !subscriptions.is_empty() && silent_sweeps <= SILENT_SWEEPS {
        tokio::select! {
            response = stream.message() => {
                let Some(response) = response? else { break };
                silent_sweeps = 0;
                dispatch(&response, subscriptions)?;
            }
            Some(subscription) = additions.recv() => {
                last_id += 1;
                let prefix = subscription.prefix();
                let sweep_at = sweep.deadline().min(Instant::now() + sweep_pause([&subscription]));
                sweep.as_mut().reset(sweep_at);
                subscriptions.insert(last_id, subscription);
                stream.watch(prefix, deletions(last_id)).await?;
            }
            Some(answered) = probes.next() => {
                if answered {
                    silent_sweeps = 0;
                }
            }
            () = &mut sweep => {
                let idle = subscriptions.extract_if(|_, subscription| subscription.is_idle());
                for id in Vec::from_iter(idle.map(|(id, _)| id)) {
                    stream.cancel(id).await?;
                }
                if silent_sweeps > 0 {
                    probes.push(probe(&client, &prefix).map(is_answer));
                }
                silent_sweeps += 1;
                sweep.as_mut().reset(Instant::now() + sweep_pause(subscriptions.values()));
            }
        }
    }
    Ok(())
}

fn sweep_pause<'a>(subscriptions: impl IntoIterator<Item = &'a Subscription>) -> Duration {
    match subscriptions.into_iter().all(|it| it.is_distant()) {
        true => DISTANT_SWEEP,
        false => LINGER,
    }
}

/// A read that the member answers by itself. A watch stream's own progress request would do for
/// one, but etcd's gRPC proxy does not answer it, and old releases of the proxy crash on it.
pub(crate) async fn probe(client: &Client, key: &[u8]) -> distlock_core::Result<()> {
    let local = GetOptions::new().with_serializable().with_count_only();
    let answer = client.kv_client().get(key, Some(local)).await;
    answer.map(drop).map_err(from_driver)
}

/// Confirmed watches outlast the login that they were made with, so its expiry does not count.
fn is_answer(outcome: distlock_core::Result<()>) -> bool {
    outcome.err().is_none_or(|error| is_expired_login(&error))
}

fn deletions(id: i64) -> Option<WatchOptions> {
    let options = WatchOptions::new().with_prefix().with_watch_id(id);
    Some(options.with_filters([WatchFilterType::NoPut]))
}

fn dispatch(response: &WatchResponse, subscriptions: &mut Subscriptions) -> Result<(), Error> {
    let id = response.watch_id();
    match (response.created(), response.canceled()) {
        // A refusal does not say which watch it is for.
        (true, true) => return Err(Error::WatchError(response.cancel_reason().to_owned())),
        // It fell behind, and the history that it needs was compacted.
        (false, true) => drop(subscriptions.remove(&id)),
        (true, false) => {
            if let (Some(watch), Some(header)) = (subscriptions.get_mut(&id), response.header()) {
                watch.confirm(header.revision());
            }
        }
        (false, false) => {
            if let Some(watch) = subscriptions.get_mut(&id) {
                watch.deleted(response.events());
            }
        }
    }
    Ok(())
}

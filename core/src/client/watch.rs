//! Follows who holds a lock.

use std::fmt;
use std::future::ready;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::watch::Receiver;

use super::client::Client;
use super::watch_poller::{Latest, is_same};
use crate::{ErrorKind, LockStatus, Name, Result};

impl Client {
    /// Follows a lock: its present holders, and then each change of holders, expiry included.
    ///
    /// A new holder is seen within a second. One that comes and goes in less can be missed. A watch
    /// only reads, and all the watches of a client are read together.
    ///
    /// A holder that releases during its [minimum hold](crate::Lock::at_least) is given again, with a
    /// [`hold_count`](crate::ClaimStatus::hold_count) of zero.
    ///
    /// # Follow the leader
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let mut watch = locks.watch("scheduler");
    /// while let Some(state) = watch.next().await {
    ///     match state {
    ///         Ok(lock) => println!("leader: {:?}", lock.holders.first().map(|it| &it.label)),
    ///         Err(error) => println!("leader unknown: {error}"),
    ///     }
    /// #   locks.shutdown().await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn watch(&self, name: impl AsRef<str>) -> Watch {
        Watch(match Name::new(name.as_ref()) {
            Ok(name) => {
                let reader = Reader {
                    client: self.clone(),
                    name,
                    states: None,
                    last: None,
                };
                stream::unfold(reader, Reader::next).fuse().boxed()
            }
            Err(error) => stream::once(ready(Err(error))).boxed(),
        })
    }
}

/// The states of one lock, from [`Client::watch`]. It is also a [`Stream`].
#[must_use = "nothing is watched until next is awaited"]
pub struct Watch(BoxStream<'static, Result<LockStatus>>);

impl Watch {
    /// The first call gives the present state. Each later one waits until the holders have changed.
    /// A slow reader skips to the latest state. Cancelling this loses nothing.
    ///
    /// An outage gives one [`Unavailable`](ErrorKind::Unavailable) error within 2 s, and the holders
    /// again once it is over. After any other error, or the client's
    /// [`shutdown`](Client::shutdown), this gives `None`.
    pub async fn next(&mut self) -> Option<Result<LockStatus>> {
        self.0.next().await
    }
}

impl Stream for Watch {
    type Item = Result<LockStatus>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}

struct Reader {
    client: Client,
    name: Name,
    states: Option<Receiver<Latest>>,
    /// What was given last.
    last: Latest,
}

impl Reader {
    async fn next(mut self) -> Option<(Result<LockStatus>, Self)> {
        if matches!(&self.last, Some(Err(error)) if error.kind() != ErrorKind::Unavailable) {
            return None;
        }
        loop {
            let state = self.next_published().await?;
            let state = state
                .and_then(|lock| lock.raised_by(self.client.shared.token_base))
                .map_err(|error| error.about(&self.name));
            // A slow reader may have missed a change and its reversal.
            if !is_same(&self.last, &state) {
                self.last = Some(state.clone());
                return Some((state, self));
            }
        }
    }

    /// `None` once the client is shut down.
    async fn next_published(&mut self) -> Latest {
        let Client {
            shared,
            watch_poller,
            ..
        } = &self.client;
        while !shared.claims.is_closed() {
            let states = (self.states)
                .get_or_insert_with(|| watch_poller.subscribe(shared, self.name.clone()));
            // If the poller has ended, the state that it left may be old: subscribe afresh.
            if states.has_changed().is_ok() && states.changed().await.is_ok() {
                return states.borrow_and_update().clone();
            }
            self.states = None;
            tokio::task::yield_now().await;
        }
        None
    }
}

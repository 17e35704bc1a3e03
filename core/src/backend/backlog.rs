//! Requests that wait to be sent, the most urgent first.

use std::collections::VecDeque;

use tokio::sync::oneshot;

/// How urgent a request is. Under overload, new work must wait so that held locks are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Priority {
    /// Keeps a claim alive. These go first.
    Renewal,
    /// Removes a claim, holding or waiting.
    Release,
    /// New claims, and reads.
    #[default]
    Other,
}

/// Requests and the callers that await their replies: by [`Priority`], and then in arrival order.
///
/// A [`Batcher`](super::Batcher) has one. This is for a store that makes its batches itself.
#[derive(Debug)]
pub struct Backlog<Request, Reply>([VecDeque<(Request, oneshot::Sender<Reply>)>; 3]);

impl<Request, Reply> Backlog<Request, Reply> {
    /// Adds a request. It is left out if the receiver is dropped before its batch is taken.
    pub fn push(&mut self, priority: Priority, request: Request) -> oneshot::Receiver<Reply> {
        let queue = &mut self.0[priority as usize];
        // While the store is stalled, requests that were given up must not pile up.
        while queue
            .pop_front_if(|(_, caller)| caller.is_closed())
            .is_some()
        {}
        let (caller, reply) = oneshot::channel();
        queue.push_back((request, caller));
        reply
    }

    /// Takes up to `most` requests, and where to send the reply to each.
    pub fn take_batch(&mut self, most: usize) -> (Vec<Request>, Vec<oneshot::Sender<Reply>>) {
        let batch = std::iter::from_fn(|| self.0.iter_mut().find_map(VecDeque::pop_front))
            .filter(|(_, caller)| !caller.is_closed())
            .take(most)
            .unzip();
        for queue in self.0.iter_mut().filter(|queue| queue.is_empty()) {
            queue.shrink_to(most);
        }
        batch
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().map(VecDeque::len).sum()
    }
}

impl<Request, Reply> Default for Backlog<Request, Reply> {
    fn default() -> Self {
        Self(Default::default())
    }
}

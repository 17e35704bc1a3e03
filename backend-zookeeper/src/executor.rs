//! Runs requests on the store's thread.
//!
//! They share one task. Tokio aligns each task to a cache line, and glibc seldom reuses such
//! blocks: with a task for each request, a client needed half as much memory again for its holds.

use std::panic::AssertUnwindSafe;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::unconstrained;

type Request = BoxFuture<'static, ()>;

pub(crate) struct Executor(UnboundedSender<Request>);

impl Executor {
    /// On the present runtime. The task ends once this is dropped and every request has ended.
    pub(crate) fn start() -> Self {
        let (sender, mut requests) = unbounded_channel();
        // Unconstrained, or a crowd of waiters would use up the one tokio budget that they all share.
        let run = |it: Request| AssertUnwindSafe(unconstrained(it)).catch_unwind().map(drop);
        let requests = stream::poll_fn(move |cx| requests.poll_recv(cx));
        tokio::spawn(requests.for_each_concurrent(None, run));
        Self(sender)
    }

    /// The request is dropped if it panics, or if the thread has stopped.
    pub(crate) fn spawn(&self, request: impl Future<Output = ()> + Send + 'static) {
        _ = self.0.send(request.boxed());
    }
}

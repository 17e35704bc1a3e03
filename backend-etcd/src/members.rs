//! Chooses among a cluster's members. The driver would spread requests over all, dead or alive.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use distlock_core::{Error, ErrorKind, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

/// How long one candidate gets to answer before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(150);

/// Which of a list of hosts, or of one host's addresses, to try first.
///
/// It moves on with every dial, because a dial follows a failure of the member used last.
#[derive(Default)]
pub(crate) struct RoundRobin(AtomicUsize);

impl RoundRobin {
    /// For another connection, which starts with the candidate that answered last.
    pub(crate) fn fork(&self) -> Self {
        Self(self.0.load(Ordering::Relaxed).saturating_sub(1).into())
    }

    /// Passes over the candidates that are unavailable or slow. Any other error ends the search.
    pub(crate) async fn first_to_answer<'a, C, T, F: Future<Output = Result<T>>>(
        &self,
        candidates: &'a [C],
        connect: impl Fn(&'a C) -> F,
    ) -> Result<T> {
        let first = self.0.fetch_add(1, Ordering::Relaxed);
        let mut untried = first..first + candidates.len();
        let mut attempts = FuturesUnordered::new();
        let mut failure = Error::invalid("no etcd endpoint was given");
        loop {
            if let Some(index) = untried.next() {
                let attempt = connect(&candidates[index % candidates.len()]);
                attempts.push(async move { (index, attempt.await) });
            }
            let attempt = tokio::select! {
                attempt = attempts.next() => attempt,
                () = sleep(HEAD_START), if !untried.is_empty() => continue,
            };
            match attempt {
                Some((index, Ok(connected))) => {
                    self.0.store(index + 1, Ordering::Relaxed);
                    return Ok(connected);
                }
                Some((_, Err(error))) if error.kind() == ErrorKind::Unavailable => failure = error,
                Some((_, Err(error))) => return Err(error),
                None => return Err(failure),
            }
        }
    }
}

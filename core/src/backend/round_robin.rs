//! Finds a server that answers, among several that would each do.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

use crate::{Error, ErrorKind, Result};

/// How long one server gets to answer before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(150);

/// How long the other servers get once one has refused. A silent one must not turn a wrong password
/// into a timeout.
const WAIT_AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// Which of a list of servers to try first.
///
/// Each search starts after the server that answered last, because it is usually that server's
/// failure that makes the client search again.
#[derive(Debug, Default)]
pub struct RoundRobin(AtomicUsize);

impl RoundRobin {
    /// For another connection, whose first search starts with the server that answered last.
    pub fn fork(&self) -> Self {
        Self(self.0.load(Ordering::Relaxed).saturating_sub(1).into())
    }

    /// Gives the first success of `ask`, or the [most specific](Error::or_more_specific) error.
    ///
    /// The next server is asked as soon as one fails, or after 150 ms. Even a refusal does not end
    /// the search, since it may be one server's own, as with an expired certificate.
    pub async fn first_to_answer<'a, S, T, F: Future<Output = Result<T>>>(
        &self,
        servers: &'a [S],
        ask: impl Fn(&'a S) -> F,
    ) -> Result<T> {
        if servers.is_empty() {
            return Err(Error::invalid("no server was given"));
        }
        let first = self.0.fetch_add(1, Ordering::Relaxed);
        let mut untried = first..first + servers.len();
        let mut attempts = FuturesUnordered::new();
        let mut failure = Error::unavailable("no server answered");
        loop {
            if let Some(index) = untried.next() {
                let attempt = ask(&servers[index % servers.len()]);
                attempts.push(async move { (index, attempt.await) });
            }
            let was_refused = failure.kind() != ErrorKind::Unavailable;
            let attempt = tokio::select! {
                biased;
                attempt = attempts.next() => attempt,
                () = sleep(HEAD_START), if !untried.is_empty() => continue,
                () = sleep(WAIT_AFTER_REFUSAL), if was_refused => None,
            };
            match attempt {
                Some((index, Ok(answer))) => {
                    self.0.store(index + 1, Ordering::Relaxed);
                    return Ok(answer);
                }
                Some((_, Err(error))) => failure = failure.or_more_specific(error),
                None => return Err(failure),
            }
        }
    }
}

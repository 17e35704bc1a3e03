//! The request that a user builds and then sends.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::Instrument;

use super::acquire::{Acquisition, Outcome};
use super::guard::Guard;
use super::hold::Hold;
use super::options::{CheckedOptions, Options};
use super::owner::Owner;
use super::shared::Shared;
use super::telemetry;
use super::wait::Wait;
use crate::{CheckedRunError, Error, ErrorKind, Name, Result, RunError};

/// A lock that is yet to be taken: set its options, then [`acquire`](Self::acquire),
/// [`try_acquire`](Self::try_acquire) or [`run_checked`](Self::run_checked).
///
/// By default it is exclusive, waits without limit, and has a lease of 30 s that is renewed until
/// release. A bad name or option is reported by those methods, before anything is taken.
#[derive(Clone)]
#[must_use = "nothing is locked until acquire, try_acquire or run is awaited"]
pub struct Lock {
    pub(super) shared: Arc<Shared>,
    owner: Option<Owner>,
    names: Result<Vec<Name>>,
    options: Options,
}

impl Owner {
    /// Like [`Client::lock`](crate::Client::lock), as this owner.
    pub fn lock(&self, name: impl AsRef<str>) -> Lock {
        self.lock_all([name])
    }

    /// Like [`Client::lock_all`](crate::Client::lock_all), as this owner.
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Lock {
        Lock::new(self.shared.clone(), Some(self.clone()), names)
    }
}

impl Lock {
    pub(super) fn new(
        shared: Arc<Shared>,
        owner: Option<Owner>,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Self {
        let names = names
            .into_iter()
            .map(|name| Name::new(name.as_ref()))
            .collect();
        Self {
            shared,
            owner,
            names,
            options: Options::default(),
        }
    }

    /// Gives up after this long. With zero, the lock is taken only if it is free.
    pub fn wait(mut self, limit: Duration) -> Self {
        self.options.wait = Some(limit);
        self
    }

    /// Sets the lease that the watchdog renews, from 100 ms to 30 days.
    ///
    /// It is how long a crashed holder blocks the rest, and an outage of two thirds of it can lose
    /// the lock.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.options.ttl = Some(ttl);
        self
    }

    /// Sets a fixed lease, from 100 ms to 30 days, in place of the watchdog.
    ///
    /// It runs from the grant, and [`Hold::renew`] restarts it.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.options.lease = Some(lease);
        self
    }

    /// Holds together with other shared claims, as a reader. Readers and writers go in arrival order.
    pub fn shared(mut self) -> Self {
        self.options.shared = true;
        self
    }

    /// Takes one of this many permits. Callers that disagree about the number take turns.
    pub fn permits(mut self, permits: u32) -> Self {
        self.options.permits = Some(permits);
        self
    }

    /// Keeps the lock taken this long after the grant, even if it is released or its process dies.
    ///
    /// With [`try_acquire`](Self::try_acquire), a job that several hosts start at about the same time
    /// runs once. To free the lock sooner if the job fails, use [`Guard::release_now`] or
    /// [`run_releasing_on_failure`](Self::run_releasing_on_failure).
    pub fn at_least(mut self, min_hold: Duration) -> Self {
        self.options.at_least = min_hold;
        self
    }

    /// Loses the lock this long after the grant, so that a hung holder cannot block the rest.
    ///
    /// The store is asked for no more time than that, so it also holds for a process that has
    /// stopped. A lease that is longer than the maximum is shortened to fit it, but not below 1 s.
    pub fn at_most(mut self, max_hold: Duration) -> Self {
        self.options.at_most = Some(max_hold);
        self
    }

    /// Says who holds the lock in [`Client::status`](crate::Client::status), in up to 256 bytes.
    pub fn label(mut self, label: impl AsRef<str>) -> Self {
        self.options.label = Some(label.as_ref().into());
        self
    }

    /// Adds the label `group` to this lock's metrics, to tell one kind of lock from another.
    ///
    /// Each value makes new series, so give the kind, such as `"invoice"`, and never a lock's name.
    pub fn metrics_group(mut self, group: &'static str) -> Self {
        self.options.group = Some(group);
        self
    }

    /// Waits for the lock.
    ///
    /// The error is [`TimedOut`](ErrorKind::TimedOut) if it was still busy when the
    /// [`wait`](Self::wait) ended, and [`Unavailable`](ErrorKind::Unavailable) if the store was then
    /// not answering; a request under way gets a second to finish. A wait without limit fails once
    /// the store has not answered for 30 s. It is also `Unavailable`, and says "overloaded", if the
    /// client was too busy with the locks that it has to ask for another.
    ///
    /// Cancelling this withdraws the claim in the background.
    pub async fn acquire(self) -> Result<Guard> {
        let limit = self.options.wait;
        self.take(Wait::starting_now(limit)).await?.map_err(|busy| {
            let message = format!("still busy after {:?}", limit.unwrap_or_default());
            Error::new(ErrorKind::TimedOut, message).about(&busy)
        })
    }

    /// Takes the lock if that needs no waiting, whatever [`wait`](Self::wait) says.
    ///
    /// It never jumps the queue. An outage is an error, never `None`. Cancelling this withdraws the
    /// claim in the background.
    pub async fn try_acquire(self) -> Result<Option<Guard>> {
        Ok(self.take(Wait::No).await?.ok())
    }

    /// Waits for the lock, does the work, and releases the lock. `Ok` means that no loss was seen,
    /// from the grant to the release.
    ///
    /// If the lock is lost, the work is dropped at its next `.await`; work that must not stop midway
    /// uses a guard. If the work finishes and the release then finds the lock lost, the error has
    /// the work's value. A release that cannot reach the store is no error: it goes on in the
    /// background. Cancelling this drops the work, and then releases the lock in the background.
    ///
    /// ```
    /// # use distlock_core::{CheckedRunError, Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// match locks.lock("invoice/42").run_checked(|_hold| async { "receipt 7" }).await {
    ///     Ok(receipt) => println!("billed once: {receipt}"),
    ///     Err(CheckedRunError::Lost { value, error }) => println!("review {value}: {error}"),
    ///     Err(other) => return Err(other.into()),
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn run_checked<F: Future>(
        self,
        work: impl FnOnce(Hold) -> F,
    ) -> Result<F::Output, CheckedRunError<F::Output>> {
        checked(self.run_and_release(work, None).await?)
    }

    /// Like [`run_checked`](Self::run_checked), but only work that returns `Ok` keeps the
    /// [minimum hold](Self::at_least). If it returns `Err`, panics or is cancelled, the lock is freed
    /// at once, so that a retry or another host can run it.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let nightly = locks.lock("report").at_least(Duration::from_secs(3600));
    /// let sent = nightly.run_releasing_on_failure(|_hold| async { Err::<(), _>("no mail server") });
    /// assert!(sent.await?.is_err());
    /// assert!(locks.status("report").await?.is_free());
    /// # Ok(()) }
    /// ```
    pub async fn run_releasing_on_failure<T, E, F: Future<Output = Result<T, E>>>(
        self,
        work: impl FnOnce(Hold) -> F,
    ) -> Result<Result<T, E>, CheckedRunError<Result<T, E>>> {
        checked(self.run_and_release(work, Some(Result::is_ok)).await?)
    }

    /// Like [`run_checked`](Self::run_checked), but finished work gives `Ok` even if the release
    /// finds that the lock was lost. That loss is only logged.
    pub async fn run<F: Future>(self, work: impl FnOnce(Hold) -> F) -> Result<F::Output, RunError> {
        Ok(self.run_and_release(work, None).await?.0)
    }

    /// The work's value, and the loss that the release found, if any. Given `is_success`, only a
    /// success keeps the minimum hold.
    async fn run_and_release<F: Future>(
        self,
        work: impl FnOnce(Hold) -> F,
        is_success: Option<fn(&F::Output) -> bool>,
    ) -> Result<(F::Output, Option<Error>), RunError> {
        let mut guard = self.acquire().await.map_err(RunError::NotAcquired)?;
        guard.keeps_min_hold = is_success.is_none();
        let value = guard.while_held(work(guard.hold())).await;
        let value = value.map_err(RunError::Interrupted)?;
        guard.keeps_min_hold = is_success.is_none_or(|is_success| is_success(&value));
        let failure = guard.release().await.err().inspect(|error| {
            tracing::warn!(%error, "the work finished, but its lock was not released cleanly");
        });
        Ok((
            value,
            failure.filter(|error| error.kind() == ErrorKind::Lost),
        ))
    }

    /// The guard, or the name that was busy.
    async fn take(self, wait: Wait) -> Result<Result<Guard, Name>> {
        let (names, shared, began) = (self.names?, &self.shared, Instant::now());
        let options = CheckedOptions::check(&self.options, shared).map_err(|error| {
            names
                .iter()
                .take(1)
                .fold(error, |error, name| error.about(name))
        })?;
        let span = telemetry::acquire_span(&names, options.mode);
        let acquisition = Acquisition {
            shared,
            owner: self.owner.as_ref(),
            options,
            wait,
        };
        let group = self.options.group;
        let waiter = (wait != Wait::No).then(|| telemetry::Waiter::new(group));
        let taking = acquisition.take_all(&names, &self.options);
        let outcome = taking.instrument(span.clone()).await;
        drop(waiter);
        let result = match outcome {
            Ok(Outcome::Held(_)) => "acquired",
            Ok(Outcome::Busy(_)) => "busy",
            Err(_) => "failed",
        };
        span.in_scope(|| telemetry::wait_ended(result, began.elapsed(), group));
        Ok(match outcome? {
            Outcome::Held(taken) => {
                let locks = taken
                    .iter()
                    .map(|one| (one.claim.entry.clone(), one.token))
                    .collect();
                let mut claims = Vec::with_capacity(taken.len());
                claims.extend(taken.into_iter().map(|one| one.claim));
                Ok(Guard::new(
                    claims,
                    Hold::new(self.shared, self.owner, locks),
                ))
            }
            Outcome::Busy(name) => Err(name),
        })
    }
}

fn checked<T>((value, loss): (T, Option<Error>)) -> Result<T, CheckedRunError<T>> {
    match loss {
        None => Ok(value),
        Some(error) => Err(CheckedRunError::Lost { value, error }),
    }
}

impl fmt::Debug for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock")
            .field("names", &self.names)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}

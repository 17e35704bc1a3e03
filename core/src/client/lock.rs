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

/// A lock that is yet to be taken, from [`Client::lock`](crate::Client::lock). Set its options, then
/// take it in one of these ways:
///
/// | Method | Use it to |
/// |---|---|
/// | [`run_checked`](Self::run_checked) | Do some work under the lock, and stop if the lock is lost |
/// | [`acquire`](Self::acquire) | Wait for a [`Guard`], for work that must not stop midway |
/// | [`try_acquire`](Self::try_acquire) | Skip the work if the lock is busy |
/// | [`campaign`](Self::campaign) | Elect a leader |
///
/// By default it is exclusive, and waits without limit. It has a lease of 30 s: the time after which
/// the store frees it, unless it is renewed. The client's watchdog thread renews it until its release.
///
/// A bad name or option is reported by the methods above, before anything is taken.
///
/// # Take a lock with options
///
/// ```
/// # use std::time::Duration;
/// # use distlock_core::{Client, MemoryStore};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> distlock_core::Result<()> {
/// # let locks = Client::new(MemoryStore::new())?;
/// let guard = locks
///     .lock("invoice/42")
///     .wait(Duration::from_secs(5))
///     .ttl(Duration::from_secs(10))
///     .label("billing on web-1")
///     .acquire()
///     .await?;
/// guard.release().await?;
/// # Ok(()) }
/// ```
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

    /// Sets a fixed lease, from 100 ms to 30 days, which the watchdog does not renew.
    ///
    /// It runs from the grant, the moment at which the lock is yours. [`Hold::renew`] restarts it.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.options.lease = Some(lease);
        self
    }

    /// Holds together with other readers, and never with a writer. All go in arrival order.
    ///
    /// # Let readers in together
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let _first = locks.lock("catalog").shared().acquire().await?;
    /// let _second = locks.lock("catalog").shared().acquire().await?;
    ///
    /// let writer = locks.lock("catalog").try_acquire().await?;
    /// assert!(writer.is_none());
    /// # Ok(()) }
    /// ```
    pub fn shared(mut self) -> Self {
        self.options.shared = true;
        self
    }

    /// Takes one of this many permits. Callers that disagree about the number take turns.
    ///
    /// # Limit concurrency
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let upload = locks.lock("uploads").permits(2);
    /// let _first = upload.clone().acquire().await?;
    /// let _second = upload.clone().acquire().await?;
    /// assert!(upload.try_acquire().await?.is_none());
    /// # Ok(()) }
    /// ```
    pub fn permits(mut self, permits: u32) -> Self {
        self.options.permits = Some(permits);
        self
    }

    /// Sets a minimum hold: the lock stays taken this long after it is granted, even if it is released
    /// or its process dies. ZooKeeper cannot do this.
    ///
    /// To free the lock sooner if the work fails, use [`Guard::release_now`] or
    /// [`run_releasing_on_failure`](Self::run_releasing_on_failure).
    ///
    /// # Run a job once across hosts
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let nightly = locks.lock("report").at_least(Duration::from_secs(600));
    /// if let Some(guard) = nightly.clone().try_acquire().await? {
    ///     println!("sending the report");
    ///     guard.release().await?;
    /// }
    ///
    /// // A host that starts a little later skips it.
    /// assert!(nightly.try_acquire().await?.is_none());
    /// # Ok(()) }
    /// ```
    pub fn at_least(mut self, min_hold: Duration) -> Self {
        self.options.at_least = min_hold;
        self
    }

    /// Sets a maximum hold: the lock is lost this long after it is granted, so that a hung holder
    /// cannot block the rest.
    ///
    /// The store is asked for no more time than that, so it also holds for a process that has
    /// stopped. A lease that is longer than the maximum is shortened to fit it, but not below 1 s.
    ///
    /// # Stop a job that hangs
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use distlock_core::{CheckedRunError, Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// let export = locks.lock("export").at_most(Duration::from_secs(3600));
    /// let outcome = export.run_checked(|_hold| std::future::pending::<()>()).await;
    /// assert!(matches!(outcome, Err(CheckedRunError::Interrupted(_))));
    /// # Ok(()) }
    /// ```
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
    /// # Errors
    ///
    /// - [`TimedOut`](ErrorKind::TimedOut) if it was still busy when the [`wait`](Self::wait) ended.
    /// - [`Unavailable`](ErrorKind::Unavailable) if the store was then not answering. A request under
    ///   way gets a second to finish. A wait without limit fails after 30 s with no answer.
    /// - `Unavailable`, saying "overloaded", if the client was too busy with the locks that it has.
    /// - [`Denied`](ErrorKind::Denied), [`Invalid`](ErrorKind::Invalid) or
    ///   [`Unsupported`](ErrorKind::Unsupported) for a refused login, a bad name or option, or an
    ///   option that the store lacks.
    ///
    /// # Cancel safety
    ///
    /// Cancelling this leaves the queue in the background. A later call starts at its back.
    ///
    /// # Tell a busy lock from an outage
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use distlock_core::{Client, ErrorKind, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// match locks.lock("order/42").wait(Duration::from_secs(2)).acquire().await {
    ///     Ok(guard) => guard.release().await?,
    ///     Err(error) if error.kind() == ErrorKind::TimedOut => println!("busy, try later"),
    ///     Err(error) => return Err(error),
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn acquire(self) -> Result<Guard> {
        let limit = self.options.wait;
        self.take(Wait::starting_now(limit)).await?.map_err(|busy| {
            let message = format!("still busy after {:?}", limit.unwrap_or_default());
            Error::new(ErrorKind::TimedOut, message).about(&busy)
        })
    }

    /// Takes the lock if that needs no waiting, whatever [`wait`](Self::wait) says. It never jumps the
    /// queue.
    ///
    /// # Errors
    ///
    /// As for [`acquire`](Self::acquire), except that a busy lock is `None`. An outage is an error,
    /// never `None`.
    ///
    /// # Cancel safety
    ///
    /// If this is cancelled, a lock that it got is released in the background.
    ///
    /// # Skip work that someone else is doing
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = Client::new(MemoryStore::new())?;
    /// match locks.lock("refresh-cache").try_acquire().await? {
    ///     Some(_guard) => println!("refreshing"),
    ///     None => println!("another host is at it"),
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn try_acquire(self) -> Result<Option<Guard>> {
        Ok(self.take(Wait::No).await?.ok())
    }

    /// Waits for the lock, does the work, and releases the lock. `Ok` means that no loss was seen,
    /// from the grant to the release.
    ///
    /// If the lock is lost, the work is dropped at its next `.await`. Work that must not stop midway
    /// uses [`acquire`](Self::acquire).
    ///
    /// # Errors
    ///
    /// The [`CheckedRunError`] says whether the work never started, was dropped, or finished with the
    /// lock lost. A release that cannot reach the store is no error: it goes on in the background.
    ///
    /// # Cancel safety
    ///
    /// Cancelling this drops the work, and then releases the lock in the background.
    ///
    /// # Guard a request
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
    /// # Let a failed job be tried again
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
                let claims = taken.into_iter().map(|one| one.claim).collect();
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

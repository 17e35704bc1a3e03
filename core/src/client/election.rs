//! Elections: taking a lock again and again, and working while it is held.

use std::future::pending;
use std::ops::Deref;
use std::pin::{Pin, pin};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use tokio::sync::watch;
use tokio::time::sleep;

use super::guard::Guard;
use super::hold::Hold;
use super::lock::Lock;
use super::timing::jittered;
use crate::{ErrorKind, Result};

/// The longest pause before campaigning again. It lets others in on a store without a queue, and
/// keeps work that returns at once from flooding the store.
const PAUSE: Duration = Duration::from_millis(500);

impl Lock {
    /// Takes part in an election: waits for the lock, runs `work` while it leads, and then waits again.
    ///
    /// If the lock is lost, the work is dropped at its next `.await`. Work that returns has
    /// resigned, and the next candidate gets in at once. Outages are waited out, whatever
    /// [`wait`](Self::wait) says.
    ///
    /// This gives `Ok` once the client is [shut down](crate::Client::shutdown), and an error for wrong
    /// credentials or bad input. Cancelling it drops the work, and releases the lock in the background.
    ///
    /// # Run a scheduler on one host at a time
    ///
    /// ```
    /// # use distlock_core::{Client, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> distlock_core::Result<()> {
    /// # let locks = &Client::new(MemoryStore::new())?;
    /// # let schedule_jobs = async |_| locks.shutdown().await.unwrap();
    /// let candidate = locks.lock("scheduler").label("10.0.0.7:8080");
    /// candidate.campaign(|term| schedule_jobs(term.token())).await
    /// # }
    /// ```
    pub async fn campaign<F: Future<Output = ()>>(self, work: impl FnMut(Term) -> F) -> Result<()> {
        self.campaign_until(pending::<()>(), work).await
    }

    /// Like [`campaign`](Self::campaign), but also gives `Ok` once `stop` has ended, as on a signal.
    ///
    /// A leader is then told through [`Term::ending`], and keeps the lock until its work returns.
    /// If the work has not returned within a third of the lease, it is dropped.
    pub async fn campaign_until<F: Future<Output = ()>>(
        self,
        stop: impl Future,
        mut work: impl FnMut(Term) -> F,
    ) -> Result<()> {
        let (mut stop, mut pause) = (pin!(stop.map(drop).fuse()), Duration::ZERO);
        while !stop.is_terminated() {
            let election = async {
                sleep(pause).await;
                self.clone().wait(Duration::MAX).acquire().await
            };
            let elected = tokio::select! {
                biased;
                () = &mut stop => break,
                elected = election => elected,
            };
            match elected {
                Ok(guard) => lead(guard, stop.as_mut(), &mut work).await,
                Err(_) if self.shared.claims.is_closed() => break,
                Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Lost) => {
                    tracing::debug!(%error, "campaigning again");
                }
                Err(error) => return Err(error),
            }
            pause = jittered(PAUSE);
        }
        Ok(())
    }
}

/// Runs the work for one term, and then releases the lock.
async fn lead<F: Future<Output = ()>>(
    guard: Guard,
    stop: Pin<&mut impl Future<Output = ()>>,
    work: impl FnOnce(Term) -> F,
) {
    let term = Term {
        hold: guard.hold(),
        warning: guard.full_validity() / 3,
        ending: watch::Sender::new(false),
        resigned: watch::Sender::new(false),
    };
    let stopped = async {
        stop.await;
        term.ending.send_replace(true);
        sleep(term.warning).await;
    };
    tokio::select! {
        biased;
        () = is_set(&term.resigned) => {}
        () = stopped => {}
        // In a block, so that work is not even called for a term that is already over.
        _ = guard.while_held(async { work(term.clone()).await }) => {}
    }
    // The client logs a loss, and finishes a failed release in the background.
    if guard.is_held() {
        _ = guard.release().await;
    }
}

async fn is_set(flag: &watch::Sender<bool>) {
    _ = flag.subscribe().wait_for(|&is_set| is_set).await;
}

/// One period as leader, from [`Lock::campaign`]. It derefs to a [`Hold`], whose token numbers the
/// term. Clones are cheap, and can go to other tasks.
#[derive(Clone, Debug)]
pub struct Term {
    hold: Hold,
    /// How long before its end the work is told.
    warning: Duration,
    /// Stays set if renewals recover, so that all the work's tasks wind down if one has.
    ending: watch::Sender<bool>,
    resigned: watch::Sender<bool>,
}

impl Term {
    /// Waits until the work should wind down and return.
    ///
    /// That is a third of the lease before the lock would be lost, to failing renewals or to a maximum
    /// hold. It is at once if the campaign is [to stop](Lock::campaign_until), or the term is
    /// resigned or over. Cancelling this changes nothing.
    pub async fn ending(&self) {
        tokio::select! {
            () = self.hold.expiring(self.warning) => {}
            () = is_set(&self.ending) => {}
        }
        self.ending.send_replace(true);
    }

    /// Whether the work should [wind down](Self::ending) and return. Once true, always true.
    pub fn is_ending(&self) -> bool {
        if self.hold.valid_for() <= self.warning {
            self.ending.send_replace(true);
        }
        *self.ending.borrow()
    }

    /// Drops the work at its next `.await`, and hands over to the next candidate. This one then
    /// campaigns again, behind the others. Once the term is over, this does nothing.
    pub fn resign(&self) {
        self.resigned.send_replace(true);
        self.ending.send_replace(true);
    }
}

impl Deref for Term {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.hold
    }
}

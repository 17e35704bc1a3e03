//! Clients that die, stall or exit, in processes of their own.

use std::time::SystemTime;

use nix::sys::signal::Signal;

use crate::harness::child::{Job, Process};
use crate::kit::*;

cases! {
    a_stopped_holder_is_fenced_off: [Scratch],
    a_killed_holder_frees_the_lock: [Scratch],
    killed_waiters_cost_one_lease_in_all: [Scratch],
    a_killed_reader_frees_the_lock: [Scratch, Has(Modes)],
    a_killed_holder_frees_its_permit: [Scratch, Has(Modes)],
    a_minimum_hold_outlasts_a_kill: [Scratch, Has(MinHold)],
    a_minimum_hold_outlasts_an_exit: [Outside, Has(MinHold)],
    returning_from_main_frees_the_lock: [Outside],
    a_wall_clock_that_is_ahead_decides_nothing: [Outside, With(Link)],
    a_wall_clock_that_is_behind_decides_nothing: [Outside, With(Link)],
}

const NAME: &str = Job::NAME;

/// A client about to come to harm. Where no other process can reach the store, it is severed from
/// the store instead, which the store cannot tell from death.
enum Victim {
    Process(Box<Process>),
    Severable {
        actor: Actor,
        guard: Option<Guard>,
        _waiters: Vec<Waiter>,
    },
}

impl Victim {
    async fn holding(cx: &Context, job: Job) -> Result<(Self, distlock_core::Token)> {
        if cx.subject.in_process {
            let actor = cx.actor().await?;
            let guard = take(job.lock(&actor)).await?;
            let token = guard.token();
            return Ok((
                Self::Severable {
                    actor,
                    guard: Some(guard),
                    _waiters: Vec::new(),
                },
                token,
            ));
        }
        let mut process = Process::start(cx, job).await?;
        let token = process.holds().await?;
        Ok((Self::Process(process.into()), token))
    }

    async fn waiting(cx: &Context, job: Job) -> Result<Self> {
        if cx.subject.in_process {
            let actor = cx.actor().await?;
            let _waiters = job.queue(&actor).await?;
            return Ok(Self::Severable {
                actor,
                guard: None,
                _waiters,
            });
        }
        let mut process = Process::start(cx, job).await?;
        process.waits().await?;
        Ok(Self::Process(process.into()))
    }

    async fn kill(self) -> Result<()> {
        match self {
            Self::Process(process) => process.kill().await,
            Self::Severable { .. } => self.stop(),
        }
    }

    fn stop(&self) -> Result<()> {
        match self {
            Self::Process(process) => process.signal(Signal::SIGSTOP)?,
            Self::Severable { actor, .. } => actor.set_severed(true),
        }
        Ok(())
    }

    /// Lets a stopped holder go on to its end, and says whether it found its guard valid.
    async fn resume(self) -> Result<bool> {
        match self {
            Self::Process(mut process) => {
                process.signal(Signal::SIGCONT)?;
                process.finish().await
            }
            Self::Severable { actor, guard, .. } => {
                actor.set_severed(false);
                Ok(guard.is_some_and(|guard| guard.is_held()))
            }
        }
    }
}

async fn a_stopped_holder_is_fenced_off(cx: Context) -> Result<()> {
    let b = cx.actor().await?;
    let (a, stale) = Victim::holding(&cx, Job::hold(cx.ttl())).await?;
    a.stop()?;
    let resume_at = Instant::now() + 2 * cx.ttl();
    let guard = take_by(cx.after_expiry(), b.lock(NAME)).await?;
    // A register that has seen the new token refuses a write with a lower one.
    rises(stale, guard.token())?;
    sleep_until(resume_at).await;
    ensure!(
        !a.resume().await?,
        "a holder woke from two leases' sleep with a valid guard"
    );
    linger().await;
    busy(b.lock(NAME)).await?;
    still_holds(&guard).await
}

async fn a_killed_holder_frees_the_lock(cx: Context) -> Result<()> {
    frees_on_death(&cx, Mode::Exclusive, Mode::Exclusive).await
}

async fn a_killed_reader_frees_the_lock(cx: Context) -> Result<()> {
    frees_on_death(&cx, Mode::Shared, Mode::Exclusive).await
}

async fn a_killed_holder_frees_its_permit(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    let other = take(a.lock(NAME).permits(2)).await?;
    frees_on_death(&cx, Mode::Permits(2), Mode::Permits(2)).await?;
    still_holds(&other).await
}

async fn frees_on_death(cx: &Context, mode: Mode, next_mode: Mode) -> Result<()> {
    let b = cx.actor().await?;
    let (a, token) = Victim::holding(
        cx,
        Job {
            mode,
            ..Job::hold(cx.ttl())
        },
    )
    .await?;
    let mut waiter = b.enqueue(in_mode(b.lock(NAME), next_mode)).await?;
    sleep(cx.ttl() / 2).await;
    waiter.still_waits()?;
    a.kill().await?;
    rises(token, waiter.granted_by(cx.after_expiry()).await?.token())
}

async fn killed_waiters_cost_one_lease_in_all(cx: Context) -> Result<()> {
    let [a, c] = cx.actors().await?;
    let guard = take(a.lock(NAME)).await?;
    let ten = Victim::waiting(
        &cx,
        Job {
            waiters: 10,
            ..Job::hold(cx.ttl())
        },
    )
    .await?;
    let last = c.enqueue(c.lock(NAME)).await?;
    ten.kill().await?;
    let deadline = cx.after_expiry();
    // Handing the lock to a dead waiter must not give it a new lease.
    sleep(cx.ttl() / 2).await;
    guard.release().await?;
    last.granted_by(deadline).await.map(drop)
}

async fn a_minimum_hold_outlasts_a_kill(cx: Context) -> Result<()> {
    let (b, started, at_least) = (cx.actor().await?, Instant::now(), 2 * cx.ttl());
    let (a, _) = Victim::holding(
        &cx,
        Job {
            at_least,
            ..Job::hold(cx.ttl())
        },
    )
    .await?;
    a.kill().await?;
    take_by(cx.soon() + at_least, b.lock(NAME))
        .await
        .map(drop)?;
    not_before(started, at_least)
}

async fn a_minimum_hold_outlasts_an_exit(cx: Context) -> Result<()> {
    let (b, started, at_least) = (cx.actor().await?, Instant::now(), 2 * cx.ttl());
    let mut a = Process::start(
        &cx,
        Job {
            at_least,
            ..Job::hold(LONG)
        },
    )
    .await?;
    a.holds().await?;
    a.finish().await?;
    take_by(cx.soon() + at_least, b.lock(NAME))
        .await
        .map(drop)?;
    not_before(started, at_least)
}

async fn returning_from_main_frees_the_lock(cx: Context) -> Result<()> {
    let (b, mut a) = (
        cx.actor().await?,
        Process::start(&cx, Job::hold(LONG)).await?,
    );
    let token = a.holds().await?;
    busy(b.lock(NAME)).await?;
    ensure!(a.finish().await?, "the child lost its lock");
    rises(token, take_by(cx.soon(), b.lock(NAME)).await?.token())
}

async fn a_wall_clock_that_is_ahead_decides_nothing(cx: Context) -> Result<()> {
    decides_nothing(&cx, "+3h", "AAA+11").await
}

async fn a_wall_clock_that_is_behind_decides_nothing(cx: Context) -> Result<()> {
    decides_nothing(&cx, "-3h", "BBB-13").await
}

async fn decides_nothing(cx: &Context, offset: &str, zone: &str) -> Result<()> {
    let a = cx.actor().await?;
    let first = take(a.lock(NAME)).await?;
    let mut skewed = Process::start_skewed(cx, Job::hold(cx.ttl()), offset, zone).await?;
    let skew = SystemTime::now().duration_since(skewed.wall_clock);
    let skew = skew.unwrap_or_else(|ahead| ahead.duration());
    ensure!(
        skew > Duration::from_secs(3600),
        "faketime moved the child's clock by only {skew:?}"
    );

    sleep(cx.ttl() / 2).await;
    let earlier = first.token();
    first
        .release()
        .await
        .context("the skewed client took over a live lock")?;
    let token = skewed.holds().await?;
    rises(earlier, token)?;

    let mut waiter = a.enqueue(a.lock(NAME)).await?;
    sleep(cx.ttl()).await;
    waiter.still_waits()?;
    skewed.kill().await?;
    rises(token, waiter.granted_by(cx.after_expiry()).await?.token())
}

//! Keeps the job inside the lock's validity, from its start until its whole group has gone.

use std::io;
use std::process::Command;
use std::time::Duration;

use distlock::{Hold, Limits};
use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::job::{Change, Ended, Job};
use super::supervisor::{Supervisor, now};
use crate::args::RunArgs;
use crate::exit::{Failure, LOST, SYSTEM};
use crate::signals::Signals;

const DEFAULT_LEASE: Duration = Duration::from_secs(30);
const LOOK_AGAIN: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub(super) lease: Duration,
    /// The time between TERM and KILL.
    pub(super) grace: Duration,
    /// How long the job may run before TERM.
    at_most: Option<Duration>,
}

impl Timing {
    pub(super) fn new(args: &RunArgs, limits: Limits) -> Self {
        let lease = args
            .ttl
            .or(args.lease)
            .unwrap_or(DEFAULT_LEASE)
            .max(limits.least_lease);
        Self {
            lease,
            grace: (lease / 6).min(Duration::from_secs(5)),
            at_most: args.at_most,
        }
    }

    /// A store may grant far less than the lease, and the grace must fit between its renewals.
    pub(super) fn fitted_to(self, hold: &Hold) -> Self {
        let validity = hold.valid_for();
        // A tenth of the grace allows for the time that has passed since the grant.
        let covers_whole_job =
            |at_most: Duration| at_most.saturating_add(self.grace * 9 / 10) <= validity;
        if self.at_most.is_some_and(covers_whole_job) {
            return self;
        }
        let grace = self.grace.min(validity / 3).max(4 * LOOK_AGAIN);
        Self { grace, ..self }
    }
}

struct Watch<'a> {
    hold: &'a Hold,
    grace: Duration,
    supervisor: Supervisor,
    /// When `--at-most` is up.
    time_up_at: Duration,
    kill_at: Duration,
    interrupted: bool,
}

pub(super) async fn watch(
    command: Command,
    hold: &Hold,
    timing: Timing,
    mut signals: Signals,
) -> Result<Ended, Failure> {
    let (lifeline, our_end) = io::pipe()?;
    let supervisor = Supervisor::start(our_end.try_clone()?)?;
    let mut watch = Watch {
        hold,
        grace: timing.grace,
        supervisor,
        time_up_at: now().saturating_add(timing.at_most.unwrap_or(Duration::MAX)),
        kill_at: Duration::ZERO,
        interrupted: false,
    };
    let mut child_changed = signal(SignalKind::child())?;
    watch.pass_on_deadline()?;
    hold.check()?;
    let job = Job::start(command, &watch.supervisor, lifeline)?;
    signals.catch_too(&[Signal::SIGWINCH])?;
    if job.has_terminal_access() {
        signals.catch_too(&[Signal::SIGTSTP])?;
    }

    let ended = loop {
        let was_held = hold.is_held();
        watch.keep_in_time(&job)?;
        match job.change()? {
            Some(Change::Ended(ended)) => break ended,
            Some(Change::Stopped(signal)) => {
                job.follow_stop(signal);
                // If nothing can stop us, this keeps the job from stopping and resuming in a spin.
                sleep(LOOK_AGAIN).await;
                watch.keep_in_time(&job)?;
                job.resume(signal);
            }
            None => tokio::select! {
                signal = signals.next() => { job.signal(signal); }
                _ = child_changed.recv() => {}
                _ = hold.lost(), if was_held => {}
                () = sleep(watch.next_look()) => {}
            },
        }
    };
    watch.interrupted |= watch.supervisor.has_acted();
    let interrupted = watch.interrupted;
    watch.clear_out(&job).await?;
    if interrupted {
        hold.check()?;
        let name = hold.name();
        return Err(Failure::new(
            LOST,
            format!("lock {name:?}: its time was running out, so the job was stopped"),
        ));
    }
    Ok(ended)
}

impl Watch<'_> {
    fn pass_on_deadline(&mut self) -> Result<(), Failure> {
        self.interrupted |= self.supervisor.has_acted();
        // The clock is read first, so a pause between the two only makes the deadline earlier.
        let (now, left) = (now(), self.hold.valid_for());
        self.kill_at = match left {
            // Removed by force: the job hears at once, and still gets its grace.
            Duration::ZERO => self.kill_at.min(now + self.grace),
            _ if self.interrupted => self.kill_at,
            _ => now + left,
        };
        let term_at = self.kill_at.saturating_sub(self.grace).min(self.time_up_at);
        match self.supervisor.order(term_at, self.kill_at) {
            true => Ok(()),
            false => Err(Failure::new(
                SYSTEM,
                "the job's supervisor has gone, so the job was killed",
            )),
        }
    }

    /// Killing here too covers a supervisor that has been stopped.
    fn keep_in_time(&mut self, job: &Job) -> Result<(), Failure> {
        self.pass_on_deadline()?;
        if now() >= self.kill_at {
            self.interrupted = true;
            job.signal(Signal::SIGKILL);
        }
        Ok(())
    }

    /// Soon enough to pass each renewal on long before the TERM that it puts off.
    fn next_look(&self) -> Duration {
        self.kill_at
            .saturating_sub(now())
            .clamp(LOOK_AGAIN, self.grace / 4)
    }

    /// What the job left in its group may not outlive the lock. It gets a moment to finish, then
    /// TERM, then KILL.
    async fn clear_out(&mut self, job: &Job) -> Result<(), Failure> {
        let moment = self.grace.min(Duration::from_secs(1));
        for (signal, patience) in [
            (None, moment),
            (Some(Signal::SIGTERM), self.grace),
            (Some(Signal::SIGKILL), moment),
        ] {
            let until = Instant::now() + patience;
            let mut remains = job.signal(signal);
            while remains && Instant::now() < until {
                sleep(LOOK_AGAIN).await;
                self.keep_in_time(job)?;
                remains = job.signal(None);
            }
        }
        Ok(())
    }
}

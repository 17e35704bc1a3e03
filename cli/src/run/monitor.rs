//! Keeps the job inside the lock's validity, from its start until all its processes have gone.

use std::time::Duration;

use distlock::Hold;
use nix::libc;
use tokio::time::sleep;

use super::forward::Forwarder;
use super::job::{Change, Ended, Job, Spec};
use super::messages::{Deadline, now};
use super::terminal::Terminal;
use super::timing::Timing;
use crate::exit::{Failure, LOST};
use crate::signals::Signals;
use crate::text::say;

const SHORTEST_SLEEP: Duration = Duration::from_millis(10);
const LOOK_FOR_LEFTOVERS_EVERY: Duration = Duration::from_millis(25);
/// What leftover processes get to finish by themselves, and to die of KILL.
const MOMENT: Duration = Duration::from_secs(1);
const MOST_LEFTOVERS_NAMED: usize = 5;

pub(super) struct Monitor<'a> {
    hold: &'a Hold,
    timing: Timing,
    job: Job,
    signals: Forwarder,
    /// When `--at-most` is up.
    time_up_at: Duration,
    kill_at: Duration,
    out_of_time: bool,
}

impl<'a> Monitor<'a> {
    /// An error means that the job did not start.
    pub(super) async fn start(
        spec: Spec,
        hold: &'a Hold,
        timing: Timing,
        signals: Signals,
    ) -> Result<Self, Failure> {
        let terminal = Terminal::open();
        let signals = Forwarder::new(signals, terminal.is_some())?;
        let (mut time_up_at, mut kill_at) = (Duration::MAX, Duration::ZERO);
        let first_deadline = || {
            time_up_at = now().saturating_add(timing.at_most.unwrap_or(Duration::MAX));
            kill_at = now() + hold.valid_for();
            hold.check()?;
            Ok(deadline(kill_at, timing, time_up_at))
        };
        let job = Job::start(spec, terminal, first_deadline).await?;
        Ok(Self {
            hold,
            timing,
            job,
            signals,
            time_up_at,
            kill_at,
            out_of_time: false,
        })
    }

    pub(super) async fn until_job_ends(mut self) -> Result<Ended, Failure> {
        let ended = loop {
            if let Some(ended) = self.step(Duration::MAX).await? {
                break ended;
            }
        };
        let why_stopped = self.out_of_time.then(|| self.why_out_of_time());
        self.stop_leftovers().await?;
        if let Some(cause) = why_stopped {
            self.hold.check()?;
            let name = self.hold.name();
            let error = (self.hold.renewal_error()).map_or(String::new(), |it| format!(": {it:#}"));
            return Err(Failure::new(
                LOST,
                format!("lock {name:?}: {cause}, so the job was stopped{error}"),
            ));
        }
        Ok(ended)
    }

    fn why_out_of_time(&self) -> &'static str {
        if self.kill_at >= self.time_up_at {
            "--at-most was running out"
        } else if self.timing.is_fixed {
            "--lease was running out"
        } else {
            "it was not renewed in time"
        }
    }

    /// Deals with the next thing that happens, waiting at most `longest` for it.
    async fn step(&mut self, longest: Duration) -> Result<Option<Ended>, Failure> {
        let was_held = self.hold.is_held();
        let pause = self.keep_in_time()?.min(longest);
        tokio::select! {
            change = self.job.next_change() => match change? {
                Change::Ended(ended) => return Ok(Some(ended)),
                Change::OutOfTime => self.out_of_time = true,
                Change::Suspended(signal) => {
                    self.job.follow_suspension(signal);
                    // This merges with the CONT that continued us.
                    self.signals.push(libc::SIGCONT);
                }
            },
            signals = self.signals.next() => {
                // A CONT must not wake a job whose deadline has passed.
                self.keep_in_time()?;
                signals.into_iter().for_each(|signal| self.job.pass_on(signal));
            }
            _ = self.hold.lost(), if was_held => {}
            () = sleep(pause) => {}
        }
        Ok(None)
    }

    /// Tells the supervisor the deadline, and says how soon to do that again.
    fn keep_in_time(&mut self) -> Result<Duration, Failure> {
        // The clock is read first, so a pause between the two only makes the deadline earlier.
        let (now, left) = (now(), self.hold.valid_for());
        self.kill_at = match left {
            // Removed by force: the job hears at once, and still gets its grace.
            Duration::ZERO => self.kill_at.min(now + self.timing.grace()),
            _ if self.out_of_time => self.kill_at,
            _ => now + left,
        };
        let deadline = deadline(self.kill_at, self.timing, self.time_up_at);
        self.job.supervisor.order(deadline)?;
        let pause = match self.kill_at.saturating_sub(now) {
            // Killing here too covers a supervisor that is stuck.
            Duration::ZERO => {
                self.out_of_time = true;
                self.job.processes.kill();
                MOMENT
            }
            until_kill if self.out_of_time => until_kill,
            // Each renewal is passed on long before the TERM that it puts off.
            until_kill => until_kill.saturating_sub(self.timing.grace()) / 4,
        };
        Ok(pause.max(SHORTEST_SLEEP))
    }

    /// What the job left running may not outlive the lock. It gets a moment to finish, then TERM,
    /// then KILL.
    async fn stop_leftovers(&mut self) -> Result<(), Failure> {
        let (at_first, was_in_time) = (self.job.processes.names(), !self.out_of_time);
        if self.all_end_within(MOMENT).await? {
            // They may have ended of the supervisor's TERM.
            let term_at = deadline(self.kill_at, self.timing, self.time_up_at).term_at;
            if was_in_time && now() >= term_at && !at_first.is_empty() {
                report_leftovers(at_first);
            }
            return Ok(());
        }
        report_leftovers(self.job.processes.names());
        // Many programs take a second TERM as the order to skip their clean-up.
        if !self.job.had_term {
            self.job.processes.signal(libc::SIGTERM, false);
            self.job.processes.signal(libc::SIGCONT, false);
        }
        if !self.all_end_within(self.timing.grace()).await? {
            self.job.processes.kill();
            self.all_end_within(MOMENT).await?;
        }
        Ok(())
    }

    async fn all_end_within(&mut self, patience: Duration) -> Result<bool, Failure> {
        let until = now() + patience;
        while self.job.processes.remain() {
            if now() >= until {
                return Ok(false);
            }
            self.step(LOOK_FOR_LEFTOVERS_EVERY).await?;
        }
        Ok(true)
    }
}

fn report_leftovers(mut names: Vec<String>) {
    if names.len() > MOST_LEFTOVERS_NAMED {
        let more = names.drain(MOST_LEFTOVERS_NAMED..).count();
        names.push(format!("{more} more"));
    }
    say(&format!(
        "the job has exited, so the processes that it left are stopped: {}; to leave a daemon \
         running, start it with setsid",
        names.join(", ")
    ));
}

fn deadline(kill_at: Duration, timing: Timing, time_up_at: Duration) -> Deadline {
    Deadline {
        term_at: kill_at.saturating_sub(timing.grace()).min(time_up_at),
        kill_at,
    }
}

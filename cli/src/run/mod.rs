//! `run`: take the lock, run the job, release the lock.
//!
//! Three processes take part. `distlock` holds the lock, and passes signals on. Its child, the
//! supervisor, starts the job and stops it by the lock's deadline.

mod forward;
mod job;
mod messages;
mod monitor;
mod processes;
mod spawn;
mod supervisor;
mod supervisor_main;
mod terminal;
mod timing;

use std::convert::Infallible;
use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use distlock::{Client, ErrorKind, Hold, Lock, Name};

use self::monitor::Monitor;
pub(crate) use self::processes::SUPERVISE;
pub(crate) use self::supervisor_main::supervise;
use self::timing::Timing;
use crate::args::RunArgs;
use crate::exit::{Failure, Outcome, USAGE};
use crate::store::URL_VARIABLE;
use crate::text::say;
use crate::wait::Wait;

pub(crate) async fn run(url: String, args: &RunArgs) -> Outcome {
    let (timing, words) = (Timing::new(args)?, args.job_words()?);
    processes::reap_in_background()?;
    let mut wait = Wait::begin(&args.lock, args.at_least.map(|_| Duration::ZERO))?;
    let client = wait.connect(&url).await?;
    let timing = timing.within(client.limits());

    let mut holdings = wait.inherited(&client).await?;
    let names = args.lock.names.iter();
    let names: Vec<&Name> = names.filter(|it| holdings.token(it).is_none()).collect();
    let mut variables = vec![(URL_VARIABLE, url)];
    if names.is_empty() {
        // The outer run holds every name, and monitors this process.
        variables.extend(holdings.variables(&args.lock.names));
        let error = Command::new(&words[0])
            .args(&words[1..])
            .envs(variables)
            .exec();
        return Err(job::cannot_start(&words[0], &error));
    }
    let guard = wait
        .take(&client, &names, |lock| args.terms(lock, timing))
        .await?;
    holdings.add(&guard);
    variables.extend(holdings.variables(&args.lock.names));

    let started = async {
        let timing = timing.fitted_to(&guard).await?;
        let job = job::Spec {
            words,
            variables,
            signal_main_only: args.signal_main_only,
        };
        Monitor::start(job, &guard, timing, wait.into_signals()).await
    };
    let (ended, keeps_minimum_hold) = match started.await {
        Ok(monitor) => {
            let ended = tokio::select! {
                ended = monitor.until_job_ends() => ended,
                never = notice_eviction(&client, &guard, timing), if timing.is_fixed => match never {},
            };
            let succeeded = ended.as_ref().is_ok_and(job::Ended::succeeded);
            (ended, succeeded || !args.release_on_failure)
        }
        Err(failure) => (Err(failure), false),
    };
    let released = match keeps_minimum_hold {
        true => guard.release().await,
        false => guard.release_now().await,
    };
    match released {
        Err(lost) if lost.kind() == ErrorKind::Lost => {
            return Err(ended.err().unwrap_or(lost.into()));
        }
        Err(error) if error.kind() == ErrorKind::Invalid => say(&error.to_string()),
        Err(error) => say(&format!("{error:#}; the lock is left to expire")),
        // Lets the watchdog close its connection, which a server would count as aborted.
        Ok(()) => _ = client.shutdown().await,
    }
    Ok(ended?.pass_on())
}

/// A fixed lease has no renewals to tell it of a forced release, so this looks in their place.
async fn notice_eviction(client: &Client, hold: &Hold, timing: Timing) -> Infallible {
    loop {
        tokio::time::sleep(timing.eviction_check_interval()).await;
        for (name, token) in hold.tokens() {
            if let Ok(lock) = client.status(name).await
                && !lock.holders.iter().any(|it| it.token == Some(token))
            {
                // The store refuses this, which ends the hold.
                _ = hold.renew().await;
            }
        }
    }
}

impl RunArgs {
    /// The program and its arguments.
    fn job_words(&self) -> Result<Vec<OsString>, Failure> {
        let Some(text) = &self.command else {
            if self.job.is_empty() {
                let problem = "no job is given; put -- before it, as in run NAME -- make deploy";
                return Err(Failure::new(USAGE, problem));
            }
            return Ok(self.job.clone());
        };
        // Otherwise `run a psql -c TEXT` would lock "psql", and give the SQL to a shell.
        if let Some(second) = self.lock.names.get(1) {
            let problem = format!(
                "-c takes one lock and one quoted text, so {second:?} is a word too many; to run \
                 a program, put -- before it; for several locks, write NAME... -- sh -c TEXT"
            );
            return Err(Failure::new(USAGE, problem));
        }
        let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
        let shell = shell.unwrap_or("/bin/sh".into());
        Ok(vec![shell, "-c".into(), text.clone()])
    }

    fn terms(&self, lock: Lock, timing: Timing) -> Lock {
        let mut lock = match timing.is_fixed {
            true => lock.lease(timing.lease),
            false => lock.ttl(timing.lease),
        };
        if let Some(at_most) = self.at_most {
            // The job is told at `at_most`, and is still covered while it stops.
            lock = lock.at_most(at_most.saturating_add(timing.grace()));
        }
        lock.at_least(self.at_least.unwrap_or_default())
    }
}

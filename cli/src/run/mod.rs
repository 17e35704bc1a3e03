//! `run`: take the lock, run the job, release the lock.

mod job;
mod nested;
pub(crate) mod supervisor;
mod terminal;
mod watch;

use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use distlock::{Client, ErrorKind, Guard, Hold, Limits, Lock, Mode, Name};

use self::nested::Holdings;
use self::watch::Timing;
use crate::args::RunArgs;
use crate::exit::{self, BUSY, Failure, Outcome, USAGE};
use crate::report;
use crate::signals::{ENDING, Signals};
use crate::store::URL_VARIABLE;
use crate::text::say;

const RECONNECT_PAUSE: Duration = Duration::from_millis(250);
const WITHDRAW_WITHIN: Duration = Duration::from_secs(2);

pub(crate) async fn run(url: String, args: &RunArgs) -> Outcome {
    args.check()?;
    let mut signals = Signals::catch(ENDING)?;
    let (client, wait) = tokio::select! {
        biased;
        signal = signals.next() => return Ok(exit::by_signal(signal as i32)),
        connected = connect_within(&url, args.wait()) => connected?,
    };
    let taken = tokio::select! {
        biased;
        signal = signals.next() => Err(signal),
        taken = take(&client, args, wait) => Ok(taken?),
    };
    let (mut holdings, guard) = match taken {
        Ok(Some(taken)) => taken,
        Ok(None) => return Ok(BUSY),
        Err(signal) => {
            // Dying of the signal would skip the wait at exit, and leave the claim in the queue.
            _ = tokio::time::timeout(WITHDRAW_WITHIN, client.shutdown()).await;
            return Ok(exit::by_signal(signal as i32));
        }
    };

    let mut command = Command::new(&args.job[0]);
    command.args(&args.job[1..]).env(URL_VARIABLE, url);
    if let Some(guard) = &guard {
        holdings.add(guard);
    }
    holdings.export(&args.names, &mut command);
    let Some(guard) = guard else {
        // The outer run holds every name, and watches over this process group.
        return Err(job::cannot_start(&args.job[0], &command.exec()));
    };

    let timing = Timing::new(args, client.limits()).fitted_to(&guard);
    let ended = tokio::select! {
        ended = watch::watch(command, &guard, timing, signals) => ended,
        never = notice_eviction(&client, &guard, timing), if args.lease.is_some() => match never {},
    };
    let released = guard.release().await;
    let ended = ended?;
    match released {
        Err(lost) if lost.kind() == ErrorKind::Lost => return Err(lost.into()),
        Err(error) if error.kind() == ErrorKind::Invalid => say(&error.to_string()),
        Err(error) => say(&format!("{error}; the lock is left to expire")),
        Ok(()) => {}
    }
    Ok(ended.pass_on())
}

/// `None` if busy. There is no guard if outer runs hold every name.
async fn take(
    client: &Client,
    args: &RunArgs,
    wait: Option<Duration>,
) -> Result<Option<(Holdings, Option<Guard>)>, Failure> {
    let holdings = Holdings::inherited(client, &args.names, args.mode()).await?;
    let names: Vec<&Name> = args
        .names
        .iter()
        .filter(|name| holdings.token(name).is_none())
        .collect();
    if names.is_empty() {
        return Ok(Some((holdings, None)));
    }
    // Busy is an everyday outcome for cron, which mails whatever a job prints.
    let on_terminal = io::stderr().is_terminal();
    let acquired = tokio::select! {
        acquired = args.options(client.lock_all(&names), client.limits(), wait).acquire() => acquired,
        never = say_who_holds(client, &names), if on_terminal => match never {},
    };
    match acquired {
        Ok(guard) => Ok(Some((holdings, Some(guard)))),
        Err(error) if error.kind() == ErrorKind::TimedOut && !on_terminal => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// A bounded wait also covers a store that is not up yet. Gives what is left of the wait.
async fn connect_within(
    url: &str,
    wait: Option<Duration>,
) -> Result<(Client, Option<Duration>), Failure> {
    let (began, mut left) = (Instant::now(), wait);
    loop {
        let error = match distlock::connect(url).await {
            Ok(client) => return Ok((client, left)),
            Err(error) => error,
        };
        if error.kind() != ErrorKind::Unavailable || wait.is_none_or(|wait| began.elapsed() >= wait)
        {
            return Err(error.into());
        }
        tokio::time::sleep(RECONNECT_PAUSE).await;
        left = wait.map(|wait| wait.saturating_sub(began.elapsed()));
    }
}

/// A fixed lease has no renewals to tell it of a forced release, so this looks in their place.
async fn notice_eviction(client: &Client, hold: &Hold, timing: Timing) -> Infallible {
    loop {
        tokio::time::sleep(2 * timing.grace).await;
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

async fn say_who_holds(client: &Client, names: &[&Name]) -> Infallible {
    tokio::time::sleep(Duration::from_millis(300)).await;
    for name in names {
        if let Ok(lock) = client.status(name).await
            && !lock.waiters.is_empty()
        {
            let holders: Vec<_> = lock.holders.iter().map(report::who).collect();
            say(&format!(
                "waiting for {name}, held by {}",
                holders.join(", ")
            ));
        }
    }
    std::future::pending().await
}

impl RunArgs {
    /// What the library cannot check, as it is given other names and another maximum.
    fn check(&self) -> Result<(), Failure> {
        let repeated = self
            .names
            .iter()
            .enumerate()
            .find(|&(at, name)| self.names[..at].contains(name));
        let problem = match (repeated, self.at_least.unwrap_or_default(), self.at_most) {
            (Some((_, name)), ..) => format!("the name {name:?} is listed twice"),
            (_, _, Some(Duration::ZERO)) => "--at-most must be above zero".into(),
            (_, least, Some(most)) if least > most => {
                format!("--at-least ({least:?}) is above --at-most ({most:?})")
            }
            _ => return Ok(()),
        };
        Err(Failure::new(USAGE, problem))
    }

    fn mode(&self) -> Mode {
        match self.permits {
            Some(permits) => Mode::Permits(permits),
            None if self.shared => Mode::Shared,
            None => Mode::Exclusive,
        }
    }

    /// `None` for no limit.
    fn wait(&self) -> Option<Duration> {
        (self.wait).or((self.no_wait || self.at_least.is_some()).then_some(Duration::ZERO))
    }

    fn options(&self, mut lock: Lock, limits: Limits, wait: Option<Duration>) -> Lock {
        let timing = Timing::new(self, limits);
        lock = if self.lease.is_some() {
            lock.lease(timing.lease)
        } else {
            lock.ttl(timing.lease)
        };
        if let Some(wait) = wait {
            lock = lock.wait(wait);
        }
        if self.shared {
            lock = lock.shared();
        }
        if let Some(permits) = self.permits {
            lock = lock.permits(permits);
        }
        if let Some(at_most) = self.at_most {
            // The job is told at `at_most`, and is still covered while it stops.
            lock = lock.at_most(at_most.saturating_add(timing.grace));
        }
        if let Some(label) = &self.label {
            lock = lock.label(label);
        }
        lock.at_least(self.at_least.unwrap_or_default())
    }
}

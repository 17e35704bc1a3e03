//! Waiting for the store and then for the locks, as `run` and `acquire` both do.

use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::ops::Range;
use std::time::{Duration, Instant};

use distlock::{ClaimStatus, Client, ErrorKind, Guard, Lock, Mode, Name};
use nix::sys::signal::Signal;
use tokio::time::{sleep, timeout};

use crate::args::LockArgs;
use crate::exit::{self, Failure, USAGE};
use crate::nested::Holdings;
use crate::report::{self, roughly};
use crate::signals::Signals;
use crate::text::say;

const RECONNECT_PAUSE_MILLIS: Range<u64> = 250..750;
/// Longer, since a crowd is trying, and those that did connect keep the lock busy meanwhile.
const FULL_SERVER_PAUSE_MILLIS: Range<u64> = 2000..5000;
/// A server that stays full for so long may need an operator.
const REPORT_FULL_AFTER: Duration = Duration::from_secs(60);
/// A full server can also be too busy to say so.
const COUNTS_AS_FULL_FOR: Duration = Duration::from_secs(15);
const WITHDRAW_WITHIN: Duration = Duration::from_secs(2);
const STATUS_WITHIN: Duration = Duration::from_secs(2);
/// A shorter wait is not worth a line.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(300);

/// A signal ends the wait at any step.
pub(crate) struct Wait<'a> {
    args: &'a LockArgs,
    began: Instant,
    /// What is left for the locks once the store answers. `None` for no limit.
    limit: Option<Duration>,
    signals: Signals,
}

impl<'a> Wait<'a> {
    /// `default_limit` applies if the user gave none.
    pub(crate) fn begin(
        args: &'a LockArgs,
        default_limit: Option<Duration>,
    ) -> Result<Self, Failure> {
        // The library does not see the names that an outer run holds.
        for (at, name) in args.names.iter().enumerate() {
            if args.names[..at].contains(name) {
                let problem = format!("the name {name:?} is listed twice");
                return Err(Failure::new(USAGE, problem));
            }
        }
        let no_wait = args.no_wait.then_some(Duration::ZERO);
        Ok(Self {
            args,
            began: Instant::now(),
            limit: args.wait.or(no_wait).or(default_limit),
            signals: Signals::catch_all_ending()?,
        })
    }

    pub(crate) async fn connect(&mut self, url: &str) -> Result<Client, Failure> {
        let announce = async {
            sleep(ANNOUNCE_AFTER).await;
            say("waiting for the store to answer");
            std::future::pending::<Infallible>().await
        };
        let connected = tokio::select! {
            biased;
            signal = self.signals.next() => return Err(self.end_by(signal)),
            connected = connect_within(url, self.limit) => connected,
            never = announce, if self.args.verbose => match never {},
        };
        let (client, limit) = connected.inspect_err(|_| self.explain("an error, which follows"))?;
        self.limit = limit;
        Ok(client)
    }

    /// Which of the names an outer run holds.
    pub(crate) async fn inherited(&mut self, client: &Client) -> Result<Holdings, Failure> {
        let mode = match self.args.permits {
            Some(permits) => Mode::Permits(permits),
            None if self.args.shared => Mode::Shared,
            None => Mode::Exclusive,
        };
        let looking = Holdings::inherited(client, &self.args.names, mode);
        self.unless_signalled(client, looking).await?
    }

    /// `terms` sets the options that are the command's own, such as the lease.
    pub(crate) async fn take(
        &mut self,
        client: &Client,
        names: &[&Name],
        terms: impl FnOnce(Lock) -> Lock,
    ) -> Result<Guard, Failure> {
        let lock = self.with_options(terms(client.lock_all(names)));
        // Busy is an everyday outcome for cron, which mails whatever a job prints.
        let talks = self.args.verbose || io::stderr().is_terminal();
        let is_bounded = self.limit.is_some();
        let acquire = async {
            match is_bounded {
                true => lock.acquire().await,
                false => wait_for_room(|| lock.clone().acquire()).await,
            }
        };
        let taking = async {
            tokio::select! {
                taken = acquire => taken,
                never = announce_holders(client, names), if talks => match never {},
            }
        };
        match self.unless_signalled(client, taking).await? {
            Ok(guard) => {
                if self.args.verbose {
                    let waited = self.so_far();
                    for (name, token) in guard.tokens() {
                        say(&format!("took {name} after {waited}, with token {token}"));
                    }
                }
                Ok(guard)
            }
            Err(busy) if busy.kind() == ErrorKind::TimedOut => {
                if talks {
                    let name = busy.name().unwrap_or(names[0]);
                    let holders = holders(client, name).await;
                    self.say_why(&format!(
                        "{name} is {}",
                        holders.as_deref().unwrap_or("busy")
                    ));
                }
                Err(Failure::silent(self.args.conflict_exit_code))
            }
            Err(error) => {
                self.explain("an error, which follows");
                Err(error.into())
            }
        }
    }

    /// A signal cancels the work, and withdraws all the client's claims.
    pub(crate) async fn unless_signalled<T>(
        &mut self,
        client: &Client,
        work: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        let signal = tokio::select! {
            biased;
            signal = self.signals.next() => signal,
            done = work => return Ok(done),
        };
        // Dying of the signal would skip the wait at exit, and leave a claim in the queue.
        _ = timeout(WITHDRAW_WITHIN, client.shutdown()).await;
        Err(self.end_by(signal))
    }

    /// The signals stay caught, so that none is lost between the wait and what follows it.
    pub(crate) fn into_signals(self) -> Signals {
        self.signals
    }

    fn with_options(&self, mut lock: Lock) -> Lock {
        if let Some(limit) = self.limit {
            lock = lock.wait(limit);
        }
        if self.args.shared {
            lock = lock.shared();
        }
        if let Some(permits) = self.args.permits {
            lock = lock.permits(permits);
        }
        if let Some(label) = &self.args.label {
            lock = lock.label(label);
        }
        lock
    }

    fn end_by(&self, signal: i32) -> Failure {
        self.explain(&match Signal::try_from(signal) {
            Ok(named) => format!("got {named}"),
            Err(_) => format!("got signal {signal}"),
        });
        Failure::silent(exit::by_signal(signal))
    }

    fn explain(&self, reason: &str) {
        if self.args.verbose {
            self.say_why(reason);
        }
    }

    fn say_why(&self, reason: &str) {
        let names: Vec<_> = self.args.names.iter().map(Name::as_str).collect();
        let (names, waited) = (names.join(", "), self.so_far());
        say(&format!("gave up on {names} after {waited}: {reason}"));
    }

    fn so_far(&self) -> String {
        roughly(self.began.elapsed())
    }
}

/// A bounded wait also covers a store that is not up yet. Gives what is left of the wait.
async fn connect_within(
    url: &str,
    wait: Option<Duration>,
) -> distlock::Result<(Client, Option<Duration>)> {
    let Some(wait) = wait else {
        return Ok((wait_for_room(|| distlock::connect(url)).await?, None));
    };
    let (began, mut left) = (Instant::now(), wait);
    loop {
        match distlock::connect(url).await {
            Err(error) if error.kind() == ErrorKind::Unavailable && began.elapsed() < wait => {
                _ = timeout(wait.saturating_sub(began.elapsed()), pause(&error)).await;
                left = wait.saturating_sub(began.elapsed());
            }
            connected => return Ok((connected?, Some(left))),
        }
    }
}

/// Tries again for as long as the server is full. It is often the lock's other waiters that fill it.
async fn wait_for_room<T, F: Future<Output = distlock::Result<T>>>(
    attempt: impl Fn() -> F,
) -> distlock::Result<T> {
    let mut report_at = Some(Instant::now() + REPORT_FULL_AFTER);
    let mut last_full = None;
    loop {
        let error = match attempt().await {
            Err(error) if error.kind() == ErrorKind::Unavailable => error,
            outcome => return outcome,
        };
        if error.is_server_full() {
            last_full = Some(Instant::now());
        }
        if last_full.is_none_or(|at| at.elapsed() > COUNTS_AS_FULL_FOR) {
            return Err(error);
        }
        if report_at.take_if(|at| *at <= Instant::now()).is_some() {
            say(&format!("still waiting: {error}"));
        }
        pause(&error).await;
    }
}

/// Of random length, so that commands that started together do not retry together.
async fn pause(after: &distlock::Error) {
    let millis = match after.is_server_full() {
        true => FULL_SERVER_PAUSE_MILLIS,
        false => RECONNECT_PAUSE_MILLIS,
    };
    sleep(Duration::from_millis(fastrand::u64(millis))).await;
}

async fn announce_holders(client: &Client, names: &[&Name]) -> Infallible {
    sleep(ANNOUNCE_AFTER).await;
    for name in names {
        if let Ok(lock) = client.status(name).await
            && !lock.waiters.is_empty()
        {
            say(&format!("waiting for {name}, {}", held_by(&lock.holders)));
        }
    }
    std::future::pending().await
}

/// `None` if they have gone by now, or the store does not say.
async fn holders(client: &Client, name: &str) -> Option<String> {
    let lock = timeout(STATUS_WITHIN, client.status(name))
        .await
        .ok()?
        .ok()?;
    (!lock.is_free()).then(|| held_by(&lock.holders))
}

fn held_by(holders: &[ClaimStatus]) -> String {
    let describe = |holder: &ClaimStatus| match (report::who(holder), holder.time_left) {
        (who, Some(left)) if holder.hold_count == 0 => {
            format!(
                "{who} (finished; its minimum hold has {} left)",
                roughly(left)
            )
        }
        (who, _) => who.to_owned(),
    };
    let each: Vec<_> = holders.iter().map(describe).collect();
    format!("held by {}", each.join(", "))
}

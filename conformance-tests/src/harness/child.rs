//! Clients in other processes, which a case can kill or stop.
//!
//! The child is the test binary again. It reads its job from the environment, and speaks in lines.

use std::env;
use std::io::Write;
use std::process::{ExitCode, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, bail};
use distlock_core::{Lock, Mode, Ticket, Token, Watchdog};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines, Stdin};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::Context;
use crate::kit::{Actor, LONG, Waiter, in_mode, within};
use crate::subject::Connect;

const URL: &str = "DISTLOCK_CONFORMANCE_URL";
const JOB: &str = "DISTLOCK_CONFORMANCE_JOB";

/// What a child does with the lock [`Job::NAME`].
#[derive(Clone, Copy)]
pub(crate) struct Job {
    pub(crate) mode: Mode,
    pub(crate) ttl: Duration,
    pub(crate) at_least: Duration,
    /// With none, it acquires the lock. Otherwise this many claims queue for it.
    pub(crate) waiters: usize,
    /// If set, it only serves [`Process::issue`] and [`Process::use_ticket`], and `ttl` is the fixed lease.
    pub(crate) tickets: bool,
}

impl Job {
    pub(crate) const NAME: &str = "job";

    pub(crate) fn hold(ttl: Duration) -> Self {
        Self {
            mode: Mode::Exclusive,
            ttl,
            at_least: Duration::ZERO,
            waiters: 0,
            tickets: false,
        }
    }

    pub(crate) fn lock(self, actor: &Actor) -> Lock {
        let lock = in_mode(actor.lock(Self::NAME), self.mode).ttl(self.ttl);
        if self.at_least.is_zero() {
            lock
        } else {
            lock.at_least(self.at_least)
        }
    }

    pub(crate) async fn queue(self, actor: &Actor) -> Result<Vec<Waiter>> {
        let waiters = (0..self.waiters)
            .map(|_| Waiter::start(self.lock(actor)))
            .collect();
        actor.has_queued(self.waiters).await?;
        Ok(waiters)
    }

    fn encode(self) -> String {
        let (ttl, at_least) = (self.ttl.as_millis(), self.at_least.as_millis());
        let (mode, waiters, tickets) = (self.mode.code(), self.waiters, self.tickets);
        format!("{mode} {ttl} {at_least} {waiters} {tickets}")
    }

    fn decode(text: &str) -> Result<Self> {
        let [mode, ttl, at_least, waiters, tickets] = text.split(' ').collect::<Vec<_>>()[..]
        else {
            bail!("{text:?} is not a job");
        };
        Ok(Self {
            mode: Mode::from_code(mode.parse()?),
            ttl: Duration::from_millis(ttl.parse()?),
            at_least: Duration::from_millis(at_least.parse()?),
            waiters: waiters.parse()?,
            tickets: tickets.parse()?,
        })
    }
}

/// The parent's end. A child that is still there when this is dropped is killed.
pub(crate) struct Process {
    /// The client's process, or one that waits for it.
    child: Child,
    client: Pid,
    orders: ChildStdin,
    news: Lines<BufReader<ChildStdout>>,
    /// What its wall clock read when it started.
    pub(crate) wall_clock: SystemTime,
}

impl Process {
    pub(crate) async fn start(cx: &Context, job: Job) -> Result<Self> {
        Self::spawn(Command::new(env::current_exe()?), cx, job).await
    }

    /// Starts a child whose wall clock is off by an offset such as `+3h`, in another time zone.
    pub(crate) async fn start_skewed(
        cx: &Context,
        job: Job,
        offset: &str,
        zone: &str,
    ) -> Result<Self> {
        let mut command = Command::new("faketime");
        command.args(["-m", "--exclude-monotonic", "-f", offset]);
        command.arg(env::current_exe()?).env("TZ", zone);
        // It would announce its child's death, which is no news.
        command.stderr(Stdio::null());
        let started = Self::spawn(command, cx, job).await;
        started.context("running a child under the faketime command, which must be installed")
    }

    async fn spawn(mut command: Command, cx: &Context, job: Job) -> Result<Self> {
        command.env(URL, cx.url()).env(JOB, job.encode());
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let orders = child.stdin.take().context("the child's stdin")?;
        let mut news = BufReader::new(child.stdout.take().context("the child's stdout")?).lines();
        let client = Pid::from_raw(hear(&mut news, "pid").await?.parse()?);
        let seconds = hear(&mut news, "clock").await?.parse()?;
        let wall_clock = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        Ok(Self {
            child,
            client,
            orders,
            news,
            wall_clock,
        })
    }

    pub(crate) async fn holds(&mut self) -> Result<Token> {
        Ok(hear(&mut self.news, "holds").await?.parse()?)
    }

    pub(crate) async fn waits(&mut self) -> Result<()> {
        hear(&mut self.news, "waits").await.map(drop)
    }

    /// Has a holder look at its guard, and then return from `main` without releasing it.
    pub(crate) async fn finish(&mut self) -> Result<bool> {
        self.orders.write_all(b"\n").await?;
        let was_held = hear(&mut self.news, "is_held").await?.parse()?;
        within(LONG, "the child to exit", self.child.wait()).await??;
        Ok(was_held)
    }

    /// Has it take a lock and make a ticket of it, and then return from `main`.
    pub(crate) async fn issue(mut self, name: &str) -> Result<Ticket> {
        let ticket = self.order("issue", name).await?.parse()?;
        within(LONG, "the child to exit", self.child.wait()).await??;
        Ok(ticket)
    }

    /// Has it `renew` or `release` a ticket, which must succeed.
    pub(crate) async fn use_ticket(&mut self, verb: &str, ticket: &Ticket) -> Result<()> {
        self.order(verb, &ticket.to_string()).await.map(drop)
    }

    async fn order(&mut self, verb: &str, object: &str) -> Result<String> {
        let order = format!("{verb} {object}\n");
        self.orders.write_all(order.as_bytes()).await?;
        hear(&mut self.news, verb).await
    }

    pub(crate) fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.client, signal)?)
    }

    pub(crate) async fn kill(mut self) -> Result<()> {
        self.signal(Signal::SIGKILL)?;
        self.child.wait().await?;
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Once the child has been reaped, the pid may be somebody else's.
        if matches!(self.child.try_wait(), Ok(None)) {
            _ = self.signal(Signal::SIGKILL);
        }
    }
}

async fn hear(news: &mut Lines<BufReader<ChildStdout>>, topic: &str) -> Result<String> {
    let line = within(LONG, "word from the child", news.next_line()).await??;
    let line = line.context("the child exited early")?;
    match line.split_once(' ') {
        Some((said, value)) if said == topic => Ok(value.to_owned()),
        _ => bail!("expected {topic:?} from the child, which said: {line}"),
    }
}

/// In a child, does the job. Otherwise returns `None`.
pub(super) fn serve_if_asked(connect: &Connect) -> Option<ExitCode> {
    let (url, job) = (env::var(URL).ok()?, env::var(JOB).ok()?);
    let served = || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(serve(connect, url, Job::decode(&job)?))
    };
    Some(match served() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = say("error", format!("{error:#}"));
            ExitCode::FAILURE
        }
    })
}

async fn serve(connect: &Connect, url: String, job: Job) -> Result<()> {
    say("pid", std::process::id())?;
    say("clock", SystemTime::UNIX_EPOCH.elapsed()?.as_secs())?;
    let actor = Actor::new(connect(url).await?, Watchdog::OwnThread)?;
    // It also ends when the parent dies.
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    if job.tickets {
        return serve_tickets(&actor, job, orders).await;
    }
    if job.waiters > 0 {
        let waiters = job.queue(&actor).await?;
        say("waits", waiters.len())?;
        orders.next_line().await?;
        return Ok(());
    }
    let guard = job.lock(&actor).wait(LONG).acquire().await?;
    say("holds", guard.token())?;
    orders.next_line().await?;
    say("is_held", guard.is_held())
}

async fn serve_tickets(actor: &Actor, job: Job, mut orders: Lines<BufReader<Stdin>>) -> Result<()> {
    while let Some(order) = orders.next_line().await? {
        let (verb, object) = order.split_once(' ').context("an order has two words")?;
        match verb {
            "issue" => {
                let lock = actor.lock(object).lease(job.ttl).at_least(job.at_least);
                return say(verb, lock.acquire().await?.into_ticket().await?);
            }
            "renew" => _ = actor.renew_ticket(&object.parse()?).await?,
            "release" => actor.release_ticket(&object.parse()?).await?,
            _ => bail!("{verb:?} is not an order"),
        }
        say(verb, "done")?;
    }
    Ok(())
}

fn say(topic: &str, value: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{topic} {value}")?)
}

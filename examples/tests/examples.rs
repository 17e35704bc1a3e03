//! Runs each example as its docs say to.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use distlock_testbed::{Setup, Testbed};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

fn example(program: impl AsRef<OsStr>, url: &str, args: &[&str]) -> Command {
    let mut command = Command::new(program);
    command
        .args(args)
        .env("DISTLOCK_URL", url)
        .stderr(Stdio::inherit());
    command
}

fn output_of(mut command: Command) -> Result<String> {
    Ok(String::from_utf8(command.output()?.stdout)?)
}

fn file_store() -> Result<(TempDir, String)> {
    let folder = TempDir::new()?;
    let url = format!("sqlite://{}/locks.db", folder.path().display());
    Ok((folder, url))
}

/// An example that runs until it is killed.
struct Running(Child);

impl Running {
    fn start(mut command: Command) -> Result<Self> {
        Ok(Self(command.stdout(Stdio::piped()).spawn()?))
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.0.id().try_into()?), signal)?)
    }

    fn rest_of_line(&mut self, start: &str) -> Result<String> {
        let lines = BufReader::new(self.0.stdout.as_mut().context("no pipe")?).lines();
        let mut rests = lines
            .map_while(Result::ok)
            .filter_map(|line| line.strip_prefix(start).map(str::to_owned));
        rests
            .next()
            .with_context(|| format!("it ended without saying {start:?}"))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// `scripts/check-features` sets the variable to a build that has this store's feature alone.
async fn stock_is_sold_exactly(setup: Setup) -> Result<()> {
    let stock = std::env::var_os("DISTLOCK_STOCK").unwrap_or(env!("CARGO_BIN_EXE_stock").into());
    let testbed = Testbed::new(setup);
    let url = testbed.url("shop").await?;
    assert_eq!(output_of(example(stock, &url, &[]))?, "sold 40 of 40\n");
    Ok(())
}

#[tokio::test]
async fn stock_on_redis() -> Result<()> {
    stock_is_sold_exactly(Setup::Redis).await
}

#[tokio::test]
async fn stock_on_mysql() -> Result<()> {
    stock_is_sold_exactly(Setup::Mysql).await
}

#[tokio::test]
async fn stock_on_postgres() -> Result<()> {
    stock_is_sold_exactly(Setup::PostgresPooler).await
}

#[tokio::test]
async fn stock_on_etcd() -> Result<()> {
    stock_is_sold_exactly(Setup::Etcd).await
}

#[test]
fn stock_is_oversold_without_the_lock() -> Result<()> {
    let report = output_of(example(
        env!("CARGO_BIN_EXE_stock"),
        "memory://",
        &["--no-lock"],
    ))?;
    let sold: usize = report.split(' ').nth(1).context("no report")?.parse()?;
    assert!(sold > 40, "{report}");
    Ok(())
}

#[tokio::test]
async fn the_standby_takes_over_from_a_killed_leader() -> Result<()> {
    let testbed = Testbed::new(Setup::Redis);
    let url = testbed.url("election").await?;
    let leader = |argument| example(env!("CARGO_BIN_EXE_leader"), &url, &[argument]);

    let mut one = Running::start(leader("one"))?;
    let first_term: i64 = one.rest_of_line("leading in term ")?.parse()?;
    let mut two = Running::start(leader("two"))?;
    let began = Instant::now();
    while output_of(leader("--who"))? != "leader: one\nstandby: two\n" {
        ensure!(
            began.elapsed() < Duration::from_secs(30),
            "the standby never showed"
        );
    }

    drop(one);
    assert!(two.rest_of_line("leading in term ")?.parse::<i64>()? > first_term);
    assert_eq!(output_of(leader("--who"))?, "leader: two\n");
    Ok(())
}

#[test]
fn the_table_refuses_a_stale_holder() -> Result<()> {
    let (_folder, url) = file_store()?;
    let report = output_of(example(env!("CARGO_BIN_EXE_fenced_write"), &url, &[]))?;
    assert_eq!(
        report,
        "next holder: written\nstale holder: refused\nbalance: 120\n"
    );
    Ok(())
}

/// Starts a `fenced_transaction`, and stops it between its fence and its commit.
fn stopped_in_its_transaction(url: &str) -> Result<Running> {
    let mut command = example(env!("CARGO_BIN_EXE_fenced_transaction"), url, &[]);
    command.stdin(Stdio::piped());
    let mut holder = Running::start(command)?;
    holder.rest_of_line("press Enter")?;
    holder.signal(Signal::SIGSTOP)?;
    drop(holder.0.stdin.take());
    Ok(holder)
}

fn successor(url: &str) -> Result<Running> {
    let mut command = example(env!("CARGO_BIN_EXE_fenced_transaction"), url, &[]);
    command.stdin(Stdio::null());
    Running::start(command)
}

#[tokio::test]
async fn a_stopped_holder_cannot_commit_after_its_successor() -> Result<()> {
    let testbed = Testbed::new(Setup::PostgresPooler);
    let url = testbed.url("bank").await?;
    let mut stopped = stopped_in_its_transaction(&url)?;
    for balance in ["120", "140"] {
        assert_eq!(successor(&url)?.rest_of_line("committed ")?, balance);
    }
    stopped.signal(Signal::SIGCONT)?;
    assert!(!stopped.0.wait()?.success());
    let balance = testbed.cli(&["-c", "SELECT balance FROM accounts"]).await?;
    assert_eq!(balance.trim(), "140");
    Ok(())
}

#[tokio::test]
async fn a_successor_waits_for_a_stopped_holders_open_transaction() -> Result<()> {
    let patient = ["--idle_in_transaction_session_timeout=2min"];
    let testbed = Testbed::new(Setup::Postgres).with_args(patient);
    let url = testbed.url("bank").await?;
    let mut stopped = stopped_in_its_transaction(&url)?;
    let mut next = successor(&url)?;
    // Until the stopped holder's lease is long over, and the other has asked again since.
    let overdue = "SELECT min(expires_at) < now() - interval '2s' AND count(*) = 2 \
                   FROM distlock_claims";
    while testbed.cli(&["-c", overdue]).await?.trim() != "t" {
        ensure!(next.0.try_wait()?.is_none(), "the successor did not wait");
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    stopped.signal(Signal::SIGCONT)?;
    assert_eq!(stopped.rest_of_line("committed ")?, "120");
    assert_eq!(next.rest_of_line("committed ")?, "140");
    Ok(())
}

#[test]
fn a_double_click_pays_once() -> Result<()> {
    let (_folder, url) = file_store()?;
    let mut server = Running::start(example(
        env!("CARGO_BIN_EXE_web_orders"),
        &url,
        &["127.0.0.1:0"],
    ))?;
    let address = server.rest_of_line("listening on ")?;

    let send = |order: u64| -> Result<TcpStream> {
        let mut stream = TcpStream::connect(&address)?;
        write!(stream, "POST /orders/{order}/pay HTTP/1.0\r\n\r\n")?;
        Ok(stream)
    };
    let mut answers = Vec::new();
    for mut stream in [send(1)?, send(1)?, send(2)?] {
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        answers.push(response.lines().last().context("no answer")?.to_owned());
    }
    answers.sort();
    assert_eq!(answers, ["already paid", "paid", "paid"]);
    Ok(())
}

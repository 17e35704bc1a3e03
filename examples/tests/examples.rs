//! Runs each example as its docs say to.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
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

/// An example that runs until it is stopped, and the lines that it prints.
struct Running(Child, Receiver<String>);

impl Running {
    fn start(mut command: Command) -> Result<Self> {
        let mut child = command.stdout(Stdio::piped()).spawn()?;
        let mut output = BufReader::new(child.stdout.take().context("no pipe")?).lines();
        let (printed, lines) = mpsc::channel();
        std::thread::spawn(move || output.try_for_each(|line| printed.send(line.ok()?).ok()));
        Ok(Self(child, lines))
    }

    /// Skips to the next line that starts so.
    fn rest_of_line(&self, start: &str) -> Result<String> {
        std::iter::from_fn(|| self.1.recv_timeout(Duration::from_secs(60)).ok())
            .find_map(|line| line.strip_prefix(start).map(str::to_owned))
            .with_context(|| format!("it never said {start:?}"))
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.0.id().try_into()?), signal)?)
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

/// Waits until all the copies name the same leader, who is one of them.
fn agreed_leader(copies: &BTreeMap<&str, Running>) -> Result<String> {
    let (mut named, began) = (BTreeMap::new(), Instant::now());
    loop {
        for (name, copy) in copies {
            let views = copy.1.try_iter().filter(|line| line.contains("leader"));
            named.extend(views.map(|view| (name, view)));
        }
        let all_name = |leader: &&&str| {
            let view = format!("leader: {leader}");
            named.values().filter(|&it| *it == view).count() == copies.len()
        };
        if let Some(leader) = copies.keys().find(all_name) {
            return Ok(leader.to_string());
        }
        ensure!(began.elapsed().as_secs() < 60, "they say {named:?}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[tokio::test]
async fn three_copies_keep_a_leader_through_a_kill_and_a_restart_of_the_store() -> Result<()> {
    let testbed = Testbed::new(Setup::Redis);
    let url = testbed.url("election").await?;
    testbed.kill(0).await?;
    let mut copies = BTreeMap::new();
    for name in ["one", "two", "three"] {
        let copy = example(env!("CARGO_BIN_EXE_leader"), &url, &[name]);
        copies.insert(name, Running::start(copy)?);
    }
    let all_see_the_outage = |copies: &BTreeMap<_, Running>| {
        (copies.values()).try_for_each(|copy| copy.rest_of_line("leader unknown").map(drop))
    };
    all_see_the_outage(&copies)?;
    testbed.heal().await?;

    copies.remove(&*agreed_leader(&copies)?);
    let second = agreed_leader(&copies)?;

    testbed.kill(0).await?;
    // In either order.
    let mut awaited = vec!["stepping down", "leader unknown"];
    while !awaited.is_empty() {
        let line = copies[&*second].rest_of_line("")?;
        awaited.retain(|start| !line.starts_with(start));
    }
    testbed.heal().await?;

    let mut third = (copies.remove(&*agreed_leader(&copies)?)).context("no leader")?;
    third.signal(Signal::SIGINT)?;
    assert!(third.0.wait()?.success());
    agreed_leader(&copies).map(drop)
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
    let stopped = stopped_in_its_transaction(&url)?;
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

/// One process of `web_orders`.
struct Server {
    process: Running,
    address: String,
}

impl Server {
    fn start(folder: &TempDir, url: &str) -> Result<Self> {
        let args = ["127.0.0.1:0", "orders.db"];
        let mut command = example(env!("CARGO_BIN_EXE_web_orders"), url, &args);
        command.current_dir(folder);
        let process = Running::start(command)?;
        let address = process.rest_of_line("listening on ")?;
        Ok(Self { process, address })
    }

    fn send(&self, request: &str) -> Result<TcpStream> {
        let mut stream = TcpStream::connect(&self.address)?;
        write!(stream, "{request} HTTP/1.0\r\n\r\n")?;
        Ok(stream)
    }

    fn pay(&self, order: u64) -> Result<TcpStream> {
        self.send(&format!("POST /orders/{order}/pay"))
    }

    /// Returns while the card is being charged.
    fn start_paying(&self, order: u64) -> Result<TcpStream> {
        let stream = self.pay(order)?;
        (self.process).rest_of_line(&format!("charging order {order}"))?;
        Ok(stream)
    }
}

/// The status and the body.
fn answer(mut stream: TcpStream) -> Result<String> {
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    let parts = response.split(' ').nth(1).zip(response.lines().last());
    let (status, body) = parts.context("no answer")?;
    Ok(format!("{status} {body}"))
}

fn two_servers() -> Result<(TempDir, String, [Server; 2])> {
    let (folder, url) = file_store()?;
    let servers = [Server::start(&folder, &url)?, Server::start(&folder, &url)?];
    Ok((folder, url, servers))
}

#[test]
fn a_double_click_on_two_servers_pays_once() -> Result<()> {
    let (_folder, _, [a, b]) = two_servers()?;
    let mut answers = Vec::new();
    for stream in [a.pay(1)?, b.pay(1)?, b.pay(2)?] {
        answers.push(answer(stream)?);
    }
    answers.sort();
    assert_eq!(answers, ["200 already paid", "200 paid", "200 paid"]);
    Ok(())
}

#[tokio::test]
async fn a_paused_server_cannot_write_after_the_next_holder() -> Result<()> {
    let (_folder, url, [a, b]) = two_servers()?;
    let locks = distlock::connect(url).await?;
    let stale = a.start_paying(1)?;
    a.process.signal(Signal::SIGSTOP)?;
    // In place of waiting for its lease to run out.
    assert_eq!(locks.force_release("order/1", None).await?.len(), 1);
    assert_eq!(answer(b.pay(1)?)?, "200 paid");
    a.process.signal(Signal::SIGCONT)?;
    assert_eq!(answer(stale)?, "503 try again");
    Ok(())
}

#[test]
fn a_stopped_server_finishes_a_payment_whose_caller_has_gone() -> Result<()> {
    let (_folder, _, [mut a, b]) = two_servers()?;
    drop(a.start_paying(1)?);
    a.process.signal(Signal::SIGTERM)?;
    assert!(a.process.0.wait()?.success());
    assert_eq!(answer(b.pay(1)?)?, "200 already paid");
    Ok(())
}

#[tokio::test]
async fn a_server_is_ready_once_its_store_is() -> Result<()> {
    let (folder, testbed) = (TempDir::new()?, Testbed::new(Setup::Redis));
    let url = testbed.url("shop").await?;
    testbed.kill(0).await?;
    let server = Server::start(&folder, &url)?;
    assert_eq!(answer(server.send("GET /ready")?)?, "503 try again");
    testbed.heal().await?;
    assert_eq!(answer(server.send("GET /ready")?)?, "200 ready");
    Ok(())
}

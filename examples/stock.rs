//! Four worker processes sell from one stock. With `--no-lock` they oversell it.

use std::io::{BufRead, BufReader, stdin};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

const UNITS: usize = 40;
const WORKERS: usize = 4;

#[tokio::main]
async fn main() -> Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => open_shop("--lock"),
        ["--no-lock"] => open_shop("--no-lock"),
        ["worker", stock, locking] => work(stock.as_ref(), locking == "--lock").await,
        _ => bail!("usage: stock [--no-lock]"),
    }
}

async fn work(stock: &Path, locking: bool) -> Result<()> {
    let locks = distlock::connect(env::var("DISTLOCK_URL").context("set DISTLOCK_URL")?).await?;
    println!("ready");
    stdin().read_line(&mut String::new())?;

    loop {
        let sold = if locking {
            locks
                .lock("stock/teapots")
                .run_checked(|_| sell_one(stock))
                .await?
        } else {
            sell_one(stock).await
        };
        if !sold? {
            return Ok(());
        }
        println!("sold");
    }
}

/// Reads, decides, then writes: right only if nobody else does so in between.
async fn sell_one(stock: &Path) -> Result<bool> {
    let left: usize = fs::read_to_string(stock)?.parse()?;
    if left == 0 {
        return Ok(false);
    }
    tokio::time::sleep(Duration::from_millis(10)).await; // taking the payment
    let draft = stock.with_extension(std::process::id().to_string());
    fs::write(&draft, (left - 1).to_string())?;
    fs::rename(draft, stock)?;
    Ok(true)
}

fn open_shop(locking: &str) -> Result<()> {
    let stock = env::temp_dir().join(format!("stock-{}", std::process::id()));
    fs::write(&stock, UNITS.to_string())?;

    let mut workers = Vec::new();
    for _ in 0..WORKERS {
        let mut command = Command::new(env::current_exe()?);
        command.arg("worker").arg(&stock).arg(locking);
        let mut worker = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut lines = BufReader::new(worker.stdout.take().context("no pipe")?).lines();
        lines.next().context("a worker could not start")??;
        workers.push((worker, lines));
    }
    // Closing their input starts them all at once.
    workers
        .iter_mut()
        .for_each(|(worker, _)| drop(worker.stdin.take()));

    let mut sold = 0;
    for (mut worker, sales) in workers {
        sold += sales.count();
        ensure!(worker.wait()?.success(), "a worker failed");
    }
    fs::remove_file(stock)?;
    println!("sold {sold} of {UNITS}");
    ensure!(sold == UNITS, "the stock was oversold");
    Ok(())
}

//! The command for long runs, which is also the workers' program.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use distlock_conformance::broken::Flaw;
use distlock_torture::{Config, Store, check, run, summary, timeline, work};

/// Contends for locks while processes, links and servers fail, and checks the history.
///
/// Exits with 1 if a promise was broken.
#[derive(Parser)]
struct Arguments {
    /// sqlite, or a set-up of the testbed, such as redis-sentinel, mysql or etcd-cluster
    setup: Store,
    /// Decides the faults and the workers' choices [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// For how long to start new faults
    #[arg(long, default_value = "10m", value_parser = duration)]
    length: Duration,
    /// Leave out min_replicas and restart_grace, to see what Redis does without them
    #[arg(long)]
    without_safeguards: bool,
    /// Break the store on purpose, with a flaw such as no-expiry or repeats-tokens
    #[arg(long)]
    flaw: Option<Flaw>,
    /// Where the history and the timeline go
    #[arg(long, default_value = "target/torture")]
    out: PathBuf,
}

fn duration(text: &str) -> Result<Duration> {
    Ok(fundu_systemd::parse(text, None, None)?.try_into()?)
}

fn main() -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    if let [_, role, orders] = &std::env::args_os().collect::<Vec<_>>()[..]
        && role == "worker"
    {
        return runtime
            .block_on(work(&orders.to_string_lossy()))
            .map(|never| match never {});
    }

    let arguments = Arguments::parse();
    let out = &arguments.out;
    fs::create_dir_all(out).with_context(|| format!("creating {}", out.display()))?;
    let config = Config {
        store: arguments.setup,
        seed: arguments.seed.unwrap_or_else(|| fastrand::u32(..).into()),
        length: arguments.length,
        safeguards: !arguments.without_safeguards,
        flaw: arguments.flaw,
        program: std::env::current_exe()?,
    };
    println!("{}, seed {}", config.store, config.seed);
    let history = runtime.block_on(run(&config))?;
    let verdict = check(&history);
    println!("{}", summary(&history, &verdict));

    let stem = out.join(format!("{}-{}", config.store, config.seed));
    let (lines, picture) = (stem.with_extension("jsonl"), stem.with_extension("svg"));
    fs::write(&lines, history.to_json_lines())?;
    fs::write(&picture, timeline(&history, &verdict))?;
    println!(
        "History: {}\nTimeline: {}",
        lines.display(),
        picture.display()
    );
    Ok(ExitCode::from(u8::from(!verdict.violations.is_empty())))
}

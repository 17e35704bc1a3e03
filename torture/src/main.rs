//! The command for long runs, which is also the workers' program.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;
use distlock_conformance::broken::Flaw;
use distlock_torture::{
    Config, Outcome, Pace, Store, TABLE_HEAD, run, summary, table_row, timeline, with_commas, work,
};
use parking_lot::Mutex;

/// The slowest start first, and the fastest make up the total.
const ALL: [&str; 14] = [
    "postgres-standby",
    "etcd-to-mysql",
    "postgres-pooler",
    "mysql",
    "zookeeper-to-postgres",
    "etcd-cluster",
    "zookeeper-ensemble",
    "redis-to-etcd",
    "postgres",
    "redis-sentinel",
    "sqlite",
    "redis-cluster",
    "valkey",
    "redis",
];

/// Contends for locks while processes, links and servers fail, and checks the history.
///
/// Exits with 1 if a promise was broken, or a run failed or fell short of its grants.
#[derive(Parser)]
struct Arguments {
    /// sqlite, a set-up of the testbed such as etcd-cluster, or a move such as redis-to-etcd
    #[arg(default_values = ALL)]
    setups: Vec<Store>,
    /// Many tasks, holds near zero, and bursts of overload
    #[arg(long)]
    full_speed: bool,
    /// Decides the faults and the workers' choices [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// The least time for which each run starts new faults
    #[arg(long, default_value = "1m", value_parser = duration)]
    length: Duration,
    /// The time without faults before each episode
    #[arg(long, default_value = "0s", value_parser = duration)]
    #[arg(default_value_if("full_speed", "true", "6s"))]
    calm: Duration,
    /// The least number of grants in each run
    #[arg(long, default_value_t = 0)]
    grants: u64,
    /// The least number of grants in all. The last runs, as many as go at once, make it up
    #[arg(long, default_value_t = 0)]
    total: u64,
    /// How many runs go at once. Faults leave the CPU idle for much of a run
    #[arg(long, default_value = "3")]
    at_once: NonZeroUsize,
    /// After this time, each run ends with its episode, whatever its grants
    #[arg(long, value_parser = duration)]
    limit: Option<Duration>,
    /// Leave out min_replicas and restart_grace, to see what Redis does without them
    #[arg(long)]
    without_safeguards: bool,
    /// Break the store on purpose, with a flaw such as no-expiry or repeats-tokens
    #[arg(long)]
    flaw: Option<Flaw>,
    /// Break a move on purpose, by leaving out the URL for both stores
    #[arg(long)]
    skip_both: bool,
    /// Where the table goes, and each run's summary, timeline and evidence
    #[arg(long, default_value = "target/torture")]
    out: PathBuf,
}

fn duration(text: &str) -> Result<Duration> {
    Ok(fundu_systemd::parse(text, None, None)?.try_into()?)
}

fn main() -> Result<ExitCode> {
    if let [_, role, orders] = &std::env::args_os().collect::<Vec<_>>()[..]
        && role == "worker"
    {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        return runtime
            .block_on(work(&orders.to_string_lossy()))
            .map(|never| match never {});
    }

    let arguments = Arguments::parse();
    let out = &arguments.out;
    fs::create_dir_all(out).with_context(|| format!("creating {}", out.display()))?;
    let runs = Runs {
        seed: arguments.seed.unwrap_or_else(|| fastrand::u32(..).into()),
        began: Instant::now(),
        next: 0.into(),
        grants: arguments.setups.iter().map(|_| 0.into()).collect(),
        rows: Mutex::default(),
        problems: Mutex::default(),
        arguments,
    };
    println!(
        "Seed {}. Results go to {}",
        runs.seed,
        runs.arguments.out.display()
    );
    std::thread::scope(|threads| {
        for _ in 0..runs.arguments.at_once.get() {
            threads.spawn(|| runs.take_turns());
        }
    });
    println!("{}", runs.table());
    let mut problems = runs.problems.lock();
    if runs.total() < runs.arguments.total {
        problems.push("too few grants in all".into());
    }
    problems.iter().for_each(|problem| eprintln!("{problem}"));
    Ok(ExitCode::from(u8::from(!problems.is_empty())))
}

struct Runs {
    arguments: Arguments,
    seed: u64,
    began: Instant,
    /// The first set-up that has not been started.
    next: AtomicUsize,
    /// Each run's grants so far.
    grants: Vec<AtomicU64>,
    rows: Mutex<Vec<String>>,
    problems: Mutex<Vec<String>>,
}

impl Runs {
    fn take_turns(&self) {
        loop {
            let index = self.next.fetch_add(1, Relaxed);
            let Some(&store) = self.arguments.setups.get(index) else {
                return;
            };
            if let Err(error) = self.run_one(index, store) {
                println!("{store}: {error:#}\n");
                self.problems.lock().push(format!("{store}: {error:#}"));
            }
        }
    }

    fn run_one(&self, index: usize, store: Store) -> Result<()> {
        let arguments = &self.arguments;
        let config = Config {
            store,
            pace: if arguments.full_speed {
                Pace::Full
            } else {
                Pace::Slow
            },
            calm: arguments.calm,
            seed: self.seed,
            safeguards: !arguments.without_safeguards,
            flaw: arguments.flaw,
            skips_both: arguments.skip_both,
            program: std::env::current_exe()?,
        };
        let makes_up_total = index + arguments.at_once.get() >= arguments.setups.len();
        let outcome = run(&config, |time, grants| {
            self.grants[index].store(grants, Relaxed);
            let has_total = !makes_up_total || self.total() >= arguments.total;
            (time >= arguments.length && grants >= arguments.grants && has_total)
                || arguments
                    .limit
                    .is_some_and(|limit| self.began.elapsed() >= limit)
        })?;
        let verdict = &outcome.verdict;
        self.grants[index].store(verdict.counts.grants, Relaxed);
        self.report(store, &outcome)?;
        anyhow::ensure!(verdict.violations.total() == 0, "a promise was broken");
        anyhow::ensure!(verdict.counts.grants >= arguments.grants, "too few grants");
        Ok(())
    }

    fn report(&self, store: Store, Outcome { verdict, records }: &Outcome) -> Result<()> {
        let (out, summary) = (&self.arguments.out, summary(verdict));
        println!(
            "{store}, ended after {} s\n{summary}\n",
            self.began.elapsed().as_secs()
        );
        self.rows.lock().push(table_row(store, verdict));
        fs::write(out.join("table.md"), self.table())?;
        let file = |extension| out.join(format!("{store}-{}.{extension}", self.seed));
        fs::write(file("txt"), summary)?;
        fs::write(file("svg"), timeline(verdict))?;
        if verdict.violations.total() > 0 {
            let mut lines = BufWriter::new(File::create(file("jsonl"))?);
            for record in records {
                serde_json::to_writer(&mut lines, record)?;
                writeln!(lines)?;
            }
            lines.flush()?;
        }
        Ok(())
    }

    fn total(&self) -> u64 {
        self.grants.iter().map(|grants| grants.load(Relaxed)).sum()
    }

    fn table(&self) -> String {
        let mut rows = self.rows.lock().clone();
        rows.sort_by_key(|row| (row.contains("-to-"), row.replace('`', " ")));
        let (rows, total) = (rows.join("\n"), with_commas(self.total()));
        format!("{TABLE_HEAD}\n{rows}\n\n{total} grants in all.\n")
    }
}

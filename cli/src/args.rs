//! The command line.

use std::error::Error;
use std::ffi::OsString;
use std::time::Duration;

use clap::{Parser, Subcommand, value_parser};
use distlock::{Name, Token};

const EXAMPLES: &str = "\
Examples:
  distlock --local run backup -- ./backup.sh
  distlock --url redis://cache run --wait 2m deploy -- make deploy
  distlock run --at-least 10m nightly -- ./report.sh     once, though cron starts it on every host
  distlock run --permits 3 uploads -- ./upload.sh
  distlock status deploy
  distlock force-release deploy

Durations: 500ms, 30s, 2m, \"1h 30m\", or seconds as in 1.5.

Exit status: the job's, or 128 + the signal that ended it. Otherwise:
  1    check failed, or force-release found no such holder
  2    bad usage, or something that this store or build cannot do
  69   the store is unreachable, or denied access
  71   the system refused a process, pipe or write
  75   the lock is busy, or the wait timed out
  76   the lock was lost
  126  the job cannot be run
  127  the job was not found";

/// Run a job under a lock that holds across processes and hosts.
#[derive(Parser)]
#[command(name = "distlock", version, after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(crate) store: StoreArgs,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Store")]
pub(crate) struct StoreArgs {
    /// The store, such as redis://host or etcd://host [default: $DISTLOCK_URL, else as --local]
    #[arg(long, global = true)]
    pub(crate) url: Option<String>,
    /// Lock on this host only, in a SQLite file in your data directory
    #[arg(long, global = true)]
    pub(crate) local: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Take a lock, run a job, and release the lock
    #[command(after_help = EXAMPLES)]
    Run(RunArgs),
    /// Show who holds a lock and who waits for it
    Status {
        /// The lock
        name: String,
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
    },
    /// Show every lock that is held
    List {
        /// Only locks whose names start with this
        prefix: Option<String>,
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
    },
    /// Remove a lock's holders, and let the next waiter in before they hear of it
    ForceRelease {
        /// The lock
        name: String,
        /// Only the holder with this token
        #[arg(long, value_name = "N")]
        token: Option<Token>,
    },
    /// Test the store with throwaway locks, and warn of unsafe settings
    Check,
    /// Print the token_base that keeps tokens rising after a move from this store to another
    TokenBase {
        /// The store to move to
        new_url: String,
    },
    /// Print a script of completions for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(clap::Args)]
pub(crate) struct RunArgs {
    /// Give up after this long [default: wait without limit]
    #[arg(long, value_name = "DUR", value_parser = duration)]
    pub(crate) wait: Option<Duration>,
    /// Give up at once if the lock is busy
    #[arg(long, conflicts_with = "wait")]
    pub(crate) no_wait: bool,
    /// The lease, renewed while the job runs: how long a crash blocks the rest [default: 30s]
    #[arg(long, value_name = "DUR", value_parser = lease)]
    pub(crate) ttl: Option<Duration>,
    /// A lease that is not renewed: the job is stopped before it ends
    #[arg(long, value_name = "DUR", value_parser = lease, conflicts_with = "ttl")]
    pub(crate) lease: Option<Duration>,
    /// Hold together with other readers, and never with a writer
    #[arg(long)]
    pub(crate) shared: bool,
    /// Take one of N permits
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), conflicts_with = "shared")]
    pub(crate) permits: Option<u32>,
    /// Keep the lock taken this long, even once the job has ended; implies --no-wait without --wait
    #[arg(long, value_name = "DUR", value_parser = duration)]
    pub(crate) at_least: Option<Duration>,
    /// Stop the job after this long
    #[arg(long, value_name = "DUR", value_parser = duration)]
    pub(crate) at_most: Option<Duration>,
    /// What status shows of this holder [default: host:pid]
    #[arg(long, value_name = "TEXT")]
    pub(crate) label: Option<String>,
    /// The lock, or several to take together
    #[arg(required = true, value_name = "NAME", value_parser = Name::new)]
    pub(crate) names: Vec<Name>,
    /// The job and its arguments, after --
    #[arg(last = true, required = true, value_name = "CMD")]
    pub(crate) job: Vec<OsString>,
}

type Parsed = Result<Duration, Box<dyn Error + Send + Sync>>;

fn duration(text: &str) -> Parsed {
    Ok(fundu_systemd::parse(text, None, None)?.try_into()?)
}

/// Below a second, a job would have no time to stop between TERM and KILL.
fn lease(text: &str) -> Parsed {
    let lease = duration(text)?;
    if !(Duration::from_secs(1)..=distlock::Limits::MAX_LEASE).contains(&lease) {
        return Err("a job's lease runs from 1s to 30 days".into());
    }
    Ok(lease)
}

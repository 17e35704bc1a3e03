//! The command line.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Parser, Subcommand, value_parser};
use distlock::{Name, Token};

use crate::{duration, exit};

const EXAMPLES: &str = "\
Examples:
  distlock --local run backup -- ./backup.sh
  distlock --url redis://cache run --wait 2m deploy -- make deploy
  distlock run -n sync -c 'rsync -a src/ dst/ && date >synced'
  distlock run --permits 3 uploads -- ./upload.sh
  distlock status deploy
  distlock watch scheduler
  distlock force-release deploy

In the crontab of several hosts, to run on one of them:
  DISTLOCK_URL=redis://cache
  0 3 * * * /usr/local/bin/distlock run --at-least 10m -E 0 nightly -- /opt/report

In a systemd unit; without KillMode=mixed the job gets each TERM twice:
  Environment=DISTLOCK_URL=redis://cache
  ExecStart=/usr/local/bin/distlock run scheduler -- /opt/scheduler
  KillMode=mixed
  Restart=always

As a container's entry point, with no other init; start it with -e DISTLOCK_URL=redis://cache:
  ENTRYPOINT [\"distlock\", \"run\", \"scheduler\", \"--\"]
  CMD [\"/opt/scheduler\"]

Across the steps of a deploy:
  ticket=$(distlock acquire --lease 30m --wait 10m deploy)
  distlock renew \"$ticket\"
  distlock release \"$ticket\"

Durations: 500ms, 30s, 2m, \"1h 30m\", PT5M, 00:05:00, or seconds as in 1.5.

Exit status: the job's, or 128 + the signal that ended it. Otherwise:
  1    check failed, or force-release found no such holder
  2    bad usage, or something that this store or build cannot do
  69   the store is unreachable, or denied access
  71   the system refused a process, pipe or write
  75   the lock is busy, or the wait timed out; -E sets another
  76   the lock was lost, --at-most or --lease stopped the job, or the ticket is stale
  126  the job cannot be run
  127  the job was not found";

const TICKETS: &str = "\
Example:
  ticket=$(distlock acquire --lease 30m --wait 10m deploy)
  ./migrate && distlock renew \"$ticket\" && ./roll-out
  distlock release \"$ticket\"

A ticket is one line with no password. Any process with the same URL can use it. Nothing renews it in
the background, so make the lease longer than the longest step.

Exit status:
  2    bad usage, or the ticket is damaged or for another store or namespace
  69   the store is unreachable, or denied access
  75   the lock is busy, or the wait timed out; -E sets another
  76   the ticket is stale: its lease ran out, or its lock was released";

const MOVE: &str = "\
The steps, each safe to repeat:
  both=$(distlock --url \"$old\" move start \"$new\")
  # Roll every client onto $both.
  distlock --url \"$both\" move status
  final=$(distlock --url \"$both\" move finish)
  # Roll every client onto $final, and retire the old store.

Exit status:
  2    refused, with nothing changed: for one, finish saw a client of the old store alone
  69   a store is unreachable, or denied access";

const RUN_USAGE: &str = "distlock run [OPTIONS] <NAME>... -- <CMD>...
       distlock run [OPTIONS] <NAME> -c <TEXT>";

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
    #[command(after_help = EXAMPLES, override_usage = RUN_USAGE)]
    Run(RunArgs),
    /// Take a lock for several steps, and print the ticket that renews and releases it
    #[command(after_help = TICKETS)]
    Acquire(AcquireArgs),
    /// Restart the lease of a ticket's lock
    #[command(after_help = TICKETS)]
    Renew {
        /// What acquire printed
        ticket: String,
    },
    /// Release a ticket's lock
    #[command(after_help = TICKETS)]
    Release {
        /// What acquire printed
        ticket: String,
    },
    /// Show who holds a lock and who waits for it
    Status {
        /// The lock
        name: String,
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
    },
    /// Print who holds a lock, and a new line whenever that changes
    Watch {
        /// The lock
        name: String,
        /// Print each line as status --json does, for scripts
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
    /// Move a running fleet to another store, with no overlap
    #[command(subcommand, after_help = MOVE)]
    Move(MoveCommand),
    /// Print the token_base that keeps tokens rising, for a move with everything stopped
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

#[derive(Subcommand)]
pub(crate) enum MoveCommand {
    /// With the old URL: check both stores, and print the URL for both
    #[command(after_help = MOVE)]
    Start {
        /// The store to move to
        new_url: String,
    },
    /// With the URL for both: show the step, who uses the old store alone, and what comes next
    #[command(after_help = MOVE)]
    Status,
    /// With the URL for both: mark both stores, and print the new URL with its token_base
    #[command(after_help = MOVE)]
    Finish,
    /// With one store's URL: remove a finished move's marker, to use that store afresh
    Clear,
}

/// Which locks to take, how, and how long to wait.
#[derive(clap::Args)]
pub(crate) struct LockArgs {
    /// Give up after this long [default: wait without limit]
    #[arg(short, long, alias = "timeout", value_name = "DUR", value_parser = duration::parse)]
    pub(crate) wait: Option<Duration>,
    /// Give up at once if the lock is busy
    #[arg(short, long, aliases = ["nonblock", "nb"], conflicts_with = "wait")]
    pub(crate) no_wait: bool,
    /// The exit status for a busy lock
    #[arg(short = 'E', long, value_name = "STATUS", default_value_t = exit::BUSY)]
    pub(crate) conflict_exit_code: u8,
    /// Hold together with other readers, and never with a writer
    #[arg(short, long)]
    pub(crate) shared: bool,
    /// Hold alone, which is the default
    #[arg(short = 'x', long, conflicts_with_all = ["shared", "permits"])]
    exclusive: bool,
    /// Take one of N permits
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), conflicts_with = "shared")]
    pub(crate) permits: Option<u32>,
    /// What status shows of this holder [default: host:pid]
    #[arg(long, value_name = "TEXT")]
    pub(crate) label: Option<String>,
    /// Say on stderr what it waits for, how long that took, and why it gave up
    #[arg(short, long)]
    pub(crate) verbose: bool,
    /// The lock, or several to take together
    #[arg(required = true, value_name = "NAME", value_parser = Name::new)]
    pub(crate) names: Vec<Name>,
}

#[derive(clap::Args)]
pub(crate) struct RunArgs {
    #[command(flatten)]
    pub(crate) lock: LockArgs,
    /// The lease, renewed while the job runs: how long a crash blocks the rest [default: 30s]
    #[arg(long, value_name = "DUR", value_parser = duration::lease)]
    pub(crate) ttl: Option<Duration>,
    /// A lease that is not renewed: the job is stopped before it ends
    #[arg(long, value_name = "DUR", value_parser = duration::lease, conflicts_with = "ttl")]
    pub(crate) lease: Option<Duration>,
    /// Keep the lock taken this long, even once the job has ended. Gives up at once on a busy
    /// lock, unless --wait is given
    #[arg(long, value_name = "DUR", value_parser = duration::parse)]
    pub(crate) at_least: Option<Duration>,
    /// If the job fails, free the lock at once in spite of --at-least, so that it can be retried
    #[arg(long)]
    pub(crate) release_on_failure: bool,
    /// Stop the job after this long
    #[arg(long, value_name = "DUR", value_parser = duration::parse)]
    pub(crate) at_most: Option<Duration>,
    /// The time from TERM to KILL when distlock stops the job, up to a third of the lease
    /// [default: a sixth of the lease, at most 5s]
    #[arg(long, value_name = "DUR", value_parser = duration::parse)]
    pub(crate) grace: Option<Duration>,
    /// Signal only the job's main process, for a server that stops its own workers
    #[arg(long)]
    pub(crate) signal_main_only: bool,
    /// The job as text for $SHELL, or else /bin/sh
    #[arg(short, long, value_name = "TEXT", conflicts_with = "job")]
    pub(crate) command: Option<OsString>,
    /// The job and its arguments, after --. It gets the fencing token in $DISTLOCK_TOKEN
    #[arg(last = true, value_name = "CMD")]
    pub(crate) job: Vec<OsString>,
}

#[derive(clap::Args)]
pub(crate) struct AcquireArgs {
    /// How long the lock stays taken, from now and from each renew
    #[arg(long, value_name = "DUR", value_parser = duration::lease)]
    pub(crate) lease: Duration,
    #[command(flatten)]
    pub(crate) lock: LockArgs,
}

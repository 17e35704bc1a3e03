//! What to run.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::broken::Flaw;
use distlock_testbed::Setup;
use serde::{Deserialize, Serialize};

/// What to run.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where the locks are.
    pub store: Store,
    /// How hard the workers work.
    pub pace: Pace,
    /// The time without faults before each episode.
    pub calm: Duration,
    /// Decides the faults and the workers' choices. Their timing still differs from run to run.
    pub seed: u64,
    /// Whether Redis gets the options that keep it from granting twice after it has lost writes.
    pub safeguards: bool,
    /// Breaks the store on purpose.
    pub flaw: Option<Flaw>,
    /// Breaks a move on purpose: workers go straight from the old store to the new.
    pub skips_both: bool,
    /// The `distlock-torture` program, which the workers run.
    pub program: PathBuf,
}

/// How hard the workers work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pace {
    /// A task for each hot lock, with long holds and rests. It needs little CPU.
    Slow,
    /// Many tasks, on cold names too, with holds near zero and bursts of overload.
    Full,
}

/// Where the locks are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// In a file, so that only workers can fail.
    Sqlite,
    /// On servers of the run's own.
    Servers(Setup),
    /// On the first set-up, from which the workers are moved to the second.
    Move(Setup, Setup),
}

impl Store {
    pub(crate) fn setups(self) -> Vec<Setup> {
        match self {
            Self::Sqlite => Vec::new(),
            Self::Servers(setup) => vec![setup],
            Self::Move(old, new) => vec![old, new],
        }
    }
}

impl FromStr for Store {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.split_once("-to-") {
            Some((old, new)) => Ok(Self::Move(old.parse()?, new.parse()?)),
            None if name == "sqlite" => Ok(Self::Sqlite),
            None => name.parse().map(Self::Servers),
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite => f.pad("sqlite"),
            Self::Servers(setup) => setup.fmt(f),
            Self::Move(old, new) => write!(f, "{old}-to-{new}"),
        }
    }
}

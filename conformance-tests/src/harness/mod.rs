//! Runs the cases as a test binary.

pub(crate) mod child;
mod company;
mod pin;
mod target;

use std::fmt;
use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};

use self::company::Company;
use self::target::Planned;
pub use self::target::Target;
use crate::Fixture;
use crate::subject::{Connect, Opened, boxed};

/// Cases mostly sleep, so this does not depend on the number of cores. With more, a server on two
/// busy cores falls behind by more than its slack.
const CASES_AT_ONCE: usize = 20;

/// The whole of a backend's test binary, which is built with `harness = false`.
///
/// It takes the arguments of any test binary, such as a filter, `--list` or `--test-threads`.
#[must_use = "a suite does nothing until it is run"]
pub struct Suite {
    connect: Connect,
    trials: Vec<Planned>,
}

impl Suite {
    /// A suite for the backend that `connect` opens from a URL.
    pub fn new<F: Future<Output = Opened> + 'static>(
        connect: impl Fn(String) -> F + Send + Sync + 'static,
    ) -> Self {
        Self {
            connect: boxed(connect),
            trials: Vec::new(),
        }
    }

    /// Adds a set-up to run on. Its fixture is dropped after its last case.
    pub fn target<F: Fixture + 'static>(mut self, target: Target<F>) -> Self {
        self.trials.extend(target.into_trials(self.connect.clone()));
        self
    }

    /// Adds a test that needs no store.
    pub fn test(mut self, name: &str, test: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        let trial = Trial::test(name, || {
            let _turn = Company::Any.turn();
            test().map_err(|error| format!("{error:#}").into())
        });
        self.trials.push(Planned {
            company: Company::Any,
            rank: 0,
            trial,
        });
        self
    }

    /// Runs what the command line selects.
    ///
    /// Cases that kill a client re-execute the binary, and this call is where the child starts its
    /// work. So `main` must do nothing of consequence before it.
    pub fn run(mut self) -> ExitCode {
        if let Some(exit) = child::serve_if_asked(&self.connect) {
            return exit;
        }
        let mut arguments = Arguments::from_args();
        arguments.test_threads.get_or_insert(CASES_AT_ONCE);
        // Lone cases go last, so that the machine has to fall quiet only once.
        (self.trials).sort_by_key(|it| (it.company == Company::None, it.rank));
        let trials = self.trials.into_iter().map(|it| it.trial).collect();
        libtest_mimic::run(&arguments, trials).exit_code()
    }
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Suite")
            .field("trials", &self.trials)
            .finish_non_exhaustive()
    }
}

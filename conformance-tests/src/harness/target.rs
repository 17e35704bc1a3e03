//! One set-up, and how its cases share it.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use futures_util::future::LocalBoxFuture;
use libtest_mimic::{Completion, Trial};
use tokio::runtime::Builder;
use tokio::sync::{RwLock, Semaphore};

use super::company::Company;
use super::pin::Pin;
use crate::Ability;
use crate::case::{Case, Need};
use crate::subject::{Connect, Subject, contain, random_word};
use crate::{Context, Fixture, Hook, cases};

type Body = Box<dyn FnOnce(Context) -> LocalBoxFuture<'static, Result<()>> + Send>;

/// How many ordinary cases one with [`Need::ManyClients`] counts as.
const MANY_CLIENTS_WEIGHT: u32 = 5;

/// A named set-up of a store, and the cases to run on it: the whole suite, and any of your own.
///
/// Each case runs on a thread and a runtime of its own, and is reported as `target::topic::case`.
#[must_use = "a target does nothing until it is added to a suite"]
pub struct Target<F> {
    name: String,
    fixture: Arc<F>,
    in_process: bool,
    suite: Vec<&'static Case>,
    pin: Option<Pin>,
    cases_at_once: Option<u32>,
    own: Vec<Entry>,
}

/// How a target's cases share its servers.
struct Servers {
    /// A case that disturbs them takes this for writing.
    access: RwLock<()>,
    /// A permit for each case that may run, up to `cases_at_once`.
    running: Semaphore,
    cases_at_once: u32,
}

/// A trial, and when it starts.
#[derive(Debug)]
pub(super) struct Planned {
    pub(super) company: Company,
    /// Lower ranks start first, and equal ones in the order in which they were added.
    pub(super) rank: usize,
    pub(super) trial: Trial,
}

struct Entry {
    name: String,
    needs: &'static [Need],
    disturbs: bool,
    body: Body,
}

impl<F: Fixture + 'static> Target<F> {
    /// The whole suite, on the store behind `fixture`.
    pub fn new(name: impl Into<String>, fixture: F) -> Self {
        Self {
            name: name.into(),
            fixture: Arc::new(fixture),
            in_process: false,
            suite: cases::all().collect(),
            pin: None,
            cases_at_once: None,
            own: Vec::new(),
        }
    }

    /// Says that other processes cannot reach this store. Where a case would kill a client's
    /// process, it severs the client from the store instead.
    pub fn in_process(mut self) -> Self {
        self.in_process = true;
        self
    }

    /// Leaves out the suite's cases, for a set-up that exists to show something else.
    pub fn own_cases_only(mut self) -> Self {
        self.suite.clear();
        self
    }

    /// Keeps only those of the suite's cases whose names, as `topic::case`, start with a prefix.
    ///
    /// # Panics
    ///
    /// If a prefix matches no case.
    pub fn only(mut self, prefixes: &[&str]) -> Self {
        for prefix in prefixes {
            let is_known = cases::all().any(|case| case.name().starts_with(prefix));
            assert!(is_known, "the suite has no case {prefix}");
        }
        (self.suite).retain(|case| prefixes.iter().any(|it| case.name().starts_with(it)));
        self
    }

    /// Pins the skipped cases, by listing all that the store and the fixture lack.
    ///
    /// It adds the case `skips::are_as_pinned`, which fails if a case is skipped for any other
    /// reason, or if the set-up has something that is listed. Without it, a store that loses an
    /// ability only skips more cases, and still passes.
    pub fn lacks(mut self, abilities: &[Ability], hooks: &[Hook]) -> Self {
        self.pin = Some(Pin::new(abilities, hooks));
        self
    }

    /// Runs at most so many cases at a time, for servers that limit their connections.
    ///
    /// Most cases have two or three clients, and the few with over a dozen count as five cases.
    /// Targets with such a limit run side by side, so that the suite takes no longer.
    pub fn cases_at_once(mut self, most: u32) -> Self {
        self.cases_at_once = Some(most.max(1));
        self
    }

    /// Adds a case of your own, which keeps to its namespace. It fails by an error or a panic.
    pub fn case<R: Future<Output = Result<()>> + 'static>(
        self,
        name: &str,
        case: impl FnOnce(Context, Arc<F>) -> R + Send + 'static,
    ) -> Self {
        self.add(name, &[], false, case)
    }

    /// Adds a case that has the servers to itself, and is followed by [`Fixture::heal`].
    pub fn disturbing_case<R: Future<Output = Result<()>> + 'static>(
        self,
        name: &str,
        case: impl FnOnce(Context, Arc<F>) -> R + Send + 'static,
    ) -> Self {
        self.add(name, &[], true, case)
    }

    /// Adds a case whose load would starve the others. It runs last, with the machine to itself.
    pub fn lone_case<R: Future<Output = Result<()>> + 'static>(
        self,
        name: &str,
        case: impl FnOnce(Context, Arc<F>) -> R + Send + 'static,
    ) -> Self {
        self.add(name, &[Need::Alone], false, case)
    }

    /// For a store that is [broken](crate::broken) on purpose: adds `fails::CASE`, which passes
    /// only if the suite's case of that name fails with `complaint` in its message.
    ///
    /// # Panics
    ///
    /// If the suite has no such case.
    pub fn must_fail(mut self, case: &str, complaint: &'static str) -> Self {
        let found = cases::all().find(|found| found.name() == case);
        let found = found.unwrap_or_else(|| panic!("the suite has no case {case}"));
        let inverted = move |cx| async move {
            let Err(error) = (found.run)(cx).await else {
                bail!("the case passed");
            };
            let message = format!("{error:#}");
            ensure!(
                message.contains(complaint),
                "it failed for another reason: {message}"
            );
            Ok(())
        };
        self.own.push(Entry {
            name: format!("fails::{case}"),
            body: Box::new(move |cx| Box::pin(inverted(cx))),
            ..found.into()
        });
        self
    }

    fn add<R: Future<Output = Result<()>> + 'static>(
        mut self,
        name: &str,
        needs: &'static [Need],
        disturbs: bool,
        case: impl FnOnce(Context, Arc<F>) -> R + Send + 'static,
    ) -> Self {
        let fixture = self.fixture.clone();
        let body: Body = Box::new(|cx| Box::pin(case(cx, fixture)));
        self.own.push(Entry {
            name: name.to_owned(),
            needs,
            disturbs,
            body,
        });
        self
    }

    pub(super) fn into_trials(mut self, connect: Connect) -> impl Iterator<Item = Planned> {
        if let Some(pin) = self.pin.take() {
            let needed = self.suite.iter().flat_map(|it| it.needs).copied().collect();
            self = self.case("skips::are_as_pinned", |cx, _| pin.check(cx, needed));
        }
        let suite = self.suite.into_iter().map(Entry::from);
        let mut entries: Vec<_> = suite.chain(self.own).collect();
        entries.sort_by_key(|entry| entry.disturbs);
        let subject = Subject::new(connect, self.fixture, self.in_process);
        let cases_at_once = self.cases_at_once.unwrap_or(u16::MAX.into());
        let servers = Arc::new(Servers {
            access: RwLock::new(()),
            running: Semaphore::new(cases_at_once as usize),
            cases_at_once,
        });
        entries.into_iter().enumerate().map(move |(index, entry)| {
            let (subject, servers) = (subject.clone(), servers.clone());
            let company = Company::for_needs(entry.needs);
            let trial =
                Trial::ignorable_test(format!("{}::{}", self.name, entry.name), move || {
                    let _turn = company.turn();
                    let runtime = Builder::new_current_thread().enable_all().build()?;
                    let outcome = runtime.block_on(entry.run(subject.clone(), &servers));
                    // The fixture may go with the subject, and is free to block as it does.
                    drop((runtime, subject));
                    outcome.map_err(|error| format!("{error:#}").into())
                });
            // Limited targets alternate, or the test threads would all queue for one of them.
            let rank = self.cases_at_once.map_or(0, |_| index);
            Planned {
                company,
                rank,
                trial,
            }
        })
    }
}

impl From<&Case> for Entry {
    fn from(case: &Case) -> Self {
        let disturbs = |need: &Need| matches!(need, Need::With(hook) if hook.disturbs_servers());
        Self {
            name: case.name(),
            needs: case.needs,
            disturbs: case.needs.iter().any(disturbs),
            body: Box::new(case.run),
        }
    }
}

impl Entry {
    async fn run(self, subject: Arc<Subject>, servers: &Servers) -> Result<Completion> {
        let namespace = format!("t{}", random_word());
        let shared = servers.access.read().await;
        if let Some(objection) = subject.objection(self.needs, &namespace).await? {
            return Ok(Completion::ignored_with(objection));
        }
        let _alone = if self.disturbs {
            drop(shared);
            Some(servers.access.write().await)
        } else {
            None
        };
        let weight = match self.needs.contains(&Need::ManyClients) {
            true => MANY_CLIENTS_WEIGHT.min(servers.cases_at_once),
            false => 1,
        };
        let _running = servers.running.acquire_many(weight).await?;
        let cx = Context::new(subject, namespace).await?;
        cx.subject.keep_pace().await?;
        let mut outcome = contain(&cx, self.body).await;
        if self.disturbs {
            outcome = outcome.and(cx.fixture().heal().await.context("healing the servers"));
        }
        cx.shut_down().await;
        outcome.map(|()| Completion::Completed)
    }
}

impl<F> fmt::Debug for Target<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

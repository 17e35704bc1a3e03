//! The gentle cases, for a store that is in use.

mod confined;

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use distlock_core::backend::StoreUrl;
use distlock_core::{Error, ErrorKind, Result};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use self::confined::{Touched, confine};
use crate::case::{Case, Need};
use crate::kit::{LONG, within};
use crate::subject::{Opened, Subject, boxed, contain, random_word, with_option};
use crate::{Context, Fixture, cases};

/// Each has up to four clients.
const CASES_AT_ONCE: usize = 6;

/// Runs the cases that need only the public API and little of the server, in throwaway namespaces.
///
/// It starts no process, breaks no connection and touches no lock but its own. If the URL has a
/// namespace, the account's rights may end there, so the check stays inside it, and its throwaway
/// namespaces are prefixes on the names.
pub struct Check {
    subject: Arc<Subject>,
    namespace: String,
    touched: Touched,
}

/// What a [`Check`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The cases that came to an end, in the order in which they did.
    pub cases: Vec<CaseReport>,
    /// Settings of the server under which it could lose a held lock, and anything else that the
    /// check could not do.
    pub warnings: Vec<String>,
    /// Whether the check was stopped before its end.
    pub interrupted: bool,
}

/// How one case went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CaseReport {
    /// `topic::behaviour`.
    pub name: String,
    /// Its result.
    pub outcome: Outcome,
    /// How long it took.
    pub elapsed: Duration,
}

/// The result of one case. Its text may quote the store: escape it before printing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The store behaved as it must.
    Passed,
    /// It did not, in this way.
    Failed(String),
    /// The case does not apply to this store, for this reason.
    Skipped(String),
}

impl Report {
    /// Whether the check ran to its end and no case failed.
    pub fn passed(&self) -> bool {
        let failed = |case: &CaseReport| matches!(case.outcome, Outcome::Failed(_));
        !self.interrupted && !self.cases.iter().any(failed)
    }
}

impl Check {
    /// A check of the store at `url`, which `connect` opens. Nothing is sent yet.
    pub fn new<F: Future<Output = Opened> + 'static>(
        url: &str,
        connect: impl Fn(String) -> F + Send + Sync + 'static,
    ) -> Result<Self> {
        let home = StoreUrl::parse(url)?.scope().namespace().map(str::to_owned);
        let touched = Touched::default();
        let connect = confine(boxed(connect), home, touched.clone());
        let fixture = Arc::new(InUse(with_option(url.trim(), "token_base", None)));
        let namespace = format!("distlock-check-{}", random_word());
        Ok(Self {
            subject: Subject::new(connect, fixture, false),
            namespace,
            touched,
        })
    }

    /// What each of the throwaway namespaces starts with.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// How many cases there are to run.
    pub fn total(&self) -> usize {
        gentle_cases().count()
    }

    /// Runs the cases on the caller's runtime, and tells `progress` of each as it ends.
    ///
    /// If `stop` ends first, the cases under way are abandoned. Either way, what they took is
    /// released before this returns. It fails only if the store cannot be opened.
    pub async fn run(
        &self,
        mut progress: impl FnMut(&CaseReport),
        stop: impl Future<Output = ()>,
    ) -> Result<Report> {
        let mut report = Report {
            cases: Vec::new(),
            warnings: Vec::new(),
            interrupted: false,
        };
        let under_way = Mutex::new(Vec::new());
        let work = async {
            report.warnings = self.warnings().await?;
            let runs = gentle_cases()
                .enumerate()
                .map(|(n, case)| self.run_case(n, case, &under_way));
            let mut ended = pin!(stream::iter(runs).buffer_unordered(CASES_AT_ONCE));
            while let Some(case) = ended.next().await {
                progress(&case);
                report.cases.push(case);
            }
            Ok::<_, Error>(())
        };
        let interrupted = tokio::select! {
            done = work => done.map(|()| false)?,
            () = stop => true,
        };
        report.interrupted = interrupted;
        let left = under_way.into_inner();
        let sweeps = join_all(left.iter().map(|cx| self.sweep(cx))).await;
        if let Some(error) = sweeps.into_iter().find_map(Result::err) {
            report.warnings.push(format!(
                "Some of the check's claims are left to expire: {error:#}."
            ));
        }
        Ok(report)
    }

    /// Removes what the case left, including claims that none of its clients knows of.
    async fn sweep(&self, cx: &Context) -> anyhow::Result<()> {
        cx.shut_down().await;
        let names = self
            .touched
            .lock()
            .get(cx.namespace())
            .cloned()
            .unwrap_or_default();
        let evict_all = async {
            let store = (self.subject.connect)(cx.url().to_owned()).await?;
            for name in &names {
                let lock = store.inspect(name).await?;
                for claim in lock.waiters.iter().chain(&lock.holders) {
                    store.evict(name, &claim.id).await?;
                }
            }
            Ok::<_, Error>(())
        };
        match within(cx.ttl() + LONG / 3, "the store to answer", evict_all).await? {
            // Such a store's own expiry has to do.
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
            swept => Ok(swept?),
        }
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        let url = self.subject.fixture.url(&self.namespace).await;
        let url = url.map_err(|error| Error::invalid(error.to_string()))?;
        // A throwaway namespace would hide the warning that the user's URL has none.
        let url = with_option(&url, "namespace", None);
        let client = distlock_core::Client::builder((self.subject.connect)(url).await?).build()?;
        let unread = |error| vec![format!("The server's settings could not be read: {error}.")];
        Ok(client.warnings().await.unwrap_or_else(unread))
    }

    async fn run_case(&self, n: usize, case: &Case, under_way: &Mutex<Vec<Context>>) -> CaseReport {
        let started = Instant::now();
        let outcome = async {
            let namespace = format!("{}-{n:03}", self.namespace);
            if let Some(objection) = self.subject.objection(case.needs, &namespace).await? {
                return Ok(Outcome::Skipped(objection));
            }
            let cx = Context::new(self.subject.clone(), namespace).await?;
            under_way.lock().push(cx.clone());
            let outcome = contain(&cx, case.run).await;
            // One that fails stays on the list, for another try at the end.
            if self.sweep(&cx).await.is_ok() {
                under_way
                    .lock()
                    .retain(|other| other.namespace() != cx.namespace());
            }
            outcome.map(|()| Outcome::Passed)
        };
        let outcome = outcome
            .await
            .unwrap_or_else(|error| Outcome::Failed(format!("{error:#}")));
        CaseReport {
            name: case.name(),
            outcome,
            elapsed: started.elapsed(),
        }
    }
}

impl fmt::Debug for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Check")
            .field("namespace", &self.namespace)
            .finish_non_exhaustive()
    }
}

fn gentle_cases() -> impl Iterator<Item = &'static Case> {
    let rough = |need: &Need| matches!(need, Need::Scratch | Need::Outside | Need::With(_));
    cases::all().filter(move |case| !case.needs.iter().any(rough))
}

struct InUse(String);

#[async_trait]
impl Fixture for InUse {
    async fn url(&self, namespace: &str) -> anyhow::Result<String> {
        Ok(with_option(&self.0, "namespace", Some(namespace)))
    }
}

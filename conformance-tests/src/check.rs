//! The gentle cases, for a store that is in use.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use distlock_core::backend::StoreUrl;
use distlock_core::{Error, Result};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use crate::case::{Case, Need};
use crate::subject::{Opened, Subject, boxed, contain, random_word, with_option};
use crate::{Context, Fixture, cases};

/// Each has up to four clients.
const CASES_AT_ONCE: usize = 6;

/// Runs the cases that need only the public API and little of the server, in throwaway namespaces.
///
/// It starts no process, breaks no connection and touches no other namespace.
pub struct Check {
    subject: Arc<Subject>,
    namespace: String,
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
        let scope = StoreUrl::parse(url)?.scope().clone();
        let own = scope.namespace().unwrap_or("distlock");
        let namespace = format!("{own}-check-{}", random_word());
        // Cases add a few bytes more.
        if scope
            .with_namespace(&format!("{namespace}-000-more"))
            .is_err()
        {
            return Err(Error::invalid(
                "the namespace is too long to put a throwaway one under it",
            ));
        }
        let fixture = Arc::new(InUse(with_option(url.trim(), "token_base", None)));
        Ok(Self {
            subject: Subject::new(boxed(connect), fixture, false),
            namespace,
        })
    }

    /// What every namespace that the check uses starts with. It starts with the URL's own, if
    /// there is one, as the account's rights may go no further.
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
        for cx in under_way.into_inner() {
            if let Err(error) = cx.sweep().await {
                let namespace = cx.namespace();
                report.warnings.push(format!(
                    "Claims in {namespace} are left to expire: {error:#}."
                ));
            }
        }
        Ok(report)
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        let url = self.subject.fixture.url(&self.namespace).await;
        let url = url.map_err(|error| Error::invalid(error.to_string()))?;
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
            if cx.sweep().await.is_ok() {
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

//! The store under test, and what it can do.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
pub(crate) use distlock_core::backend::with_option;
use distlock_core::{DistLock, ErrorKind, Limits, Name};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::{Mutex, OnceCell};

use crate::case::{Ability, Need};
use crate::{Context, Fixture};

/// Every wait in a case has a bound of its own. This one only keeps a run from hanging.
const LONGEST_CASE: Duration = Duration::from_secs(300);

pub(crate) type Opened = distlock_core::Result<Arc<dyn DistLock>>;
pub(crate) type Connect = Arc<dyn Fn(String) -> LocalBoxFuture<'static, Opened> + Send + Sync>;

pub(crate) fn boxed<F: Future<Output = Opened> + 'static>(
    connect: impl Fn(String) -> F + Send + Sync + 'static,
) -> Connect {
    Arc::new(move |url| Box::pin(connect(url)))
}

pub(crate) struct Subject {
    pub(crate) connect: Connect,
    pub(crate) fixture: Arc<dyn Fixture>,
    pub(crate) in_process: bool,
    abilities: OnceCell<Abilities>,
    starting: Mutex<()>,
}

pub(crate) struct Abilities {
    pub(crate) limits: Limits,
    identity: bool,
    inspect: bool,
    list: bool,
    evict: bool,
    pub(crate) markers: bool,
    token_base: bool,
}

impl Subject {
    pub(crate) fn new(connect: Connect, fixture: Arc<dyn Fixture>, in_process: bool) -> Arc<Self> {
        Arc::new(Self {
            connect,
            fixture,
            in_process,
            abilities: OnceCell::new(),
            starting: Mutex::new(()),
        })
    }

    /// Asks the store once, in the namespace of whoever comes first.
    pub(crate) async fn abilities(&self, namespace: &str) -> Result<&Abilities> {
        let probe = async || {
            let url = self
                .fixture
                .url(namespace)
                .await
                .context("starting the store")?;
            let store = (self.connect)(url.clone()).await.context("connecting")?;
            let name = Name::new("probe")?;
            let based = with_option(&url, "token_base", Some("1"));
            anyhow::Ok(Abilities {
                limits: store.limits(),
                identity: store.identity().is_some(),
                inspect: is_supported(store.inspect(&name).await),
                list: is_supported(store.list(&name, None).await),
                evict: is_supported(store.evict(&name, "nobody").await),
                markers: is_supported(store.marker().await),
                token_base: is_supported((self.connect)(based).await),
            })
        };
        self.abilities.get_or_try_init(probe).await
    }

    /// Lets one case start for each new connection that the store has answered. So cases start
    /// more slowly as it falls behind, and short ones do not pile up on a slow machine.
    pub(crate) async fn keep_pace(&self) -> Result<()> {
        let _turn = self.starting.lock().await;
        let url = self.fixture.url("pace").await?;
        let store = (self.connect)(url).await.context("connecting")?;
        // Only the time that this takes matters. Any error is left for the cases to find.
        _ = tokio::time::timeout(store.limits().slack, store.inspect(&Name::new("probe")?)).await;
        Ok(())
    }

    /// Why a case with these needs does not apply, if it does not.
    pub(crate) async fn objection(
        &self,
        needs: &[Need],
        namespace: &str,
    ) -> Result<Option<String>> {
        // The fixture goes first, as it answers without starting a server.
        for need in needs {
            if let Need::With(hook) = need
                && !self.fixture.offers(*hook)
            {
                return Ok(Some(format!("the fixture has no {hook:?} hook")));
            }
        }
        let can = self.abilities(namespace).await?;
        let objection = needs.iter().find_map(|need| match need {
            Need::Has(Ability::Modes) if !can.limits.all_modes => Some("has only exclusive locks"),
            Need::Has(Ability::Fair) if !can.limits.fair => Some("has no queue"),
            Need::Has(Ability::MinHold) if !can.limits.min_hold => Some("has no minimum hold"),
            Need::Has(Ability::Tickets) if !can.limits.tickets => Some("has no tickets"),
            Need::NoTickets if can.limits.tickets => Some("has tickets"),
            Need::Has(Ability::OneStore) if can.limits.two_stores => Some("is two stores at once"),
            Need::Has(Ability::Identity) if !can.identity => Some("gives no identity"),
            Need::Has(Ability::Inspect) if !can.inspect => Some("cannot show who holds a lock"),
            Need::Has(Ability::List) if !can.list => Some("cannot list its locks"),
            Need::Has(Ability::Evict) if !can.evict => Some("cannot release by force"),
            Need::Has(Ability::Markers) if !can.markers => Some("keeps no marker of a move"),
            Need::Has(Ability::TokenBase) if !can.token_base => Some("refuses token_base"),
            Need::Has(Ability::SafeFailover) if !self.fixture.keeps_exclusion() => {
                Some("can grant a lock twice when a server fails")
            }
            Need::Outside if self.in_process => Some("lives and dies with this process"),
            _ => None,
        });
        Ok(objection.map(|objection| format!("the store {objection}")))
    }
}

/// Any other error is left for the cases to find.
fn is_supported<T>(answer: distlock_core::Result<T>) -> bool {
    !answer.is_err_and(|error| error.kind() == ErrorKind::Unsupported)
}

/// Runs a case, turning a hang or a panic into a failure.
pub(crate) async fn contain(
    cx: &Context,
    case: impl FnOnce(Context) -> LocalBoxFuture<'static, Result<()>>,
) -> Result<()> {
    let caught = AssertUnwindSafe(case(cx.clone())).catch_unwind();
    let finished = tokio::time::timeout(LONGEST_CASE, caught).await;
    let outcome = finished.map_err(|_| anyhow!("still running after {LONGEST_CASE:?}"))?;
    outcome.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        Err(anyhow!("panicked: {}", text.unwrap_or("no message")))
    })
}

/// Letters and digits that no other run uses.
pub(crate) fn random_word() -> String {
    std::iter::repeat_with(|| fastrand::digit(36))
        .take(12)
        .collect()
}

//! What a case is, and when it applies.

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use crate::Hook;

/// One named behaviour that a store must show.
pub(crate) struct Case {
    pub(crate) module: &'static str,
    pub(crate) function: &'static str,
    pub(crate) needs: &'static [Need],
    pub(crate) run: fn(crate::Context) -> LocalBoxFuture<'static, Result<()>>,
}

impl Case {
    /// `topic::behaviour`.
    pub(crate) fn name(&self) -> String {
        let topic = self.module.rsplit("::").next().unwrap_or_default();
        format!("{topic}::{}", self.function)
    }
}

/// Something without which a case does not apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// Shared locks and permits.
    Modes,
    /// A queue.
    Fair,
    /// Minimum holds.
    MinHold,
    /// Tickets.
    Tickets,
    /// A store that says it has no tickets.
    NoTickets,
    /// One store, and not two at once.
    OneStore,
    /// `DistLock::identity`.
    Identity,
    /// `DistLock::inspect`.
    Inspect,
    /// `DistLock::list`.
    List,
    /// `DistLock::evict`.
    Evict,
    /// `DistLock::marker`, and the methods that change it.
    Markers,
    /// The `token_base` option.
    TokenBase,
    /// `Fixture::keeps_exclusion`.
    SafeFailover,
    /// A store and a process set aside for tests: the case loads the one, or blocks or re-executes
    /// the other.
    Scratch,
    /// The machine to itself: it would starve the cases beside it, on any set-up.
    Alone,
    /// Room on the servers for a dozen clients or more.
    ManyClients,
    /// A store that outlives the processes that use it.
    Outside,
    /// One of the fixture's hooks.
    With(Hook),
}

/// Lists a module's cases, each with its needs.
macro_rules! cases {
    ($($function:ident $(: [$($need:expr),+])?,)+) => {
        pub(super) const CASES: &[crate::case::Case] = {
            #[allow(unused_imports)]
            use crate::{Hook::*, case::Need::*};
            &[$(crate::case::Case {
                module: module_path!(),
                function: stringify!($function),
                needs: &[$($($need),+)?],
                run: |cx| Box::pin($function(cx)),
            }),+]
        };
    };
}
pub(crate) use cases;

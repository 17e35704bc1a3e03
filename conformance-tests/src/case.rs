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

/// Something that a store may lack, so that the suite skips the cases for it.
/// See [`Target::lacks`](crate::Target::lacks).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ability {
    /// Shared locks and permits: `Limits::all_modes`.
    Modes,
    /// A queue: `Limits::fair`.
    Fair,
    /// `Limits::min_hold`.
    MinHold,
    /// `Limits::tickets`.
    Tickets,
    /// Being one store, and not `Limits::two_stores`.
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
    /// [`Fixture::keeps_exclusion`](crate::Fixture::keeps_exclusion).
    SafeFailover,
}

/// Something without which a case does not apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// One of the store's abilities.
    Has(Ability),
    /// A store that says it has no tickets.
    NoTickets,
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
            use crate::{Ability::*, Hook::*, case::Need::*};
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

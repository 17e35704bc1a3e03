//! The suite on the memory store and on a minimal backend, and proof that it catches each broken store.

mod check;
mod minimal;

use std::process::ExitCode;
use std::sync::Arc;

use async_trait::async_trait;
use distlock_conformance::broken::Flaw;
use distlock_conformance::{Ability, Fixture, Hook, Suite, Target};
use distlock_core::backend::StoreUrl;
use distlock_core::{DistLock, MemoryStore};

use crate::minimal::MinimalStore;

fn main() -> ExitCode {
    use Ability::*;
    let memory = Target::new("memory", At("memory://sound".into())).lacks(&[], Hook::ALL);
    let optional = [
        Modes, Fair, MinHold, Tickets, Identity, Inspect, List, Evict, Markers, TokenBase,
    ];
    let minimal = Target::new("minimal", At("minimal://".into())).lacks(&optional, Hook::ALL);
    let suite = Suite::new(open)
        .test(
            "check::passes_and_leaves_only_the_users_locks",
            check::passes_and_leaves_only_the_users_locks,
        )
        .test(
            "check::cleans_up_when_interrupted",
            check::cleans_up_when_interrupted,
        )
        .test(
            "check::reports_a_broken_store",
            check::reports_a_broken_store,
        )
        .test(
            "check::fails_if_the_store_cannot_be_opened",
            check::fails_if_the_store_cannot_be_opened,
        )
        .target(memory.in_process())
        .target(minimal.in_process());
    Flaw::ALL
        .iter()
        .fold(suite, |suite, &flaw| suite.target(broken(flaw)))
        .run()
}

/// `memory://FLAW` has that flaw.
async fn open(url: String) -> distlock_core::Result<Arc<dyn DistLock>> {
    let url = StoreUrl::parse(&url)?;
    if url.scheme() == "minimal" {
        return Ok(Arc::new(MinimalStore::connect(&url)?));
    }
    let store = Arc::new(MemoryStore::open(&url)?);
    Ok(match url.location().parse::<Flaw>() {
        Ok(flaw) => flaw.inject(store),
        Err(_) => store,
    })
}

struct At(String);

#[async_trait]
impl Fixture for At {
    async fn url(&self, namespace: &str) -> anyhow::Result<String> {
        Ok(format!("{}?namespace={namespace}", self.0))
    }
}

fn broken(flaw: Flaw) -> Target<At> {
    let caught_by: &[_] = match flaw {
        Flaw::NoExpiry => &[
            ("crashes::a_killed_holder_frees_the_lock", "in vain"),
            (
                "requests::a_claim_lives_as_long_as_its_grant_says",
                "in vain",
            ),
        ],
        Flaw::ReleasesOthers => &[
            (
                "requests::an_expired_claim_cannot_touch_the_next",
                "removed something",
            ),
            (
                "operate::force_with_a_token_removes_only_that_grant",
                "should fail as \"lost\"",
            ),
        ],
        Flaw::Revives => &[
            (
                "requests::an_expired_claim_stays_dead_though_nobody_came",
                "was renewed",
            ),
            (
                "operate::force_lets_the_next_in_and_tells_the_holder",
                "the holder to hear",
            ),
        ],
        Flaw::RepeatsTokens => &[
            ("tokens::rise_across_releases", "came after token"),
            (
                "crashes::a_stopped_holder_is_fenced_off",
                "came after token",
            ),
        ],
        Flaw::FoldsNames => &[(
            "names::that_differ_in_any_byte_are_different_locks",
            "taking \"A\"",
        )],
        Flaw::JumpsQueue => &[
            ("fairness::a_try_does_not_jump_the_queue", "should be busy"),
            (
                "fairness::waiters_are_granted_in_arrival_order",
                "out of turn",
            ),
        ],
        Flaw::GrantsEveryone => &[
            (
                "exclusion::a_holder_shuts_out_other_clients",
                "should be busy",
            ),
            ("exclusion::contenders_hold_one_at_a_time", "valid together"),
        ],
        _ => panic!("no case is expected to catch {flaw}"),
    };
    let target = Target::new(flaw.to_string(), At(format!("memory://{flaw}")));
    let expect = |target: Target<At>, &(case, complaint)| target.must_fail(case, complaint);
    caught_by
        .iter()
        .fold(target.in_process().own_cases_only(), expect)
}

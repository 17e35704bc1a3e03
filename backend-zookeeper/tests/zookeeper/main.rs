//! The conformance suite on each set-up, and what is particular to ZooKeeper.

mod curator;
mod layout;
mod sessions;
mod support;
mod urls;

use std::process::ExitCode;
use std::sync::Arc;

use distlock_conformance::{Suite, Target};
use distlock_testbed::{Setup, Testbed};
use distlock_zookeeper::ZooKeeperStore;

/// Adds each function as a case named after it.
macro_rules! with_cases {
    ($target:expr, $($module:ident::$case:ident),+ $(,)?) => {
        $target$(.case(concat!(stringify!($module), "::", stringify!($case)), $module::$case))+
    };
}

/// A collector that ran between each release and the next acquire would add round trips.
fn testbed(setup: Setup) -> Testbed {
    Testbed::new(setup).with_args(["-Dznode.container.checkIntervalMs=5000"])
}

fn main() -> ExitCode {
    let single = with_cases!(
        Target::new("zookeeper", testbed(Setup::Zookeeper)),
        curator::each_side_excludes_and_wakes_the_other,
        layout::claims_are_stored_as_documented,
        layout::names_map_to_the_documented_paths,
        layout::any_names_and_namespaces_stay_apart,
        layout::a_newer_version_is_refused,
        layout::a_busy_try_makes_no_node,
        sessions::connections_are_capped_whatever_the_leases,
        sessions::a_client_outlives_its_session,
        sessions::a_resent_acquire_finds_its_node,
        sessions::an_abandoned_acquire_leaves_no_node,
        sessions::a_failed_release_is_finished_later,
        sessions::a_waiter_hears_only_of_what_it_waits_for,
        urls::a_chroot_can_have_a_comma,
        urls::a_server_is_reached_by_its_name,
        urls::a_connector_can_replace_the_url,
    );
    // It moves megabytes, and so would starve the short leases of other cases.
    let single = single.lone_case(
        "layout::listing_passes_the_reply_limit",
        layout::listing_passes_the_reply_limit,
    );
    // ZooKeeper's default. Three servers that share a busy machine stall for too long for less.
    let ensemble = testbed(Setup::ZookeeperEnsemble).with_args(["minSessionTimeout=4000"]);
    let ensemble = with_cases!(
        Target::new("zookeeper-ensemble", ensemble),
        sessions::validity_allows_for_a_followers_late_report,
        urls::one_address_for_an_ensemble_is_warned_of,
    );
    let digest = with_cases!(
        Target::new("zookeeper-digest", testbed(Setup::ZookeeperDigest)),
        urls::a_login_keeps_its_nodes_to_itself,
    );
    let coarse = Testbed::new(Setup::Zookeeper).with_args([
        "tickTime=2000",
        "maxSessionTimeout=6000",
        "-Dznode.container.checkIntervalMs=3600000",
    ]);
    let coarse = with_cases!(
        Target::new("zookeeper-coarse", coarse).own_cases_only(),
        layout::only_lock_nodes_of_our_own_are_deleted,
        sessions::the_servers_bounds_are_kept,
    );
    Suite::new(|url: String| async move {
        Ok(Arc::new(ZooKeeperStore::connect(&url.parse()?).await?) as _)
    })
    .target(single)
    .target(coarse)
    .target(digest)
    .target(ensemble)
    .test("urls::bad_urls_are_refused", urls::bad_urls_are_refused)
    .run()
}

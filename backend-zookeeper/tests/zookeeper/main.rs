//! The conformance suite on each set-up, and what is particular to ZooKeeper.

mod connections;
mod curator;
mod layout;
mod rotation;
mod sessions;
mod support;
mod urls;

use std::process::ExitCode;
use std::sync::Arc;

use distlock_conformance::{Ability, Hook, Suite, Target};
use distlock_testbed::{Setup, Testbed};
use distlock_zookeeper::ZooKeeperStore;

/// Adds each function as a case named after it.
macro_rules! with_cases {
    ($target:expr, $($module:ident::$case:ident),+ $(,)?) => {
        $target$(.case(concat!(stringify!($module), "::", stringify!($case)), $module::$case))+
    };
}

/// Keeps the cases within a server's default of 60 connections for each address.
const CASES_AT_ONCE: u32 = 8;

/// Servers with default limits, and quicker timers.
fn testbed(setup: Setup) -> Testbed {
    Testbed::new(setup).with_quick_timers()
}

/// The whole suite, with its skipped cases pinned.
fn whole_suite(testbed: Testbed) -> Target<Testbed> {
    use Hook::*;
    let lacks: &[Hook] = match testbed.setup() {
        Setup::ZookeeperEnsemble => &[
            Pool,
            DropCaches,
            ExpiringCredentials,
            WrongCredentials,
            LeastRights,
        ],
        Setup::ZookeeperDigest => &[
            Pool,
            DropCaches,
            ExpiringCredentials,
            DeadEndpoint,
            KillLeader,
            IsolateLeader,
        ],
        _ => &[
            Pool,
            DropCaches,
            ExpiringCredentials,
            WrongCredentials,
            LeastRights,
            DeadEndpoint,
            KillLeader,
            IsolateLeader,
        ],
    };
    let abilities = [Ability::MinHold, Ability::Tickets, Ability::Identity];
    Target::new(testbed.setup().name(), testbed).lacks(&abilities, lacks)
}

fn main() -> ExitCode {
    let single = with_cases!(
        whole_suite(testbed(Setup::Zookeeper)),
        connections::a_ping_reaches_the_server,
        connections::a_waiter_has_one_connection,
        connections::other_failures_are_not_taken_for_a_full_server,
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
        sessions::the_second_in_line_holds_without_a_request,
        sessions::the_second_in_line_does_not_hold_once_its_node_is_gone,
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
        whole_suite(ensemble),
        sessions::validity_allows_for_a_followers_late_report,
        urls::one_address_for_an_ensemble_is_warned_of,
    );
    let ensemble = ensemble.disturbing_case(
        "connections::a_lost_quorum_is_named",
        connections::a_lost_quorum_is_named,
    );
    let digest = with_cases!(
        whole_suite(testbed(Setup::ZookeeperDigest)),
        rotation::a_holder_keeps_its_nodes_without_the_new_password,
        rotation::a_denied_holder_reads_its_file_again,
        rotation::a_holder_logs_in_again_from_its_file,
        rotation::a_holder_logs_in_again_from_its_callback,
        urls::a_login_keeps_its_nodes_to_itself,
    );
    // The default tick, with the two settings that its cases name.
    let coarse = Testbed::new(Setup::Zookeeper).with_args([
        "maxSessionTimeout=6000",
        "-Dznode.container.checkIntervalMs=3600000",
    ]);
    let coarse = with_cases!(
        Target::new("zookeeper-coarse", coarse).own_cases_only(),
        layout::only_lock_nodes_of_our_own_are_deleted,
        sessions::the_servers_bounds_are_kept,
    );
    let coarse = coarse.disturbing_case(
        "connections::a_full_server_is_named_and_a_connected_client_carries_on",
        connections::a_full_server_is_named_and_a_connected_client_carries_on,
    );
    Suite::new(|url: String| async move {
        Ok(Arc::new(ZooKeeperStore::connect(&url.parse()?).await?) as _)
    })
    .target(single.cases_at_once(CASES_AT_ONCE))
    .target(coarse)
    .target(digest.cases_at_once(CASES_AT_ONCE))
    .target(ensemble.cases_at_once(CASES_AT_ONCE))
    .test("urls::bad_urls_are_refused", urls::bad_urls_are_refused)
    .run()
}

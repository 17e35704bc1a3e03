//! The conformance suite on every Redis set-up, and the cases that are about Redis alone.

mod access;
mod credentials;
mod durability;
mod kit;
mod layout;
mod redisson;
mod topology;
mod urls;

use std::process::ExitCode;
use std::sync::Arc;

use distlock_conformance::{Ability, Hook, Suite, Target};
use distlock_redis::RedisStore;
use distlock_testbed::{Setup, Testbed};

/// Adds cases to a target, each under the path of its function.
macro_rules! with {
    ($target:expr, $method:ident: $($topic:ident::$case:ident),+ $(,)?) => {
        $target$(.$method(concat!(stringify!($topic), "::", stringify!($case)), $topic::$case))+
    };
}

/// What must hold wherever the scripts run.
fn target(setup: Setup) -> Target<Testbed> {
    use Hook::*;
    let lacks: &[Hook] = match setup {
        Setup::RedisSentinel | Setup::RedisCluster => &[Pool, ExpiringCredentials],
        _ => &[
            Pool,
            ExpiringCredentials,
            DeadEndpoint,
            KillLeader,
            IsolateLeader,
        ],
    };
    let target = Target::new(setup.name(), Testbed::new(setup));
    with!(target.lacks(&[Ability::SafeFailover], lacks), case:
        layout::random_names_and_namespaces_never_meet,
        topology::a_silent_subscription_sends_its_waiter_back,
    )
}

/// What must hold wherever a plain connection can play another program's part.
fn target_with_neighbours(setup: Setup) -> Target<Testbed> {
    with!(target(setup), case:
        layout::a_holder_is_one_field_with_its_hold_count,
        layout::the_hash_lives_as_long_as_its_longest_holder,
        layout::deleting_the_hash_frees_the_lock,
        layout::other_data_fails_only_its_own_request,
        layout::fields_written_into_a_held_lock_are_kept,
        layout::other_data_keeps_its_own_expiry_and_frees_no_lock,
        redisson::its_release_wakes_our_waiter,
        redisson::its_expiry_lets_our_waiter_in,
        redisson::our_release_wakes_its_waiters,
        redisson::its_waiters_hear_of_an_earlier_expiry,
        redisson::its_holder_is_shown_and_can_be_evicted,
        redisson::the_fields_of_its_read_write_lock_still_expire,
    )
}

fn single_server(setup: Setup) -> Target<Testbed> {
    let target = with!(target_with_neighbours(setup), case:
        access::a_forbidden_name_fails_only_its_own_request,
        access::a_user_without_channels_is_denied_at_once,
        access::a_user_who_cannot_set_expiry_leaves_nothing_locked,
        credentials::a_hold_outlives_a_password_changed_after_the_grant,
        credentials::a_file_and_a_callback_are_read_at_each_login,
        credentials::the_drivers_client_keeps_its_login_and_database,
        durability::an_unreplicated_grant_is_refused_and_undone,
        durability::no_guard_is_valid_for_longer_than_the_restart_grace,
        durability::a_ticket_cannot_outlast_the_restart_grace,
        layout::the_helper_key_is_as_documented,
        layout::a_newer_layout_is_refused_and_left_alone,
        layout::tokens_rise_while_the_clock_is_behind,
        redisson::its_channel_is_left_when_nobody_waits,
        urls::the_path_picks_the_database,
        urls::dragonfly_is_refused_by_name,
        urls::a_refusal_that_quotes_the_login_shows_no_password,
        urls::a_busy_server_keeps_its_connection,
        urls::the_drivers_client_and_a_socket_reach_the_same_locks,
        urls::the_wrong_topology_is_named,
    );
    with!(target, disturbing_case:
        credentials::certificates_for_a_name_are_replaced_under_a_holder,
        credentials::a_server_at_maxclients_is_full_and_keeps_its_holders,
        durability::a_grant_that_waits_for_replicas_holds_up_no_renewal,
        durability::grants_wait_out_the_restart_grace,
        durability::a_full_server_still_renews_and_releases,
        durability::unsafe_settings_are_warned_of,
        topology::a_client_dials_again_when_its_server_is_demoted,
    )
}

fn synced(setup: Setup) -> Target<Testbed> {
    let testbed = Testbed::new(setup).with_args(["--appendonly", "yes", "--appendfsync", "always"]);
    with!(Target::new(format!("{setup}-synced"), testbed).own_cases_only(), disturbing_case:
        durability::a_synced_log_keeps_a_hold_through_a_crash,
    )
}

/// A server with a command renamed away, as some proxies and hosts have it.
fn without(command: &str) -> Target<Testbed> {
    let testbed = Testbed::new(Setup::Redis).with_args(["--rename-command", command, "hidden"]);
    with!(Target::new(format!("redis-without-{command}"), testbed).own_cases_only(), case:
        access::a_lock_is_renewed_and_handed_over,
    )
}

fn sentinel() -> Target<Testbed> {
    let target = with!(target(Setup::RedisSentinel), case:
        credentials::a_hold_outlives_a_password_changed_after_the_grant,
        credentials::a_file_and_a_callback_are_read_at_each_login,
        credentials::the_sentinels_file_is_read_at_each_login,
        credentials::the_grants_connection_serves_when_no_other_can_be_had,
        urls::the_wrong_topology_is_named,
        urls::sentinels_have_their_own_login,
    );
    with!(target, disturbing_case:
        durability::a_deposed_primary_cannot_renew_or_hand_over,
        topology::a_client_leaves_a_deposed_primary,
    )
}

fn cluster() -> Target<Testbed> {
    let target = with!(target_with_neighbours(Setup::RedisCluster), case:
        credentials::a_hold_outlives_a_password_changed_after_the_grant,
        credentials::a_file_and_a_callback_are_read_at_each_login,
        urls::the_wrong_topology_is_named,
    );
    with!(target, disturbing_case:
        credentials::certificates_for_a_name_are_replaced_under_a_holder,
        topology::a_hold_and_a_waiter_follow_their_slot,
        topology::a_hand_off_that_fails_midway_is_not_announced,
        topology::a_frozen_node_stalls_no_other,
    )
}

/// With both safeguards, the cases in which servers fail require exclusion.
fn safeguarded(setup: Setup, replicas_of_a_primary: u32) -> Target<Testbed> {
    let testbed = Testbed::new(setup)
        .with_url_option("restart_grace=4s")
        .with_url_option(format!("min_replicas={replicas_of_a_primary}"));
    Target::new(format!("{setup}-safeguarded"), testbed)
        .only(&["servers::clients_carry_on_after", "servers::a_leader"])
        .lacks(&[], &[])
}

fn main() -> ExitCode {
    Suite::new(
        |url: String| async move { Ok(Arc::new(RedisStore::connect(&url.parse()?).await?) as _) },
    )
    .test(
        "urls::bad_ones_name_the_cause",
        urls::bad_ones_name_the_cause,
    )
    .test(
        "access::every_command_of_the_script_is_among_the_documented_rights",
        access::every_command_of_the_script_is_among_the_documented_rights,
    )
    .target(single_server(Setup::Redis))
    .target(single_server(Setup::Valkey))
    .target(synced(Setup::Redis))
    .target(synced(Setup::Valkey))
    .target(without("script"))
    .target(without("subscribe"))
    .target(with!(target(Setup::RedisTls), case:
        access::certificates_are_verified_both_ways,
        urls::a_missing_s_or_colon_is_named,
    ))
    .target(sentinel())
    .target(cluster())
    .target(safeguarded(Setup::RedisSentinel, 2))
    .target(safeguarded(Setup::RedisCluster, 1))
    .run()
}

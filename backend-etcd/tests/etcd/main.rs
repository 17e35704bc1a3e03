//! The conformance suite on each set-up of etcd, and the cases that only etcd has.

mod cluster;
mod interop;
mod kit;
mod layout;
mod leases;
mod queue;
mod rotation;
mod security;
mod urls;

use std::process::ExitCode;
use std::sync::Arc;

use distlock_conformance::{Hook, Suite, Target};
use distlock_etcd::EtcdStore;
use distlock_testbed::{Setup, Testbed};

/// Adds cases under the names of their functions.
macro_rules! with {
    ($target:expr, $add:ident: $($topic:ident::$case:ident),+ $(,)?) => {
        $target$(.$add(concat!(stringify!($topic), "::", stringify!($case)), $topic::$case))+
    };
}

/// The whole suite, with its skipped cases pinned.
fn whole_suite(testbed: Testbed) -> Target<Testbed> {
    use Hook::*;
    let lacks: &[Hook] = match testbed.setup() {
        Setup::EtcdCluster => &[Pool, ExpiringCredentials, WrongCredentials, LeastRights],
        Setup::EtcdTls => &[Pool, DeadEndpoint, KillLeader, IsolateLeader],
        _ => &[
            Pool,
            ExpiringCredentials,
            WrongCredentials,
            LeastRights,
            DeadEndpoint,
            KillLeader,
            IsolateLeader,
        ],
    };
    Target::new(testbed.setup().name(), testbed).lacks(&[], lacks)
}

fn main() -> ExitCode {
    let single = with!(
        whole_suite(Testbed::new(Setup::Etcd)),
        case: interop::etcdctl_lock_and_distlock_exclude_and_wake_each_other,
        interop::etcdctl_lock_is_shown_and_can_be_evicted,
        interop::a_name_with_a_slash_meets_etcdctl_only_as_documented,
        interop::key_prefix_reaches_a_lock_with_slashes,
        layout::a_claim_is_one_leased_key,
        layout::a_key_is_reused_only_after_a_clean_release,
        layout::a_key_from_a_restored_snapshot_is_not_adopted,
        layout::a_newer_version_is_refused,
        layout::no_two_names_or_namespaces_meet,
        layout::keys_without_a_lease_are_never_listed_or_evicted,
        layout::a_lock_is_listed_though_its_page_shows_no_lease,
        layout::pages_show_each_lock_once_and_whole,
        leases::a_renewal_never_moves_a_key_to_an_earlier_lease,
        leases::a_tickets_lease_is_judged_by_its_time_and_not_its_id,
        leases::a_late_request_leaves_a_key_on_its_tickets_lease,
        leases::claims_share_leases,
        leases::the_keys_on_one_lease_are_capped,
        leases::released_claims_leave_room_on_their_lease,
        leases::a_client_carries_on_after_its_lease_is_revoked,
        queue::a_busy_try_writes_nothing,
        queue::simultaneous_tries_fill_the_permits_exactly,
        queue::a_waiter_deleted_with_its_holder_is_not_granted,
        queue::a_silent_watch_sends_its_waiter_back,
        queue::quiet_watches_are_kept_and_wake_their_own_waiters,
        queue::a_long_queue_follows_the_grant_rule,
        queue::a_waiter_far_back_sleeps_until_it_is_near,
        urls::a_server_without_tls_or_logins_says_so,
        urls::the_drivers_options_make_a_store,
    );
    let tls = with!(
        whole_suite(Testbed::new(Setup::EtcdTls)),
        case: security::an_unknown_authority_is_refused,
        security::a_client_certificate_is_needed,
        security::a_url_without_tls_is_told_to_use_it,
        security::a_key_of_another_certificate_is_invalid,
        rotation::a_new_client_certificate_is_tried_before_a_denial,
        rotation::a_password_file_is_read_when_the_login_ends,
        rotation::a_password_file_is_read_when_connections_close,
        rotation::a_callback_gives_the_new_password,
        rotation::a_password_in_the_url_is_denied_once_it_changes,
        rotation::an_ended_login_is_renewed_without_a_new_connection,
        security::watches_are_added_after_the_login_has_expired,
    );
    let tls = with!(
        tls,
        disturbing_case: security::an_account_that_may_only_read_gets_no_lock,
        security::a_change_of_accounts_is_no_outage,
        rotation::a_new_authority_is_read_at_the_next_connection,
        rotation::the_certificate_need_name_no_address,
    );
    // etcd's default kind of token, which the server ends in another way than a JWT.
    let simple_tokens = Testbed::new(Setup::EtcdTls).with_args(["--auth-token=simple"]);
    let simple_tokens = with!(
        Target::new("etcd-simple-tokens", simple_tokens).own_cases_only(),
        case: rotation::a_password_file_is_read_when_the_login_ends,
        rotation::a_password_in_the_url_is_denied_once_it_changes,
    );
    let cluster = with!(
        whole_suite(Testbed::new(Setup::EtcdCluster)),
        case: cluster::a_silent_endpoint_is_passed_over,
    );
    let cluster = with!(
        cluster,
        disturbing_case: cluster::clients_leave_a_member_that_freezes,
        cluster::clients_leave_a_member_that_is_cut_off,
    );
    let few_operations = Testbed::new(Setup::Etcd).with_args(["--max-txn-ops=16"]);
    let few_operations = with!(
        Target::new("etcd-small-txns", few_operations).own_cases_only(),
        case: queue::simultaneous_tries_fill_the_permits_exactly,
        leases::claims_share_leases,
    );
    let proxy = with!(
        Target::new("etcd-proxy", Testbed::new(Setup::EtcdProxy)).own_cases_only(),
        case: interop::etcdctl_lock_and_distlock_exclude_and_wake_each_other,
        queue::quiet_watches_are_kept_and_wake_their_own_waiters,
        queue::a_waiter_deleted_with_its_holder_is_not_granted,
        leases::a_tickets_lease_is_judged_by_its_time_and_not_its_id,
    );

    let suite = Suite::new(|url: String| async move {
        Ok(Arc::new(EtcdStore::connect(&url.parse()?).await?) as _)
    });
    let suite = with!(suite, test: urls::mistakes_are_named, urls::a_closed_port_is_unavailable);
    let suite = suite.target(single).target(few_operations).target(proxy);
    let suite = suite.target(tls).target(simple_tokens);
    suite.target(cluster).run()
}

//! What the hooks must know of how the backend stores locks.

const COMMANDS: &str = "+evalsha +script|load +subscribe +ping +time +exists +type +get +mget +set \
    +del +pexpire +pexpiretime +hset +hexists +hdel +hlen +hgetall +zadd +zrem +zrange +publish +scan \
    +info +select";
const CLUSTER_COMMANDS: &str = "+cluster|slots +cluster|info";

/// A lock's own key. Its helper key ends with the same bytes.
pub(super) fn key(namespace: &str, name: &str) -> String {
    format!("{namespace}\x1f{name}")
}

/// Matches the keys of a namespace's locks, and not its token counters, of which there are few.
pub(super) fn namespace_pattern(namespace: &str) -> String {
    format!("*{}", key(namespace, "?*"))
}

/// The documented ACL rules.
pub(super) fn rights(namespace: &str, on_cluster: bool) -> String {
    let keys = key(namespace, "*");
    let more = if on_cluster { CLUSTER_COMMANDS } else { "" };
    format!("~{keys} ~\x01{{????}}{keys} &distlock:{keys} {COMMANDS} {more}")
}

//! What the hooks must know of how the backend stores locks.

use anyhow::{Context, Result};

const PAGE: &str = include_str!("../../../../docs/stores/redis.md");

/// A lock's own key. Its helper key ends with the same bytes.
pub(super) fn key(namespace: &str, name: &str) -> String {
    format!("{namespace}\x1f{name}")
}

/// Matches the keys of a namespace's locks, and not its token counters, of which there are few.
pub(super) fn namespace_pattern(namespace: &str) -> String {
    format!("*{}", key(namespace, "?*"))
}

/// The ACL rules that the store's page gives, as `redis-cli` would read them.
pub(super) fn rights(namespace: &str, on_cluster: bool) -> Result<String> {
    let mut rules = between("ACL SETUSER locks on >PASSWORD", "```")?.to_owned();
    if on_cluster {
        rules += between("| A cluster | `", "`")?;
    }
    Ok(rules
        .replace('"', "")
        .replace(r"\|", "|")
        .replace(r"\x01", "\x01")
        .replace(r"\x1f", "\x1f")
        .replace("billing", namespace))
}

fn between(start: &str, end: &str) -> Result<&'static str> {
    let text = PAGE
        .split_once(start)
        .and_then(|(_, rest)| rest.split_once(end));
    Ok(text
        .with_context(|| format!("the Redis page lacks {start:?}"))?
        .0)
}

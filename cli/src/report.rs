//! Locks as a table for people, and as JSON for scripts.

use std::time::Duration;

use comfy_table::{Table, presets};
use distlock::{ClaimStatus, LockStatus, Mode};
use serde_json::{Value, json};

use crate::text::printable;

pub(crate) fn table<'a>(locks: impl IntoIterator<Item = &'a LockStatus>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header([
        "LOCK",
        "STATE",
        "LABEL",
        "MODE",
        "HOLDS",
        "TOKEN",
        "SINCE_QUEUED",
        "LEFT",
    ]);
    for lock in locks {
        let holding = |claim: &ClaimStatus| {
            if claim.hold_count == 0 {
                "minimum hold"
            } else {
                "holding"
            }
        };
        table.add_rows(
            lock.holders
                .iter()
                .map(|claim| row(lock, holding(claim), claim)),
        );
        table.add_rows(lock.waiters.iter().map(|claim| row(lock, "waiting", claim)));
    }
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

fn row(lock: &LockStatus, state: &str, claim: &ClaimStatus) -> [String; 8] {
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
    [
        printable(&lock.name),
        state.into(),
        printable(who(claim)),
        claim.mode.to_string(),
        claim.hold_count.to_string(),
        or_dash(claim.token.map(|token| token.to_string())),
        or_dash(claim.age.map(roughly)),
        or_dash(claim.time_left.map(roughly)),
    ]
}

/// Another library's claim has no label.
pub(crate) fn who(claim: &ClaimStatus) -> &str {
    claim.label.as_deref().unwrap_or(&claim.id)
}

pub(crate) fn roughly(time: Duration) -> String {
    match time.as_secs() {
        ..60 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

pub(crate) fn json(lock: &LockStatus) -> Value {
    let claims = |claims: &[ClaimStatus]| claims.iter().map(claim_json).collect::<Value>();
    json!({ "name": lock.name.as_str(), "holders": claims(&lock.holders), "waiters": claims(&lock.waiters) })
}

fn claim_json(claim: &ClaimStatus) -> Value {
    let (mode, permits) = match claim.mode {
        Mode::Permits(permits) => ("permits".into(), Some(permits)),
        other => (other.to_string(), None),
    };
    json!({
        "id": claim.id,
        "label": claim.label,
        "mode": mode,
        "permits": permits,
        "hold_count": claim.hold_count,
        "token": claim.token.map(i64::from),
        "age_ms": claim.age.map(|age| age.as_millis()),
        "time_left_ms": claim.time_left.map(|left| left.as_millis()),
    })
}

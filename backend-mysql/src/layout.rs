//! The tables, and the statements that change them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::sql::{comma_separated, token_counter};
use distlock_core::backend::{Claim, ClaimId, Release};
use distlock_core::{Name, Token};

pub(crate) const SCHEMA: &str = include_str!("schema.sql");
pub(crate) const VERSION: i64 = 1;

/// The server's clock when a statement starts, whatever its time zone.
pub(crate) const NOW: &str = "UTC_TIMESTAMP(6)";

/// Writers find their rows by the primary key alone. Through another index they would lock others'.
pub(crate) const BY_KEY: &str = "distlock_claims FORCE INDEX (PRIMARY)";

/// Bytes as a literal that means the same under every `sql_mode` and character set.
pub(crate) struct Hex<T>(pub(crate) T);

impl<T: AsRef<[u8]>> Display for Hex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "X'{}'", hex::encode(&self.0))
    }
}

fn from_now(time: Duration) -> String {
    format!("{NOW} + INTERVAL {} MICROSECOND", time.as_micros())
}

pub(crate) fn delete(condition: &str) -> String {
    format!("{} WHERE {condition}", delete_action())
}

fn delete_action() -> String {
    format!("DELETE distlock_claims FROM {BY_KEY}")
}

/// The condition that picks one row.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RowKey(String);

impl RowKey {
    /// Rows seldom share a name, so a long `OR` of these is quickest if that is compared first.
    pub(crate) fn new(namespace: &[u8], name: &[u8], id: &[u8]) -> Self {
        let (namespace, name, id) = (Hex(namespace), Hex(name), Hex(id));
        Self(format!(
            "name = {name} AND id = {id} AND namespace = {namespace}"
        ))
    }
}

impl Display for RowKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A change to one claim's row. It is made only if the claim is live.
pub(crate) struct Change {
    /// The statement, up to its `WHERE`.
    pub(crate) action: String,
    pub(crate) row: RowKey,
    pub(crate) id: ClaimId,
    /// If given, the claim must also have this token, and not have been released.
    token: Option<Token>,
}

impl Change {
    /// Picks the row, whether or not it has expired.
    pub(crate) fn condition(&self) -> String {
        match self.token {
            Some(token) => format!("{} AND token = {token} AND hold_count > 0", self.row),
            None => self.row.to_string(),
        }
    }
}

/// The rows of one namespace.
#[derive(Clone, Debug)]
pub(crate) struct Namespace(Arc<str>);

impl Namespace {
    pub(crate) fn new(namespace: Option<&str>) -> Self {
        Self(namespace.unwrap_or_default().into())
    }

    pub(crate) fn literal(&self) -> Hex<&str> {
        Hex(&self.0)
    }

    pub(crate) fn all(&self) -> String {
        format!("namespace = {}", self.literal())
    }

    pub(crate) fn lock(&self, name: &Name) -> String {
        format!("{} AND name = {}", self.all(), Hex(name.as_str()))
    }

    pub(crate) fn row(&self, name: &Name, id: ClaimId) -> RowKey {
        RowKey::new(
            self.0.as_bytes(),
            name.as_bytes(),
            id.to_string().as_bytes(),
        )
    }

    fn change(&self, name: &Name, id: ClaimId, action: String) -> Change {
        Change {
            action,
            row: self.row(name, id),
            id,
            token: None,
        }
    }

    /// Adds the claims that are new, and extends the others. Must run in one transaction.
    ///
    /// Those that queue get their waiting lease, since it is not yet known whether they hold.
    pub(crate) fn add(&self, claims: &[&Claim]) -> Vec<String> {
        if claims.is_empty() {
            return Vec::new();
        }
        // Those that do not queue go first, so that nothing is put ahead of them afterwards.
        let (queueing, trying): (Vec<&Claim>, Vec<_>) = claims.iter().partition(|c| c.queues());
        let mut tokens_left = claims.len();
        let mut values = |claim, lease| {
            tokens_left -= 1;
            self.values(claim, tokens_left, lease)
        };
        let mut statements = vec![self.draw_tokens(claims)];
        for claim in trying {
            let lease = claim.granted_lease();
            let (values, may_hold) = (values(claim, lease), self.may_hold(claim));
            let row = format!("SELECT {values} FROM DUAL WHERE {may_hold}");
            statements.push(upsert(&row, lease));
        }
        let mut rows_by_lease = BTreeMap::<_, Vec<_>>::new();
        for claim in queueing {
            let lease = claim.waiting_lease();
            let row = format!("({})", values(claim, lease));
            rows_by_lease.entry(lease).or_default().push(row);
        }
        for (lease, rows) in rows_by_lease {
            statements.push(upsert(&format!("VALUES {}", rows.join(",")), lease));
        }
        statements
    }

    fn counter(&self, name: &Name) -> u16 {
        token_counter(&self.0, name)
    }

    /// Locks the claims' counters, in one order for all clients, and raises each by enough for all.
    /// Following the clock keeps tokens rising even if the tables are lost.
    fn draw_tokens(&self, claims: &[&Claim]) -> String {
        let clock = format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {NOW})");
        let counters: BTreeSet<_> = claims.iter().map(|c| self.counter(c.name())).collect();
        format!(
            "INSERT INTO distlock_tokens (counter, last_token) VALUES {} \
             ON DUPLICATE KEY UPDATE last_token = GREATEST(last_token + {}, {clock})",
            comma_separated(counters.iter().map(|id| format!("({id},{clock})"))),
            claims.len(),
        )
    }

    fn values(&self, claim: &Claim, below_last_token: usize, lease: Duration) -> String {
        format!(
            "{},{},'{}',(SELECT last_token - {below_last_token} FROM distlock_tokens \
             WHERE counter = {}),{},1,{},{NOW},{}",
            self.literal(),
            Hex(claim.name().as_str()),
            claim.id(),
            self.counter(claim.name()),
            claim.mode().code(),
            Hex(claim.label()),
            from_now(lease),
        )
    }

    /// Keeps a claim that will not wait from ever standing in others' way. Whether it holds is
    /// still decided by the grant rule, on the rows read afterwards.
    fn may_hold(&self, claim: &Claim) -> String {
        format!(
            "(SELECT COUNT(*) < {} AND COUNT(NULLIF(stored_claim.mode, {})) = 0 \
             OR MAX(stored_claim.id = '{}') FROM distlock_claims stored_claim WHERE {})",
            claim.mode().capacity(),
            claim.mode().code(),
            claim.id(),
            self.lock(claim.name()),
        )
    }

    pub(crate) fn extend(
        &self,
        claim: &Claim,
        token: Token,
        lease: Duration,
        hold_count: Option<u32>,
    ) -> Change {
        let action = format!(
            "UPDATE {BY_KEY} SET expires_at = GREATEST(expires_at, {}){}",
            from_now(lease),
            hold_count.map_or(String::new(), |count| format!(", hold_count = {count}")),
        );
        Change {
            token: Some(token),
            ..self.change(claim.name(), claim.id(), action)
        }
    }

    pub(crate) fn release(&self, release: &Release) -> Change {
        let (name, id) = (release.claim.name(), release.claim.id());
        if release.keep_for.is_zero() {
            return self.delete(name, id);
        }
        let action = format!(
            "UPDATE {BY_KEY} SET expires_at = IF(hold_count > 0, {}, expires_at), hold_count = 0",
            from_now(release.keep_for),
        );
        self.change(name, id, action)
    }

    pub(crate) fn delete(&self, name: &Name, id: ClaimId) -> Change {
        self.change(name, id, delete_action())
    }
}

fn upsert(rows: &str, lease: Duration) -> String {
    format!(
        "INSERT INTO distlock_claims \
         (namespace, name, id, token, mode, hold_count, label, queued_at, expires_at) {rows} \
         ON DUPLICATE KEY UPDATE expires_at = \
         IF(hold_count > 0 AND expires_at > {NOW}, GREATEST(expires_at, {}), expires_at)",
        from_now(lease),
    )
}

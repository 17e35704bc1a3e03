//! What a store shows of its locks.

use std::time::Duration;

use crate::{Mode, Name, Result, Token, mode::holders};

/// A lock's live claims at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LockStatus {
    /// The lock's name.
    pub name: Name,
    /// The claims that hold it, in arrival order.
    pub holders: Vec<ClaimStatus>,
    /// The claims that wait for it, next first.
    pub waiters: Vec<ClaimStatus>,
}

impl LockStatus {
    /// Splits live claims, given in arrival order, by the grant rule.
    pub fn new(name: Name, mut claims: Vec<ClaimStatus>) -> Self {
        let waiters = claims.split_off(holders(claims.iter().map(|claim| claim.mode)));
        Self {
            name,
            holders: claims,
            waiters,
        }
    }

    /// Whether nobody holds the lock.
    pub fn is_free(&self) -> bool {
        self.holders.is_empty()
    }

    /// With the tokens as users see them.
    pub(crate) fn raised_by(mut self, token_base: i64) -> Result<Self> {
        let claims = self.holders.iter_mut().chain(&mut self.waiters);
        for token in claims.flat_map(|claim| &mut claim.token) {
            *token = token.raised_by(token_base)?;
        }
        Ok(self)
    }
}

/// One claim on a lock. A claim made by another library may lack the optional fields.
///
/// The id and the label come from the store: escape them before printing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClaimStatus {
    /// What the store knows the claim by.
    pub id: String,
    /// Whom it can hold with.
    pub mode: Mode,
    /// Who made it: host and process id, unless the user set a label.
    pub label: Option<String>,
    /// How often its owner has entered. Zero if it was released and stays for its minimum hold.
    pub hold_count: u32,
    /// Its fencing token.
    pub token: Option<Token>,
    /// The time since it joined the queue.
    pub age: Option<Duration>,
    /// The time until it expires, unless it is renewed.
    pub time_left: Option<Duration>,
}

impl ClaimStatus {
    /// A claim with a hold count of one, of which nothing else is known yet.
    pub fn new(id: impl Into<String>, mode: Mode) -> Self {
        Self {
            id: id.into(),
            mode,
            label: None,
            hold_count: 1,
            token: None,
            age: None,
            time_left: None,
        }
    }
}

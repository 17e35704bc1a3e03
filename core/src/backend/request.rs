//! The arguments of `renew` and `release`.

use std::time::Duration;

use super::Claim;
use crate::Token;

/// A request to extend a holding claim.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Renewal {
    /// The claim.
    pub claim: Claim,
    /// The token that the store granted it with.
    pub token: Token,
    /// The hold count to record, at least one. It is absolute, so a resend cannot count twice.
    pub hold_count: u32,
}

impl Renewal {
    /// A renewal with these fields.
    pub fn new(claim: Claim, token: Token, hold_count: u32) -> Self {
        Self {
            claim,
            token,
            hold_count,
        }
    }
}

/// A request to remove a claim, which may be holding, waiting, or not in the store at all.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Release {
    /// The claim.
    pub claim: Claim,
    /// What is left of its minimum hold, in whole milliseconds.
    ///
    /// Unless this is zero, the claim stays with a hold count of zero, and expires this long from
    /// now, even if that is earlier than before. A claim that already stays so is left alone.
    pub keep_for: Duration,
}

impl Release {
    /// A release with these fields.
    pub fn new(claim: Claim, keep_for: Duration) -> Self {
        Self { claim, keep_for }
    }
}

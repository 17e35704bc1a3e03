//! One lock as two stores show it, merged into one status.

use std::collections::HashMap;

use super::part::{NEW_PARTS, Part, Tokens};
use crate::backend::ClaimId;
use crate::{ClaimStatus, LockStatus, Result, Token};

/// These start the ids shown for claims that are in one store alone, and the cursors of a listing.
pub(super) const IN_OLD: &str = "old:";
pub(super) const IN_NEW: &str = "new:";

/// What is added to each store's tokens.
#[derive(Clone, Copy, Debug)]
pub(super) struct TokenBases {
    pub(super) old: i64,
    pub(super) new: i64,
}

impl TokenBases {
    /// The token of a holder whose part in the new store is `new_part`.
    pub(super) fn token(self, new_part: Part, tokens: Tokens) -> Result<Token> {
        match new_part {
            Part::NewAfterMarker => tokens.new.raised_by(self.new),
            _ => tokens.old.raised_by(self.old),
        }
    }
}

/// How to show a part that holds in one store, when the other store has no part of its claim.
///
/// Such a claim is between its two requests, or has lost one part and so the lock.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LoneParts {
    /// A watch must not name it as the leader.
    Wait,
    /// An operator must see what keeps the lock busy, and be able to remove it.
    HoldIfNobodyElseDoes,
}

/// One lock in the two stores.
pub(super) struct BothStatuses {
    pub(super) old: LockStatus,
    pub(super) new: LockStatus,
}

impl BothStatuses {
    /// Whether any token to show comes from the new store.
    pub(super) fn needs_marker(&self) -> bool {
        let mut claims = self.new.holders.iter().chain(&self.new.waiters);
        claims.any(|claim| Part::find(&[Part::NewBeforeMarker], &claim.id).is_none())
    }

    /// The part in the new store and the tokens of a claim that holds in both.
    pub(super) fn held_parts(&self, id: ClaimId) -> Option<(Part, Tokens)> {
        let (_, old) = *parts(&[Part::Old], &self.old.holders).get(&id)?;
        let (part, new) = *parts(&NEW_PARTS, &self.new.holders).get(&id)?;
        Some((part, tokens(old, new)?))
    }

    pub(super) fn merge(&self, bases: TokenBases, lone_parts: LoneParts) -> Result<LockStatus> {
        let Self { old, new } = self;
        let holds_old = parts(&[Part::Old], &old.holders);
        let (holds_new, waits_new) = (
            parts(&NEW_PARTS, &new.holders),
            parts(&NEW_PARTS, &new.waiters),
        );
        let in_old = |claim| shown(claim, &[Part::Old], IN_OLD, bases.old);
        let in_new = |claim| shown(claim, &NEW_PARTS, IN_NEW, bases.new);

        let (mut holders, mut lone) = (Vec::new(), Vec::new());
        for claim in &old.holders {
            match Part::find(&[Part::Old], &claim.id) {
                None => holders.push(in_old(claim)?),
                Some((id, _)) => match holds_new.get(&id) {
                    Some(&(part, other)) => {
                        let mut whole = in_old(claim)?;
                        let token = tokens(claim, other).map(|tokens| bases.token(part, tokens));
                        whole.token = token.transpose()?;
                        whole.hold_count = claim.hold_count.min(other.hold_count);
                        whole.time_left = claim.time_left.into_iter().chain(other.time_left).min();
                        holders.push(whole);
                    }
                    None if waits_new.contains_key(&id) => {}
                    None => lone.push(in_old(claim)?),
                },
            }
        }
        for claim in &new.holders {
            match Part::find(&NEW_PARTS, &claim.id) {
                None => holders.push(in_new(claim)?),
                Some((id, _)) if holds_old.contains_key(&id) => {}
                Some(_) => lone.push(in_new(claim)?),
            }
        }
        if holders.is_empty() && lone_parts == LoneParts::HoldIfNobodyElseDoes {
            holders = std::mem::take(&mut lone);
        }

        // Those that wait in the new store have passed the old one, and so are nearer their turn.
        let waiters = (new.waiters.iter().map(in_new))
            .chain(lone.into_iter().map(Ok))
            .chain(old.waiters.iter().map(in_old));
        let mut lock = LockStatus::new(old.name.clone(), Vec::new());
        (lock.holders, lock.waiters) = (holders, waiters.collect::<Result<_>>()?);
        Ok(lock)
    }
}

/// Whether a claim in the old store is from a client that takes its locks in both.
pub(super) fn is_old_part(claim: &ClaimStatus) -> bool {
    Part::find(&[Part::Old], &claim.id).is_some()
}

pub(super) fn is_new_part(claim: &ClaimStatus) -> bool {
    Part::find(&NEW_PARTS, &claim.id).is_some()
}

fn parts<'a>(
    kinds: &[Part],
    claims: &'a [ClaimStatus],
) -> HashMap<ClaimId, (Part, &'a ClaimStatus)> {
    let as_part = |claim: &'a ClaimStatus| {
        let (id, part) = Part::find(kinds, &claim.id)?;
        Some((id, (part, claim)))
    };
    // A late request can add the earlier part beside the one that counts, which so goes in last.
    let mut found = Vec::from_iter(claims.iter().filter_map(as_part));
    found.sort_by_key(|&(_, (part, _))| part == Part::NewAfterMarker);
    found.into_iter().collect()
}

fn tokens(old: &ClaimStatus, new: &ClaimStatus) -> Option<Tokens> {
    Some(Tokens {
        old: old.token?,
        new: new.token?,
    })
}

/// One store's claim, under the id and token that users know. A part by itself has no token.
fn shown(claim: &ClaimStatus, kinds: &[Part], store: &str, base: i64) -> Result<ClaimStatus> {
    let mut shown = claim.clone();
    (shown.id, shown.token) = match Part::find(kinds, &claim.id) {
        Some((id, _)) => (id.to_string(), None),
        None => {
            let token = claim.token.map(|token| token.raised_by(base));
            (format!("{store}{}", claim.id), token.transpose()?)
        }
    };
    Ok(shown)
}

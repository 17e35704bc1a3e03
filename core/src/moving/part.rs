//! A claim on two stores is kept as two claims, its parts.
//!
//! A part's id says which part it is. So anyone can tell it from the claim of a client that uses
//! one store alone, and can work out its holder's token.

use crate::Token;
use crate::backend::{Claim, ClaimId};

/// The values are the [tags](ClaimId::tag) of the ids, and so belong to the stored layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Old = 1,
    /// In the new store. The holder's token is that of the part in the old one.
    NewBeforeMarker = 2,
    /// In the new store. The holder's token is this part's, plus the marker's base.
    NewAfterMarker = 3,
}

/// The parts that the new store may have of one claim.
pub(super) const NEW_PARTS: [Part; 2] = [Part::NewBeforeMarker, Part::NewAfterMarker];

/// The tokens with which the two parts of a claim hold, as their stores gave them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tokens {
    pub(super) old: Token,
    pub(super) new: Token,
}

impl Part {
    pub(super) fn id(self, whole: ClaimId) -> ClaimId {
        whole.with_tag(self as u8)
    }

    pub(super) fn of(self, whole: &Claim) -> Claim {
        whole.clone().with_id(self.id(whole.id()))
    }

    /// The claim that a stored id belongs to, if the id is that of one of these parts.
    pub(super) fn find(parts: &[Self], stored_id: &str) -> Option<(ClaimId, Self)> {
        let id: ClaimId = stored_id.parse().ok()?;
        let part = parts.iter().find(|&&part| part as u8 == id.tag())?;
        Some((id.with_tag(0), *part))
    }
}

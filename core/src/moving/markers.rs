//! What the markers of two stores say about their move.

use std::sync::Arc;

use futures_util::future::try_join;

use crate::backend::{Carrier, Marker, async_trait};
use crate::{DistLock, Error, Result};

/// How far a move has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MoveStep {
    /// Neither store has the marker, so tokens come from the old store.
    Started,
    /// One store has the marker, and that counts: tokens come from the new store. Either `finish`
    /// was interrupted, or the other store has lost its copy. `finish` writes it again.
    MarkedInOne {
        /// What is added to the new store's tokens.
        token_base: i64,
    },
    /// Both stores have the marker, and tokens come from the new store.
    Finished {
        /// What is added to the new store's tokens.
        token_base: i64,
    },
}

impl MoveStep {
    /// What is added to the new store's tokens, once tokens come from there.
    pub fn token_base(self) -> Option<i64> {
        match self {
            Self::Started => None,
            Self::MarkedInOne { token_base } | Self::Finished { token_base } => Some(token_base),
        }
    }
}

/// Reads the markers of both stores.
pub(super) struct MarkerReader {
    pub(super) old: Arc<dyn DistLock>,
    pub(super) new: Arc<dyn DistLock>,
}

impl MarkerReader {
    /// Fails if either store has the marker of another move, and that rules this one out.
    pub(super) async fn read(&self) -> Result<MoveStep> {
        let (old, new) = try_join(self.old.marker(), self.new.marker()).await?;
        let in_old = match old {
            Some(Marker::MovedAway { token_base }) => Some(token_base),
            Some(from_earlier_move) => {
                from_earlier_move.admit(self.old.token_base())?;
                None
            }
            None => None,
        };
        match (in_old, new) {
            (_, Some(Marker::MovedAway { .. })) => Err(Error::invalid(
                "a finished move has taken these locks away from the new store; use the URL that \
                 it printed, or to move them back, first run `distlock move clear` on that store",
            )),
            (None, None) => Ok(MoveStep::Started),
            (Some(token_base), None) | (None, Some(Marker::MovedHere { token_base })) => {
                Ok(MoveStep::MarkedInOne { token_base })
            }
            (Some(token_base), Some(new)) if token_base == new.token_base() => {
                Ok(MoveStep::Finished { token_base })
            }
            (Some(_), Some(_)) => Err(Error::invalid(
                "the two stores have the markers of different moves; check the URL",
            )),
        }
    }
}

/// Claims that are granted together share one read, which starts after all their grants.
#[async_trait]
impl Carrier for MarkerReader {
    type Request = ();
    type Reply = MoveStep;

    async fn carry(&self, batch: Vec<()>) -> Result<Vec<MoveStep>> {
        Ok(vec![self.read().await?; batch.len()])
    }
}

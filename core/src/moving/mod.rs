//! Moves a running fleet from one store to another, with no moment at which two holders overlap.
//!
//! For a while, clients take each lock in both stores, through [`TwoStores`]. Such a client excludes
//! neighbours that use either store alone. A [`Move`] has the operator's steps, and a [`MoveUrl`]
//! names the two stores.

mod inspect;
mod markers;
mod part;
mod records;
mod steps;
mod two_stores;
mod url;

pub use self::markers::MoveStep;
pub use self::steps::{Move, MoveStatus, clear_marker, token_base_between};
pub use self::two_stores::TwoStores;
pub use self::url::MoveUrl;
pub use crate::backend::{Marker, check_marker};

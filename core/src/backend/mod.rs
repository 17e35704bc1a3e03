//! The [`DistLock`] trait, the types that cross it, and parts that backends share.
//!
//! Only authors of backends need this module.

mod backlog;
mod batcher;
mod claim;
mod dist_lock;
mod doorbells;
mod identity;
mod limits;
mod lookout;
mod progress;
mod queue;
mod redial;
mod reply;
mod request;
mod scope;
mod store_url;

pub use async_trait::async_trait;

pub use self::backlog::{Backlog, Priority};
pub use self::batcher::{Batcher, Carrier};
pub use self::claim::{Claim, ClaimId};
pub use self::dist_lock::DistLock;
pub use self::doorbells::{Doorbell, Doorbells};
pub use self::identity::StoreIdentity;
pub use self::limits::Limits;
pub use self::lookout::{Lookout, Scout};
pub use self::progress::Progress;
pub use self::queue::{Queue, QueuedClaim};
pub use self::redial::Redial;
pub use self::reply::{Acquired, Grant, Page, Place, Released, Renewed, Wake};
pub use self::request::{Release, Renewal};
pub use self::scope::Scope;
pub use self::store_url::{Endpoint, StoreUrl};
pub use crate::mode::holders;

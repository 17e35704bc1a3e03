//! The [`DistLock`] trait, the types that cross it, and parts that backends share.
//!
//! Only authors of backends and of [wrappers](Wrapper) need this module.

mod backlog;
mod batcher;
mod claim;
mod connection;
mod deprecated;
mod dist_lock;
mod forward;
mod identity;
mod lazy;
mod limits;
mod login;
mod marker;
mod poller;
mod progress;
mod queue;
mod reply;
mod request;
mod round_robin;
mod scope;
mod secret_file;
pub mod sql;
mod store_url;
mod tls;
mod waiters;
mod wrapper;

pub use async_trait::async_trait;

pub use self::backlog::{Backlog, Priority};
pub use self::batcher::{Batcher, Carrier};
pub use self::claim::{Claim, ClaimId};
pub use self::connection::{DIAL_TIMEOUT, Dialer, ManagedConnection};
#[allow(deprecated)]
pub use self::deprecated::{Doorbell, Doorbells, Lookout, Redial};
pub use self::dist_lock::DistLock;
pub(crate) use self::dist_lock::NAMES_PER_READ;
pub(crate) use self::forward::forward_to;
pub use self::identity::StoreIdentity;
pub use self::lazy::LazyStore;
pub use self::limits::Limits;
pub use self::login::{Credentials, Login};
pub(crate) use self::marker::within;
pub use self::marker::{Marker, check_marker};
#[doc(hidden)]
#[deprecated = "use QueueReader"]
pub use self::poller::QueueReader as Scout;
pub use self::poller::{Poller, QueueReader};
pub use self::progress::Progress;
pub use self::queue::{Queue, QueuedClaim};
pub use self::reply::{Acquired, Grant, Page, Place, Released, Renewed, Wake};
pub use self::request::{Release, Renewal};
pub use self::round_robin::RoundRobin;
pub use self::scope::Scope;
pub use self::store_url::{Endpoint, StoreUrl, with_option};
pub use self::tls::{Certificates, TlsOptions};
pub use self::waiters::{Waiters, Wakeup};
pub use self::wrapper::{Wrapped, Wrapper};
pub use crate::mode::holders;

//! Exclusive locks in memcached, as an example of a distlock backend.
//!
//! Memcached can forget a held lock, so this is not for production. The README has its limits.

mod connection;
mod reserved;
mod session;
mod store;

pub use reserved::Reserved;
pub use store::MemcachedStore;

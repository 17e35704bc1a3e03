//! Pointers to a store are stores.

use std::sync::Arc;

use super::DistLock;

/// The methods of a [`DistLock`] that passes every call to `$inner`.
///
/// They return the inner store's own futures. `async fn` would allocate a second one for each request.
macro_rules! forward_to {
    (|$this:ident| $inner:expr) => {
        forward_to!(@async $this, $inner, acquire(claim: &'b $crate::backend::Claim)
            -> $crate::backend::Acquired, 'b);
        forward_to!(@async $this, $inner, renew(renewal: &'b $crate::backend::Renewal)
            -> $crate::backend::Renewed, 'b);
        forward_to!(@async $this, $inner, release(release: &'b $crate::backend::Release)
            -> $crate::backend::Released, 'b);
        forward_to!(@async $this, $inner, ping(name: &'b $crate::Name) -> (), 'b);
        forward_to!(@async $this, $inner, inspect(name: &'b $crate::Name) -> $crate::LockStatus, 'b);
        forward_to!(@async $this, $inner, inspect_many(names: &'b [$crate::Name])
            -> Vec<$crate::Result<$crate::LockStatus>>, 'b);
        forward_to!(@async $this, $inner, list(prefix: &'b str, cursor: Option<&'c str>)
            -> $crate::backend::Page, 'b, 'c);
        forward_to!(@async $this, $inner, evict(name: &'b $crate::Name, claim_id: &'c str)
            -> $crate::backend::Released, 'b, 'c);
        forward_to!(@async $this, $inner, warnings() -> Vec<String>);
        forward_to!(@async $this, $inner, marker() -> Option<$crate::backend::Marker>);
        forward_to!(@async $this, $inner, add_marker(marker: $crate::backend::Marker) -> ());
        forward_to!(@async $this, $inner, remove_marker() -> ());
        forward_to!(@sync $this, $inner, limits() -> $crate::Limits);
        forward_to!(@sync $this, $inner, token_base() -> i64);
        forward_to!(@sync $this, $inner, identity() -> Option<$crate::backend::StoreIdentity>);
        forward_to!(@sync $this, $inner, for_watchdog(runtime: &tokio::runtime::Handle)
            -> Option<std::sync::Arc<dyn $crate::DistLock>>);
        forward_to!(@sync $this, $inner, reconnect() -> ());
    };
    (@async $this:ident, $inner:expr, $method:ident($($arg:ident: $type:ty),*) -> $output:ty $(, $life:lifetime)*) => {
        fn $method<'a, $($life,)* 'f>(
            &'a self,
            $($arg: $type),*
        ) -> futures_util::future::BoxFuture<'f, $crate::Result<$output>>
        where
            'a: 'f,
            $($life: 'f,)*
            Self: 'f,
        {
            let $this = self;
            $inner.$method($($arg),*)
        }
    };
    (@sync $this:ident, $inner:expr, $method:ident($($arg:ident: $type:ty),*) -> $output:ty) => {
        fn $method(&self, $($arg: $type),*) -> $output {
            let $this = self;
            $inner.$method($($arg),*)
        }
    };
}

pub(crate) use forward_to;

#[deny(clippy::missing_trait_methods)]
impl<S: DistLock + ?Sized> DistLock for Arc<S> {
    forward_to!(|this| **this);
}

impl<S: DistLock + ?Sized> DistLock for Box<S> {
    forward_to!(|this| **this);
}

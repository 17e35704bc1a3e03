//! A wrapper, which fits any store.

use distlock_core::backend::{Acquired, Claim, Wrapper, async_trait};
use distlock_core::{DistLock, Error, Result};

/// Keeps an application off the names that start with a prefix.
pub struct Reserved(pub &'static str);

#[async_trait]
impl Wrapper for Reserved {
    async fn acquire(&self, inner: &dyn DistLock, claim: &Claim) -> Result<Acquired> {
        if claim.name().starts_with(self.0) {
            let reason = format!("names under {} are reserved", self.0);
            return Err(Error::denied(reason).with_unsent(true));
        }
        inner.acquire(claim).await
    }
}

//! Keeps a case to its own corner of a store that is in use, and remembers what it touched there.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use distlock_core::backend::{
    Acquired, Claim, Page, Release, Released, Renewal, Renewed, StoreUrl, Wrapped, Wrapper,
    async_trait,
};
use distlock_core::{DistLock, LockStatus, Name, Result};
use parking_lot::Mutex;

use crate::subject::{Connect, boxed, with_option};

/// The names that have been asked for, by throwaway namespace.
pub(super) type Touched = Arc<Mutex<HashMap<String, BTreeSet<Name>>>>;

/// An account's rights may cover its own namespace and no other. So given such a `home`, the
/// throwaway namespace of a URL becomes a prefix on names inside it.
pub(super) fn confine(connect: Connect, home: Option<String>, touched: Touched) -> Connect {
    boxed(move |url| {
        let (connect, home, touched) = (connect.clone(), home.clone(), touched.clone());
        async move {
            let namespace = StoreUrl::parse(&url)?
                .scope()
                .namespace()
                .unwrap_or_default()
                .to_owned();
            let (url, prefix) = match home {
                Some(home) => (
                    with_option(&url, "namespace", Some(&home)),
                    format!("{namespace}/"),
                ),
                None => (url, String::new()),
            };
            let confined = Confined {
                namespace,
                prefix,
                touched,
            };
            Ok(Arc::new(Wrapped::new(connect(url).await?, confined)) as _)
        }
    })
}

struct Confined {
    namespace: String,
    prefix: String,
    touched: Touched,
}

impl Confined {
    fn stored(&self, name: &str) -> Result<Name> {
        Name::new(&format!("{}{name}", self.prefix))
    }

    fn renamed(&self, claim: &Claim) -> Result<Claim> {
        Ok(claim.clone().with_name(self.stored(claim.name())?))
    }

    fn shown(&self, mut lock: LockStatus) -> Result<LockStatus> {
        lock.name = Name::new(lock.name.strip_prefix(&self.prefix).unwrap_or(&lock.name))?;
        Ok(lock)
    }
}

#[async_trait]
impl Wrapper for Confined {
    async fn acquire(&self, inner: &dyn DistLock, claim: &Claim) -> Result<Acquired> {
        self.touched
            .lock()
            .entry(self.namespace.clone())
            .or_default()
            .insert(claim.name().clone());
        inner.acquire(&self.renamed(claim)?).await
    }

    async fn renew(&self, inner: &dyn DistLock, renewal: &Renewal) -> Result<Renewed> {
        let claim = self.renamed(&renewal.claim)?;
        inner
            .renew(&Renewal::new(claim, renewal.token, renewal.hold_count))
            .await
    }

    async fn release(&self, inner: &dyn DistLock, release: &Release) -> Result<Released> {
        let claim = self.renamed(&release.claim)?;
        inner.release(&Release::new(claim, release.keep_for)).await
    }

    async fn ping(&self, inner: &dyn DistLock, name: &Name) -> Result<()> {
        inner.ping(&self.stored(name)?).await
    }

    async fn inspect(&self, inner: &dyn DistLock, name: &Name) -> Result<LockStatus> {
        self.shown(inner.inspect(&self.stored(name)?).await?)
    }

    async fn list(&self, inner: &dyn DistLock, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        let page = inner
            .list(&format!("{}{prefix}", self.prefix), cursor)
            .await?;
        let locks = page.locks.into_iter().map(|lock| self.shown(lock));
        Ok(Page::new(locks.collect::<Result<_>>()?, page.next))
    }

    async fn evict(&self, inner: &dyn DistLock, name: &Name, claim_id: &str) -> Result<Released> {
        inner.evict(&self.stored(name)?, claim_id).await
    }
}

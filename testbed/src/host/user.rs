//! The user that a deployment's programs run as.

use std::fmt;

use anyhow::Result;
use nix::unistd::{getgid, getuid};

use crate::product::Product;

#[derive(Clone, Copy)]
pub(super) struct User {
    pub(super) uid: u32,
    pub(super) gid: u32,
}

const NOBODY: User = User {
    uid: 65534,
    gid: 65534,
};

impl User {
    /// Ours, so that we can delete what they write. PostgreSQL and PgBouncer refuse to be root.
    pub(super) fn of(product: Product) -> Self {
        if product.is_postgres() && getuid().is_root() {
            return NOBODY;
        }
        Self {
            uid: getuid().as_raw(),
            gid: getgid().as_raw(),
        }
    }

    /// Makes this user the owner of a file or directory.
    pub(super) fn give(self, path: &str) -> Result<()> {
        Ok(std::os::unix::fs::chown(
            path,
            Some(self.uid),
            Some(self.gid),
        )?)
    }
}

/// As Docker takes it.
impl fmt::Display for User {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.uid, self.gid)
    }
}

//! The user that a deployment's programs run as.

use std::fmt;

use anyhow::Result;
use nix::unistd::{getgid, getuid};

/// Whom a [`Site`](super::Site)'s programs run as. We must be able to delete what they write.
#[derive(Clone, Copy, Debug)]
pub struct User {
    pub(super) uid: u32,
    pub(super) gid: u32,
}

const NOBODY: User = User {
    uid: 65534,
    gid: 65534,
};

impl User {
    /// The user of this process.
    pub fn current() -> Self {
        Self {
            uid: getuid().as_raw(),
            gid: getgid().as_raw(),
        }
    }

    /// The same, but `nobody` in place of root, which many servers refuse to be.
    pub fn unprivileged() -> Self {
        match getuid().is_root() {
            true => NOBODY,
            false => Self::current(),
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

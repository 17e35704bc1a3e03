//! The database file, and the files that SQLite keeps beside it.
//!
//! Clients exclude each other only while they share all three: the database, its log (`-wal`) and
//! the log's index (`-shm`). SQLite finds the last two by name, and never checks them again.

use std::path::{Path, PathBuf};

use distlock_core::{Error, Result};

/// As many as Linux follows.
const MAX_SYMLINKS: usize = 40;

/// Where a database is, past any symbolic links, which SQLite follows too.
pub(crate) struct Paths {
    database: PathBuf,
}

impl Paths {
    pub(crate) fn resolve(path: &Path) -> Self {
        // `canonicalize` alone fails on a link to a file that is yet to be made.
        let mut path = path.to_owned();
        for _ in 0..MAX_SYMLINKS {
            let Ok(target) = path.read_link() else { break };
            path.pop();
            path.push(target);
        }
        Self {
            database: path.canonicalize().unwrap_or(path),
        }
    }

    pub(crate) fn with_suffix(&self, suffix: &str) -> PathBuf {
        let mut path = self.database.clone().into_os_string();
        path.push(suffix);
        path.into()
    }

    /// Fails if the file has another path, beside which its clients would keep another log.
    pub(crate) fn require_one_path(&self) -> Result<()> {
        let path = &self.database;
        let (problem, remedy) = if has_hard_links(path) {
            (
                "has more than one hard link",
                "remove the others, or make them symbolic links",
            )
        } else if is_mount_point(path) {
            ("is mounted on its own", "mount its directory instead")
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!(
            "{path:?} {problem}, so its clients may not share its -wal and -shm files, \
             and would not exclude each other; {remedy}"
        )))
    }
}

#[cfg(unix)]
fn has_hard_links(path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;

    (path.metadata()).is_ok_and(|file| file.is_file() && file.nlink() > 1)
}

#[cfg(not(unix))]
fn has_hard_links(_: &Path) -> bool {
    false
}

/// Device numbers cannot tell: a bind mount can have its directory's, and a file on overlayfs another.
fn is_mount_point(path: &Path) -> bool {
    if !cfg!(target_os = "linux") || !path.is_file() {
        return false;
    }
    let escaped = (path.to_string_lossy().replace('\\', r"\134"))
        .replace(' ', r"\040")
        .replace('\t', r"\011")
        .replace('\n', r"\012");
    let mounts = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    (String::from_utf8_lossy(&mounts).lines())
        .any(|mount| mount.split(' ').nth(4) == Some(&escaped))
}

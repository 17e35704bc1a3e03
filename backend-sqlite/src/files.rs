//! The database file, and the files that SQLite keeps beside it.
//!
//! Clients exclude each other only while they share all three: the database, its log (`-wal`) and
//! the log's index (`-shm`). SQLite finds the last two by name, and never checks them again.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use distlock_core::{Error, Result};
use parking_lot::Mutex;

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

    /// Whether the database is gone, and its index is left.
    pub(crate) fn has_orphaned_index(&self) -> bool {
        matches!(self.database.try_exists(), Ok(false)) && self.with_suffix("-shm").exists()
    }

    /// Fails, naming the file, if this user lacks a right that writing needs. SQLite does not say.
    pub(crate) fn require_rights(&self) -> Result<()> {
        let directory = self.database.parent().unwrap_or(&self.database);
        for file in ["", "-wal", "-shm"].map(|suffix| self.with_suffix(suffix)) {
            let path = if file.exists() { &file } else { directory };
            if let Some(right) = missing_right(path) {
                return Err(Error::denied(format!(
                    "this user lacks {right} permission on {path:?}; users who share locks need a \
                     common group, mode 660 on the files and mode 2770 on their directory"
                )));
            }
        }
        Ok(())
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

/// The files that were at a database's paths at one moment.
#[derive(PartialEq, Eq)]
pub(crate) struct Identity {
    database: Option<FileId>,
    log: Option<FileId>,
    index: Option<FileId>,
}

/// Those of this process's connections.
static IN_USE: Mutex<Vec<Weak<Identity>>> = Mutex::new(Vec::new());

impl Identity {
    /// `given` is the path before it was resolved, so that a link that is moved counts as a change.
    pub(crate) fn read(given: &Path, paths: &Paths) -> Self {
        Self {
            database: file_id(given),
            log: file_id(&paths.with_suffix("-wal")),
            index: file_id(&paths.with_suffix("-shm")),
        }
    }

    /// Counts these files as in use until the result is dropped.
    pub(crate) fn register(self) -> Arc<Self> {
        let identity = Arc::new(self);
        let mut in_use = IN_USE.lock();
        in_use.retain(|other| other.strong_count() > 0);
        in_use.push(Arc::downgrade(&identity));
        identity
    }

    /// Whether the same database now has another log or index, which another client must have made.
    pub(crate) fn has_other_log(&self, paths: &Paths) -> bool {
        let now = Self::read(&paths.database, paths);
        let replaced = |old, new: Option<FileId>| new.is_some() && new != old;
        now.database == self.database
            && (replaced(self.log, now.log) || replaced(self.index, now.index))
    }

    /// Whether this process uses some of these files together with others that are gone. A new
    /// connection would inherit the old index, because SQLite maps one per process and database.
    pub(crate) fn overlaps_stale_connection(&self) -> bool {
        let in_use = IN_USE.lock();
        let mut mapped = (in_use.iter().filter_map(Weak::upgrade)).filter(|it| it.index.is_some());
        mapped.any(|it| *it != *self && (it.database == self.database || it.index == self.index))
    }
}

/// A device and an inode.
type FileId = (u64, u64);

#[cfg(unix)]
fn file_id(path: &Path) -> Option<FileId> {
    use std::os::unix::fs::MetadataExt;

    let file = path.metadata().ok()?;
    Some((file.dev(), file.ino()))
}

/// Elsewhere, an open file cannot be deleted.
#[cfg(not(unix))]
fn file_id(_: &Path) -> Option<FileId> {
    None
}

/// Asks without opening the file, because closing it would drop this process's locks on it.
#[cfg(unix)]
fn missing_right(path: &Path) -> Option<&'static str> {
    use nix::errno::Errno;
    use nix::fcntl::{AT_FDCWD, AtFlags};
    use nix::unistd::{AccessFlags, faccessat};

    let lacks = |right| faccessat(AT_FDCWD, path, right, AtFlags::AT_EACCESS) == Err(Errno::EACCES);
    let (right, name) = if path.is_dir() {
        (AccessFlags::X_OK, "search")
    } else {
        (AccessFlags::R_OK, "read")
    };
    (lacks(right).then_some(name)).or_else(|| lacks(AccessFlags::W_OK).then_some("write"))
}

#[cfg(not(unix))]
fn missing_right(_: &Path) -> Option<&'static str> {
    None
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

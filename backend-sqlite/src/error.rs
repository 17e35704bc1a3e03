//! The driver's errors as distlock's.

use std::io;
use std::path::Path;

use distlock_core::{Error, ErrorKind};

use crate::files::Paths;

// Primary result codes, from https://sqlite.org/rescode.html.
const PERM: i32 = 3;
const BUSY: i32 = 5;
const READONLY: i32 = 8;
const CANTOPEN: i32 = 14;
const PROTOCOL: i32 = 15;
const AUTH: i32 = 23;
const NOTADB: i32 = 26;

/// Why a step on the file failed.
#[derive(Debug)]
pub(crate) enum Failure {
    Driver(sqlx::Error),
    Refused(Error),
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        Self::Driver(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl Failure {
    /// Whether another connection was in the way.
    pub(crate) fn is_busy(&self) -> bool {
        matches!(self, Self::Driver(error) if matches!(code(error), Some(BUSY | PROTOCOL)))
    }

    pub(crate) fn at(self, path: &Path) -> Error {
        let error = match self {
            Self::Driver(error) => error,
            Self::Refused(error) => return error,
        };
        if matches!(code(&error), Some(PERM | READONLY | CANTOPEN))
            && let Err(denied) = Paths::resolve(path).require_rights()
        {
            return denied;
        }
        let (kind, problem) = match code(&error) {
            Some(BUSY) => (ErrorKind::Unavailable, "another process keeps writing to"),
            Some(PERM | READONLY | AUTH) => (ErrorKind::Denied, "cannot write to"),
            Some(CANTOPEN) => (ErrorKind::Unavailable, "cannot open"),
            Some(NOTADB) => (ErrorKind::Invalid, "there is no SQLite database in"),
            _ => (ErrorKind::Unavailable, "SQLite failed on"),
        };
        Error::new(kind, format!("{problem} {path:?}")).with_source(error)
    }
}

pub(crate) fn from_io(error: io::Error, path: &Path) -> Error {
    let kind = match error.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => ErrorKind::Denied,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("cannot use the path {path:?}")).with_source(error)
}

fn code(error: &sqlx::Error) -> Option<i32> {
    let extended: i32 = error.as_database_error()?.code()?.parse().ok()?;
    Some(extended & 0xff)
}

//! A file that a URL names, which is read again at each login.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use crate::{Error, Result};

/// Several times a system's whole bundle of certificates.
const MAX_BYTES: u64 = 4 << 20;

/// It prints as `option="path"`.
#[derive(Clone, Debug)]
pub(super) struct SecretFile {
    option: &'static str,
    path: PathBuf,
}

impl SecretFile {
    pub(super) fn new(option: &'static str, path: &Path) -> Result<Self> {
        // The program may change its directory before the next login.
        let path = std::path::absolute(path)
            .map_err(|why| Error::invalid(format!("bad value for the option {option}: {why}")))?;
        Ok(Self { option, path })
    }

    pub(super) fn option(&self) -> &'static str {
        self.option
    }

    /// The text, or a message that quotes none of it.
    pub(super) fn read(&self) -> Result<String, String> {
        let unreadable = |why| format!("cannot read {self}: {why}");
        let metadata = fs::metadata(&self.path).map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(format!(
                "{self} must be a regular file, since it is read again at each login"
            ));
        }
        if metadata.len() > MAX_BYTES {
            return Err(format!("{self} is larger than 4 MiB"));
        }
        let bytes = fs::read(&self.path).map_err(unreadable)?;
        match encoding_rs::UTF_8.decode(&bytes) {
            (text, _, false) => Ok(text.into_owned()),
            (_, _, true) => Err(format!("{self} is not text; save it as UTF-8")),
        }
    }
}

impl fmt::Display for SecretFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={:?}", self.option, self.path)
    }
}

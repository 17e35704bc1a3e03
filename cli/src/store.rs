//! Which store to use.

use std::env::{self, VarError};
use std::path::Path;

use directories::ProjectDirs;
use distlock::backend::StoreUrl;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::args::StoreArgs;
use crate::exit::{Failure, USAGE};
use crate::text::say;

pub(crate) const URL_VARIABLE: &str = "DISTLOCK_URL";

impl StoreArgs {
    pub(crate) fn url(&self) -> Result<String, Failure> {
        let url = match (&self.url, self.local, env::var(URL_VARIABLE)) {
            (Some(_), true, _) => {
                return Err(Failure::new(USAGE, "give --url or --local, not both"));
            }
            (Some(url), false, _) => url.clone(),
            (None, true, _) => local_url()?,
            (None, false, Ok(url)) if !url.is_empty() => url,
            (None, false, Err(VarError::NotUnicode(_))) => {
                return Err(Failure::new(USAGE, format!("{URL_VARIABLE} is not UTF-8")));
            }
            (None, false, _) => {
                say(&format!(
                    "{URL_VARIABLE} is not set, so this locks on this host only; pass --local if that is meant"
                ));
                local_url()?
            }
        };
        let parsed = StoreUrl::parse(&url)?;
        match (parsed.scheme(), parsed.location()) {
            ("memory", _) => Err(Failure::new(
                USAGE,
                "memory:// locks nothing between processes; try --local",
            )),
            // Left as they are, for the backend to refuse.
            ("sqlite", "" | ":memory:") => Ok(url),
            ("sqlite", path) if path.starts_with(['~', '$']) => Ok(url),
            // The job inherits the URL, and may change its directory.
            ("sqlite", path) if !path.starts_with('/') => {
                let here = escaped(&env::current_dir()?)?;
                Ok(url.replacen("://", &format!("://{here}/"), 1))
            }
            _ => Ok(url),
        }
    }
}

fn local_url() -> Result<String, Failure> {
    let folders = ProjectDirs::from("", "", "distlock").ok_or_else(|| {
        Failure::new(USAGE, "there is no data directory; set HOME, or pass --url")
    })?;
    let folder = escaped(folders.data_local_dir())?;
    Ok(format!("sqlite://{folder}/locks.db"))
}

fn escaped(folder: &Path) -> Result<String, Failure> {
    const MEANT_BY_URLS: &AsciiSet = &CONTROLS.add(b'%').add(b'?').add(b'#');
    match folder.to_str() {
        Some(path) => Ok(utf8_percent_encode(path, MEANT_BY_URLS).to_string()),
        None => Err(Failure::new(
            USAGE,
            format!("{folder:?} is not UTF-8; pass --url with another, absolute path"),
        )),
    }
}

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
            // As from a secret that is not set. Other hosts may have the real URL.
            (None, false, Ok(url)) if url.is_empty() => {
                return Err(Failure::new(
                    USAGE,
                    format!(
                        "{URL_VARIABLE} is empty; set it to the store's URL, or pass --local to lock on this host only"
                    ),
                ));
            }
            (None, false, Ok(url)) => url,
            (None, false, Err(VarError::NotUnicode(_))) => {
                return Err(Failure::new(USAGE, format!("{URL_VARIABLE} is not UTF-8")));
            }
            (None, false, Err(VarError::NotPresent)) => {
                say(&format!(
                    "{URL_VARIABLE} is not set, so this locks on this host only; pass --local if that is meant"
                ));
                local_url()?
            }
        };
        for_other_processes(url)
    }
}

/// The URL as a job or another host must be given it.
pub(crate) fn for_other_processes(url: String) -> Result<String, Failure> {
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

fn local_url() -> Result<String, Failure> {
    let folders = ProjectDirs::from("", "", "distlock").ok_or_else(|| {
        Failure::new(USAGE, "there is no data directory; set HOME, or pass --url")
    })?;
    let folder = folders.data_local_dir();
    let url = format!("sqlite://{}/locks.db", escaped(folder)?);
    if is_moved_by_xdg(folder) {
        say(&format!(
            "XDG_DATA_HOME moves the file of local locks, so commands without that variable, as in \
             cron, take different locks; to share one file, run every command with --url {url}"
        ));
    }
    Ok(url)
}

fn is_moved_by_xdg(folder: &Path) -> bool {
    let usual = env::home_dir().map(|home| home.join(".local/share/distlock"));
    env::var_os("XDG_DATA_HOME").is_some_and(|data| folder == Path::new(&data).join("distlock"))
        && usual.is_none_or(|usual| usual != folder)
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

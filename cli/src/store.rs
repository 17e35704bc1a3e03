//! Which store to use.

use std::env::{self, VarError};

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
        if StoreUrl::parse(&url)?.scheme() == "memory" {
            return Err(Failure::new(
                USAGE,
                "memory:// locks nothing between processes; try --local",
            ));
        }
        Ok(url)
    }
}

fn local_url() -> Result<String, Failure> {
    const MEANT_BY_URLS: &AsciiSet = &CONTROLS.add(b'%').add(b'?').add(b'#');
    let file = ProjectDirs::from("", "", "distlock")
        .map(|folders| folders.data_local_dir().join("locks.db"));
    match file.as_deref().and_then(|file| file.to_str()) {
        Some(path) => Ok(format!(
            "sqlite://{}",
            utf8_percent_encode(path, MEANT_BY_URLS)
        )),
        None => Err(Failure::new(
            USAGE,
            "there is no usable data directory; set HOME, or pass --url",
        )),
    }
}

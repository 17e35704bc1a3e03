//! `sqlite://PATH` and its options.

use distlock_core::backend::StoreUrl;
use distlock_core::{Error, Result};
use sqlx::sqlite::SqliteConnectOptions;

/// The options that the driver knows.
const OPTIONS: &[&str] = &["mode", "cache", "immutable", "vfs"];

pub(crate) fn from_url(url: &StoreUrl) -> Result<SqliteConnectOptions> {
    if url.scheme() != "sqlite" {
        return Err(Error::invalid(format!(
            "SQLite's scheme is sqlite://, not {}://",
            url.scheme()
        )));
    }
    url.allow_options(OPTIONS)?;
    if url.location().is_empty() {
        return Err(Error::invalid(
            "the URL lacks a path, as in sqlite://locks.db or sqlite:///var/lib/app/locks.db",
        ));
    }
    if url.fragment().is_some() {
        return Err(Error::invalid("in a path, write # as %23"));
    }
    if url.location() == ":memory:" {
        return Err(Error::invalid(
            "sqlite:// needs a file; for locks within one process, use memory://",
        ));
    }
    if url.location().starts_with(['~', '$']) {
        return Err(Error::invalid(
            "~ and variables are not expanded in a URL, so each working directory would have its \
             own locks; write the whole path, as in sqlite:///home/me/locks.db, or put ./ before a \
             name that does start so",
        ));
    }
    let create = match url.option::<String>("mode")?.as_deref() {
        None | Some("rwc") => true,
        Some("rw") => false,
        Some(other) => {
            return Err(Error::invalid(format!(
                "locks are written to a file, so mode is rwc or rw, not {other:?}"
            )));
        }
    };
    if !matches!(
        url.option::<String>("immutable")?.as_deref(),
        None | Some("false" | "0")
    ) {
        return Err(Error::invalid("a file of locks cannot be immutable"));
    }
    let options: SqliteConnectOptions = format!("sqlite://{}", url.location())
        .parse()
        .map_err(|why| Error::invalid("the path is not UTF-8").with_source(why))?;
    let options = options.create_if_missing(create);
    if create {
        create_directory_of(&options)?;
    }
    Ok(match url.option::<String>("vfs")? {
        Some(vfs) => options.vfs(vfs),
        None => options,
    })
}

fn create_directory_of(options: &SqliteConnectOptions) -> Result<()> {
    let Some(directory) = options.get_filename().parent() else {
        return Ok(());
    };
    std::fs::create_dir_all(directory).map_err(|why| crate::error::from_io(why, directory))
}

//! The URL for two stores at once.

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::backend::{StoreUrl, with_option};
use crate::{Error, Result};

const NAMESPACE: &str = "namespace";

/// No more than a value needs, so that people can still read the two URLs.
const ESCAPED: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'#')
    .add(b'%')
    .add(b'&')
    .add(b'\'')
    .add(b'+')
    .add(b'?');

/// The URL for two stores at once: `move://?old=URL&new=URL`, with each URL percent-encoded.
///
/// A `namespace=` beside those two is the namespace in both stores. `Debug` shows neither URL, as
/// they may hold passwords.
#[derive(Clone)]
pub struct MoveUrl {
    old: String,
    new: String,
}

impl MoveUrl {
    /// The scheme of such a URL.
    pub const SCHEME: &str = "move";

    /// Pairs the URLs of two single stores.
    pub fn new(old: &str, new: &str) -> Result<Self> {
        let (old, new) = (old.trim().to_owned(), new.trim().to_owned());
        let url = Self { old, new };
        url.stores().map(|_| url)
    }

    /// Takes the URL for both apart.
    pub fn from_url(url: &StoreUrl) -> Result<Self> {
        if url.scheme() != Self::SCHEME {
            return Err(Error::invalid(
                "this step needs the URL for both stores, which `distlock move start` prints",
            ));
        }
        if url.has_callback() {
            return Err(Error::unsupported(
                "one callback would give each store the other's password; use password_file, or \
                 open each store with its own callback and pair them with TwoStores::open",
            ));
        }
        if url.scope().token_base() != 0 {
            return Err(Error::unsupported(
                "the URL for both stores has no token_base of its own; the old store's URL keeps \
                 its base, and `distlock move finish` works out the new one's",
            ));
        }
        // The options of a URL that was pasted in unencoded would be read as the outer URL's.
        let is_encoded = !url.query().contains('?') && url.fragment().is_none();
        let (true, "", Some(old), Some(new)) = (
            is_encoded,
            url.location(),
            url.option::<String>("old")?,
            url.option::<String>("new")?,
        ) else {
            return Err(Error::invalid(
                "a move:// URL has the options old= and new=, each a percent-encoded URL; use the \
                 one that `distlock move start` prints, and quote it in a shell",
            ));
        };
        url.allow_options(&["old", "new"])?;
        let Some(shared) = url.scope().namespace() else {
            return Self::new(&old, &new);
        };
        if namespace(&old).or(namespace(&new)).is_some() {
            return Err(Error::invalid(
                "the two stores have namespaces of their own, so the URL for both cannot have one; \
                 run `distlock check` on each store's URL",
            ));
        }
        let [old, new] = [old, new].map(|store| with_option(&store, NAMESPACE, Some(shared)));
        Self::new(&old, &new)
    }

    /// The URLs of the old store and of the new.
    pub fn stores(&self) -> Result<[StoreUrl; 2]> {
        let parse = |text, which| {
            let url = StoreUrl::parse(text).map_err(|error| error.with_server(which))?;
            match url.scheme() {
                Self::SCHEME => Err(Error::invalid(
                    "it names two stores already; finish that move before you start another",
                )
                .with_server(which)),
                _ => Ok(url),
            }
        };
        Ok([
            parse(&self.old, "the old URL")?,
            parse(&self.new, "the new URL")?,
        ])
    }

    /// The URL for both stores, with their passwords.
    pub fn expose(&self) -> String {
        let shared = namespace(&self.old).filter(|it| Some(it) == namespace(&self.new).as_ref());
        let [old, new] = [&self.old, &self.new].map(|url| match shared {
            Some(_) => with_option(url, NAMESPACE, None),
            None => url.clone(),
        });
        let [old, new] = [&old, &new].map(|url| utf8_percent_encode(url, ESCAPED));
        let both = format!("{}://?old={old}&new={new}", Self::SCHEME);
        with_option(&both, NAMESPACE, shared.as_deref())
    }

    /// The URL of the new store alone, with its password and this token base.
    pub fn expose_new(&self, token_base: i64) -> String {
        with_option(&self.new, "token_base", Some(&token_base.to_string()))
    }
}

fn namespace(url: &str) -> Option<String> {
    let url = StoreUrl::parse(url).ok()?;
    url.scope().namespace().map(str::to_owned)
}

impl fmt::Debug for MoveUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MoveUrl").finish_non_exhaustive()
    }
}

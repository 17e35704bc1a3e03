//! URLs, read the same way for every store.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use url::{Url, form_urlencoded};

use super::login::Callback;
use super::{Credentials, Login, Scope};
use crate::{Error, Result};

const NAMESPACE: &str = "namespace";
const TOKEN_BASE: &str = "token_base";

/// A store's URL: `scheme://[user[:password]@]host[:port][,host[:port]...][/path][?option=value...]`.
///
/// Neither its errors nor its `Debug` repeat anything that could be a password.
#[derive(Clone)]
pub struct StoreUrl {
    scheme: String,
    location: String,
    /// As typed, since decoding hides whether a comma was written as `%2C`.
    query: String,
    fragment: Option<String>,
    options: Vec<(String, String)>,
    scope: Scope,
    callback: Option<Callback>,
}

impl StoreUrl {
    /// Splits a URL, and checks the options that every store has.
    pub fn parse(text: &str) -> Result<Self> {
        let (scheme, rest) = text
            .trim()
            .split_once("://")
            .filter(|(scheme, _)| is_word(scheme))
            .ok_or_else(|| no_scheme(text.trim()))?;
        let (rest, fragment) = rest
            .split_once('#')
            .map_or((rest, None), |(rest, fragment)| (rest, Some(fragment)));
        let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut url = Self {
            scheme: scheme.to_ascii_lowercase(),
            location: location.to_owned(),
            query: query.to_owned(),
            fragment: fragment.map(str::to_owned),
            options: form_urlencoded::parse(query.as_bytes())
                .into_owned()
                .collect(),
            scope: Scope::default(),
            callback: None,
        };
        // Anything else is likely the rest of a password, cut at a `?` or `#`.
        let mut words = url
            .options
            .iter()
            .map(|(key, _)| key.as_str())
            .chain(fragment);
        if !words.all(is_word) {
            return Err(stray_separator());
        }
        if let Some(namespace) = url.option::<String>(NAMESPACE)? {
            url.scope = url.scope.with_namespace(&namespace)?;
        }
        if let Some(token_base) = url.option(TOKEN_BASE)? {
            url.scope = url.scope.with_token_base(token_base)?;
        }
        url.options
            .retain(|(key, _)| key != NAMESPACE && key != TOKEN_BASE);
        Ok(url)
    }

    /// Has the store call `callback` at each login, in place of a password in the URL.
    ///
    /// `distlock::connect_with_credentials` has the details.
    #[must_use]
    pub fn with_credentials<F, E>(
        mut self,
        callback: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        self.callback = Some(Callback::new(callback));
        self
    }

    /// The user before the hosts, with the password from there, from
    /// [`password_file`](Login::PASSWORD_FILE) or from the [callback](Self::with_credentials).
    ///
    /// Fails if several of those are given, or the file cannot be read.
    pub fn login(&self) -> Result<Login> {
        let first = &self.endpoints()?[0];
        self.login_as(first.user(), first.password())
    }

    /// Like [`login`](Self::login), for a URL that has its user and password somewhere else.
    pub fn login_as(&self, user: Option<String>, password: Option<String>) -> Result<Login> {
        let mut login = Login::fixed(user, password);
        if let Some(path) = self.option::<PathBuf>(Login::PASSWORD_FILE)? {
            login = login.with_password_file(Login::PASSWORD_FILE, &path)?;
        }
        match self.callback.clone() {
            Some(callback) => login.with_callback(callback),
            None => Ok(login),
        }
    }

    /// The scheme, in lower case.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// What stands between `://` and the options, as typed. It may hold a password.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// What follows `#`, for drivers that give it a meaning.
    pub fn fragment(&self) -> Option<&str> {
        self.fragment.as_deref()
    }

    /// What follows `?`, as typed.
    pub(crate) fn query(&self) -> &str {
        &self.query
    }

    pub(crate) fn has_callback(&self) -> bool {
        self.callback.is_some()
    }

    /// The namespace and the token base.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// The store's own options, decoded.
    pub fn options(&self) -> impl Iterator<Item = (&str, &str)> {
        self.options
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// Fails, and lists the known options, if the URL has any other.
    pub fn allow_options(&self, known: &[&str]) -> Result<()> {
        let Some((unknown, _)) = self.options().find(|(key, _)| !known.contains(key)) else {
            return Ok(());
        };
        let mut from_unknown = self.options().skip_while(|(key, _)| *key != unknown);
        if from_unknown.any(|(_, value)| value.contains('@')) {
            // The unknown option may be part of a password, so it is not repeated.
            return Err(stray_separator());
        }
        let known = [&[NAMESPACE, TOKEN_BASE], known].concat().join(", ");
        Err(Error::invalid(format!(
            "{}:// has no option {unknown:?}; its options are {known}",
            self.scheme
        )))
    }

    /// One option's value, if it is given.
    pub fn option<T: FromStr<Err: fmt::Display>>(&self, key: &str) -> Result<Option<T>> {
        let mut values = self
            .options()
            .filter(|(given, _)| *given == key)
            .map(|(_, value)| value);
        let Some(value) = values.next() else {
            return Ok(None);
        };
        if values.any(|other| other != value) {
            return Err(Error::invalid(format!(
                "the option {key} is given twice, with different values"
            )));
        }
        value
            .parse()
            .map(Some)
            .map_err(|why| Error::invalid(format!("bad value for the option {key}: {why}")))
    }

    /// The servers named, at least one, each with the URL's login and path.
    ///
    /// Fails if hosts seem to be listed anywhere else, as in `a/app,b/app`, which would name one
    /// host and another lock. So a comma in the path must be written as `%2C`.
    pub fn endpoints(&self) -> Result<Vec<Endpoint>> {
        let (authority, path) = self
            .location
            .split_at(self.location.find('/').unwrap_or(self.location.len()));
        if path.contains('@') {
            return Err(stray_separator());
        }
        let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let repeats_login = login
            .split_once('@')
            .is_some_and(|(first, rest)| rest.ends_with(&format!(",{first}@")));
        if repeats_login
            || self.location.contains("://")
            || path.contains(',')
            || lists_an_address(path)
            || self.query.split('&').any(lists_an_address)
        {
            return Err(Error::invalid(format!(
                "the URL seems to list hosts in the wrong place; list them together and give the \
                 rest once, as in {}://host1,host2/path?option=value; inside a path or a value, \
                 write a comma as %2C, a semicolon as %3B and a space as %20",
                self.scheme
            )));
        }
        hosts
            .split(',')
            .map(|host| Endpoint::parse(&format!("{}://{login}{}{path}", self.scheme, host.trim())))
            .collect()
    }
}

/// The URL with one option set to `value`, or removed. The rest stays as it was typed.
pub fn with_option(url: &str, key: &str, value: Option<&str>) -> String {
    let (url, fragment) = url.split_at(url.find('#').unwrap_or(url.len()));
    let (location, query) = url.split_once('?').unwrap_or((url, ""));
    let is_other = |pair: &&str| form_urlencoded::parse(pair.as_bytes()).any(|(it, _)| it != key);
    let others = Vec::from_iter(query.split('&').filter(is_other)).join("&");
    let query = form_urlencoded::Serializer::for_suffix(others, 0)
        .extend_pairs(value.map(|value| (key, value)))
        .finish();
    let separator = if query.is_empty() { "" } else { "?" };
    format!("{location}{separator}{query}{fragment}")
}

impl FromStr for StoreUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text)
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreUrl")
            .field("scheme", &self.scheme)
            .field("scope", &self.scope)
            .finish_non_exhaustive()
    }
}

/// One server of a [`StoreUrl`].
#[derive(Clone)]
pub struct Endpoint(Url);

impl Endpoint {
    fn parse(text: &str) -> Result<Self> {
        let url = Url::parse(text)
            .map_err(|why| Error::invalid(format!("bad address in the URL: {why}")))?;
        if url.host_str().is_none_or(str::is_empty) {
            return Err(Error::invalid("the URL lacks a host"));
        }
        Ok(Self(url))
    }

    /// The host's name or address. An IPv6 address is in brackets.
    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default()
    }

    /// The port, if one is given.
    pub fn port(&self) -> Option<u16> {
        self.0.port()
    }

    /// The user, decoded, if one is given.
    pub fn user(&self) -> Option<String> {
        Some(self.0.username())
            .filter(|user| !user.is_empty())
            .map(decode)
    }

    /// The password, decoded, if one is given.
    pub fn password(&self) -> Option<String> {
        self.0.password().map(decode)
    }

    /// The path, decoded, without slashes at either end.
    pub fn path(&self) -> String {
        decode(self.0.path().trim_matches('/'))
    }

    /// The URL of this server alone, with the password and without options, for a driver to parse.
    pub fn expose_url(&self) -> &str {
        self.0.as_str()
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("host", &self.host())
            .field("port", &self.port())
            .finish_non_exhaustive()
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn is_word(text: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c))
}

/// Whether a list's separator is followed by what has a port, a scheme or options of its own.
fn lists_an_address(text: &str) -> bool {
    text.split([',', ';', ' ']).skip(1).any(|item| {
        let mut after_colons = item.split(':').skip(1);
        after_colons.any(|rest| rest.starts_with(|c: char| c.is_ascii_digit() || c == '/'))
            || item.contains('?')
    })
}

fn no_scheme(text: &str) -> Error {
    Error::invalid(if text.starts_with(['"', '\'', '`', '“', '‘']) {
        "the URL is in quotes; remove them from the value: \
         some readers of settings, such as docker's --env-file, keep them"
    } else if text.to_ascii_lowercase().starts_with("jdbc:") {
        "this is a JDBC URL; remove jdbc: and the Java driver's options, and put any login before \
         the host, as in mysql://user:password@host/database"
    } else {
        "a store's URL starts with a scheme, as in redis://localhost"
    })
}

fn stray_separator() -> Error {
    Error::invalid(
        "the URL is malformed; in a password or a path, write / as %2F, ? as %3F, # as %23 and @ as %40",
    )
}

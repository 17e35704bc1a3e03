//! `postgres://` and `postgresql://` URLs, and their options.

use distlock_core::backend::{Login, StoreUrl, TlsOptions};
use distlock_core::{Error, Result};
use percent_encoding::percent_decode_str;
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use url::Url;

use crate::error::TLS;
use crate::layout::Schema;

const OPTIONS: &[&str] = &[
    "schema",
    Login::PASSWORD_FILE,
    "host",
    "port",
    "user",
    "password",
    "dbname",
    "application_name",
    "options",
    "target_session_attrs",
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "tls_server_name",
    "channel_binding",
    "gssencmode",
    // Hosts put these in their URLs. They are not about safety, and change nothing here.
    "connect_timeout",
    "pgbouncer",
];

/// Options of libpq that only some values of can be honoured: those values, and the remedy.
const LIMITED: [(&str, &[&str], &str); 3] = [
    (
        "target_session_attrs",
        &["read-write", "primary", "any"],
        "locks need the primary; use read-write",
    ),
    (
        "channel_binding",
        &["prefer", "disable"],
        "the driver has no channel binding; remove the option and set sslmode=verify-full, which \
         also keeps another server from posing as this one",
    ),
    (
        "gssencmode",
        &["prefer", "disable"],
        "the driver has no GSSAPI; remove the option and set sslmode=verify-full",
    ),
];

/// It has no `Debug`, because the driver's would show the password.
#[derive(Clone)]
pub(crate) struct Options {
    /// The driver's options for each server. There is at least one.
    pub(crate) servers: Vec<PgConnectOptions>,
    pub(crate) tls: Option<TlsOptions>,
    pub(crate) login: Login,
    pub(crate) schema: Schema,
}

impl Options {
    pub(crate) fn from_url(url: &StoreUrl) -> Result<Self> {
        if !matches!(url.scheme(), "postgres" | "postgresql") {
            return Err(Error::invalid(format!(
                "PostgreSQL's schemes are postgres:// and postgresql://, not {}://",
                url.scheme()
            )));
        }
        url.allow_options(OPTIONS)?;
        let option = |name| url.option::<String>(name);
        for (name, allowed, remedy) in LIMITED {
            if let Some(value) = option(name)?.filter(|it| !allowed.contains(&it.as_str())) {
                let value = value.escape_debug();
                return Err(Error::invalid(format!(
                    "{name}={value} is refused: {remedy}"
                )));
            }
        }
        let (settings, first_in_path) = split_search_path(&option("options")?.unwrap_or_default());
        let schema = match (option("schema")?, first_in_path) {
            (Some(one), Some(other)) if one != other => {
                return Err(Error::invalid(
                    "schema and search_path differ; keep one of them",
                ));
            }
            (one, other) => Schema::new(one.or(other).as_deref().unwrap_or("public"))?,
        };

        let mut files = TLS.files;
        if option("sslrootcert")?.as_deref() == Some("system") {
            // No option has this name, so no file is read.
            files[0] = "";
        }
        let tls = TlsOptions::with_file_options(url, files)?;
        let mut driver = driver_options(&settings)?;
        let mode = url.option("sslmode")?.unwrap_or(driver.get_ssl_mode());
        let verifies = option("sslrootcert")?.is_some() || tls.server_name().is_some();
        driver = driver.ssl_mode(ssl_mode(mode, verifies, option("sslcert")?.is_some())?);
        if let Some(name) = option("application_name")? {
            driver = driver.application_name(&name);
        }

        let location = Location::from_url(url)?;
        if let Some(database) = option("dbname")?.or(location.database) {
            driver = driver.database(&database);
        }
        let user = option("user")?.or(location.user);
        let password = option("password")?.or(location.password);
        if url.location().contains("%00") || url.options().any(|(_, it)| it.contains('\0')) {
            // It would end one start-up parameter and begin another.
            return Err(Error::invalid("the URL has %00 in it; remove that"));
        }
        Ok(Self {
            servers: servers(url, &driver, location.hosts)?,
            tls: Some(tls),
            login: url.login_as(user, password)?,
            schema,
        })
    }
}

/// What stands before the options. Unlike other stores' URLs, it may lack a host.
struct Location {
    hosts: Vec<(String, Option<u16>)>,
    user: Option<String>,
    password: Option<String>,
    database: Option<String>,
}

impl Location {
    fn from_url(url: &StoreUrl) -> Result<Self> {
        let location = url.location();
        let (authority, path) = location.split_at(location.find('/').unwrap_or(location.len()));
        let has_host = !authority.is_empty() && !authority.ends_with('@');
        let endpoints = match has_host {
            true => url.endpoints()?,
            false => StoreUrl::parse(&format!("postgres://{authority}none{path}"))?.endpoints()?,
        };
        let hosts = endpoints.iter().filter(|_| has_host).map(|endpoint| {
            let host = percent_decode_str(endpoint.host()).decode_utf8_lossy();
            (host.into_owned(), endpoint.port())
        });
        Ok(Self {
            hosts: hosts.collect(),
            user: endpoints[0].user(),
            password: endpoints[0].password(),
            database: Some(endpoints[0].path()).filter(|path| !path.is_empty()),
        })
    }
}

/// As in libpq, `host` and `port` replace what stands before the path, and may be lists.
fn servers(
    url: &StoreUrl,
    driver: &PgConnectOptions,
    listed: Vec<(String, Option<u16>)>,
) -> Result<Vec<PgConnectOptions>> {
    let (mut hosts, mut ports): (Vec<_>, Vec<_>) = listed.into_iter().unzip();
    if let Some(list) = url.option::<String>("host")? {
        hosts = list.split(',').map(str::to_owned).collect();
    }
    if let Some(list) = url.option::<String>("port")? {
        let parsed: Result<_, _> = list.split(',').map(|port| port.parse().map(Some)).collect();
        ports = parsed
            .map_err(|why| Error::invalid(format!("bad value for the option port: {why}")))?;
    }
    if hosts.is_empty() {
        hosts.push(driver.get_host().to_owned());
    }
    if ports.len() <= 1 {
        ports = vec![ports.pop().flatten(); hosts.len()];
    }
    if ports.len() != hosts.len() || hosts.iter().any(String::is_empty) {
        return Err(Error::invalid(
            "name each host, and give one port for all or one for each",
        ));
    }
    let server = |(host, port): (&String, Option<u16>)| {
        (driver.clone().host(host)).port(port.unwrap_or(driver.get_port()))
    };
    Ok(hosts.iter().zip(ports).map(server).collect())
}

/// The driver takes `options` as they stand only from a URL.
fn driver_options(settings: &str) -> Result<PgConnectOptions> {
    if settings.is_empty() {
        return Ok(PgConnectOptions::new_without_pgpass());
    }
    // Without a password it would take the local server's from `.pgpass`, for any host.
    let password = std::env::var("PGPASSWORD").unwrap_or_default();
    let url = Url::parse_with_params(
        "postgres://",
        [("options", settings), ("password", &password)],
    )
    .map_err(|why| Error::invalid(format!("bad value for the option options: {why}")))?;
    PgConnectOptions::from_url(&url)
        .map_err(|why| Error::invalid("the driver refuses the URL").with_source(why))
}

/// Takes `search_path` out of `options`, because a pooler would refuse or drop it. Returns the
/// other settings, and the path's first schema.
fn split_search_path(options: &str) -> (String, Option<String>) {
    let mut is_escaped = false;
    let ends_word = |c: char| {
        let ends = c.is_ascii_whitespace() && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        ends
    };
    let (mut others, mut schema) = (Vec::new(), None);
    for word in options.split(ends_word).filter(|word| !word.is_empty()) {
        let setting = (word.strip_prefix("-c").or(word.strip_prefix("--"))).unwrap_or(word);
        match setting.split_once('=') {
            Some((name, path)) if name.replace('-', "_").eq_ignore_ascii_case("search_path") => {
                others.pop_if(|flag| *flag == "-c");
                schema = Some(first_schema(&path.replace("\\ ", " ")));
            }
            _ => others.push(word),
        }
    }
    (others.join(" "), schema)
}

fn first_schema(path: &str) -> String {
    let mut is_quoted = false;
    let ends_name = |c| {
        is_quoted ^= c == '"';
        c == ',' && !is_quoted
    };
    let first = path.split(ends_name).next().unwrap_or_default().trim();
    match first.strip_prefix('"').and_then(|it| it.strip_suffix('"')) {
        Some(quoted) => quoted.replace("\"\"", "\""),
        None => first.to_ascii_lowercase(),
    }
}

/// The driver would ignore `sslrootcert` in the weaker modes. It also trusts the system's
/// authorities beside that one, so `verify-ca` would accept anybody's certificate.
fn ssl_mode(given: PgSslMode, verifies: bool, has_certificate: bool) -> Result<PgSslMode> {
    use PgSslMode::*;
    Ok(match given {
        Disable if verifies || has_certificate => {
            return Err(Error::invalid(
                "sslmode=disable contradicts the URL's other TLS options",
            ));
        }
        VerifyCa | VerifyFull => VerifyFull,
        _ if verifies => VerifyFull,
        _ if has_certificate => Require,
        Allow => Prefer,
        _ => given,
    })
}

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

/// An option of libpq that we can honour only with some of its values.
struct PartlySupported {
    option: &'static str,
    variable: &'static str,
    values: &'static [&'static str],
    remedy: &'static str,
}

const PARTLY_SUPPORTED: [PartlySupported; 3] = [
    PartlySupported {
        option: "target_session_attrs",
        variable: "PGTARGETSESSIONATTRS",
        values: &["read-write", "primary", "any"],
        remedy: "locks need the primary; use read-write",
    },
    PartlySupported {
        option: "channel_binding",
        variable: "PGCHANNELBINDING",
        values: &["prefer", "disable"],
        remedy: "the driver has no channel binding; put channel_binding=prefer in the URL, with \
                 sslmode=verify-full, which also keeps another server from posing as this one",
    },
    PartlySupported {
        option: "gssencmode",
        variable: "PGGSSENCMODE",
        values: &["prefer", "disable"],
        remedy: "the driver has no GSSAPI; put gssencmode=prefer in the URL, with \
                 sslmode=verify-full",
    },
];

/// With these libpq would refuse some servers, and the driver would ignore them.
const UNSUPPORTED_VARIABLES: [&str; 6] = [
    "PGREQUIREAUTH",
    "PGREQUIREPEER",
    "PGREQUIRESSL",
    "PGSSLCRL",
    "PGSSLCRLDIR",
    "PGSSLMINPROTOCOLVERSION",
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
        refuse_unsupported(url)?;
        let option = |name| url.option::<String>(name);
        let (settings, first_in_path) = split_search_path(&option("options")?.unwrap_or_default());
        let schema = match (option("schema")?, first_in_path) {
            (Some(one), Some(other)) if one != other => {
                return Err(Error::invalid(
                    "schema and search_path differ; keep one of them",
                ));
            }
            (one, other) => Schema::new(one.or(other).as_deref().unwrap_or("public"))?,
        };

        let (mut driver, tls) = with_tls(driver_options(&settings)?, url)?;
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

/// An environment variable. An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// An option's value, or else its variable's, and the name of the one that gave it.
fn option_or_variable<'a>(
    url: &StoreUrl,
    option: &'a str,
    variable_name: &'a str,
) -> Result<Option<(&'a str, String)>> {
    let in_url = url.option(option)?.map(|value| (option, value));
    Ok(in_url.or_else(|| Some((variable_name, variable(variable_name)?))))
}

fn refuse_unsupported(url: &StoreUrl) -> Result<()> {
    let names = url.options().map(|(name, _)| name);
    let mut from_password_on = names.skip_while(|&name| name != "password");
    if from_password_on.any(|name| !OPTIONS.contains(&name)) {
        // It may be the rest of the password, so it is not repeated.
        return Err(Error::invalid(
            "an option after password= is unknown; in a password, write & as %26 and + as %2B",
        ));
    }
    url.allow_options(OPTIONS)?;
    for it in PARTLY_SUPPORTED {
        if let Some((name, value)) = option_or_variable(url, it.option, it.variable)?
            && !it.values.contains(&value.as_str())
        {
            let (value, remedy) = (value.escape_debug(), it.remedy);
            return Err(Error::invalid(format!(
                "{name}={value} is refused: {remedy}"
            )));
        }
    }
    match (UNSUPPORTED_VARIABLES.iter()).find(|name| variable(name).is_some()) {
        Some(name) => Err(Error::invalid(format!(
            "the driver cannot honour {name}; unset it for this program, and set sslmode=verify-full"
        ))),
        None => Ok(()),
    }
}

/// Sets the driver's TLS mode, and returns the files that the URL names. The driver itself reads
/// those that the environment names.
fn with_tls(
    mut driver: PgConnectOptions,
    url: &StoreUrl,
) -> Result<(PgConnectOptions, TlsOptions)> {
    let mode = match option_or_variable(url, "sslmode", "PGSSLMODE")? {
        None => PgSslMode::Prefer,
        Some((name, value)) => (value.parse())
            .map_err(|why| Error::invalid(format!("bad value for the option {name}: {why}")))?,
    };
    // The environment's files may be meant for another server, so `disable` overrides them.
    let file = |option, variable| match mode {
        PgSslMode::Disable => url.option::<String>(option),
        _ => option_or_variable(url, option, variable).map(|it| it.map(|(_, path)| path)),
    };
    let authority = file("sslrootcert", "PGSSLROOTCERT")?;
    let has_certificate = file("sslcert", "PGSSLCERT")?.is_some();

    let mut file_options = TLS.files;
    if authority.as_deref() == Some("system") {
        // This is no path. Neither we nor the driver may read it, and no option has an empty name.
        file_options[0] = "";
        driver = driver.ssl_root_cert_from_pem(Vec::new());
    }
    let tls = TlsOptions::with_file_options(url, file_options)?;
    let verifies = authority.is_some() || tls.server_name().is_some();
    let mode = ssl_mode(mode, verifies, has_certificate)?;
    Ok((driver.ssl_mode(mode), tls))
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

/// The driver's defaults, with `settings` as its `options`. Its own method for those would escape
/// them again, so they go in through a URL.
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

/// Raises the mode to what the other options imply: the driver would ignore `sslrootcert` in the
/// weaker modes. `verify-ca` is raised too, because the driver also trusts the system's authorities,
/// which issue certificates to anyone.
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

//! The driver's errors as distlock's.

use std::error::Error as _;
use std::io;

use distlock_core::Error;
use distlock_core::backend::sql::TlsSpelling;
use sqlx::mysql::MySqlDatabaseError;

const TLS: TlsSpelling = TlsSpelling {
    files: ["ssl-ca", "ssl-cert", "ssl-key"],
    plain_text: "ssl-mode=disabled",
    unverified: "ssl-verify=false",
};

const TOO_MANY_CONNECTIONS: u16 = 1040;
const DATABASE_DENIED: u16 = 1044;
const LOGIN_DENIED: u16 = 1045;
const NO_DATABASE_SELECTED: u16 = 1046;
const UNKNOWN_DATABASE: u16 = 1049;
const UNKNOWN_CHARSET: u16 = 1115;
const HOST_BLOCKED: u16 = 1129;
const HOST_DENIED: u16 = 1130;
const TABLE_DENIED: u16 = 1142;
const COLUMN_DENIED: u16 = 1143;
const NO_SUCH_TABLE: u16 = 1146;
const TOO_MANY_USER_CONNECTIONS: u16 = 1203;
const LOCK_WAIT_TIMEOUT: u16 = 1205;
const DEADLOCK: u16 = 1213;
const ACCOUNT_LIMIT_REACHED: u16 = 1226;
const WRONG_VALUE_FOR_VARIABLE: u16 = 1231;
const UNKNOWN_COLLATION: u16 = 1273;
const UNKNOWN_TIME_ZONE: u16 = 1298;
const STATEMENT_BINLOG: u16 = 1665;
const LOGIN_DENIED_WITHOUT_PASSWORD: u16 = 1698;
const MUST_CHANGE_PASSWORD: u16 = 1820;
const PASSWORD_EXPIRED: u16 = 1862;
const QUERY_TIMEOUT: u16 = 3024;
const ACCOUNT_LOCKED: u16 = 3118;
const INSECURE_TRANSPORT: u16 = 3159;
const MARIADB_ACCOUNT_LOCKED: u16 = 4151;

pub(crate) fn from_driver(cause: sqlx::Error) -> Error {
    let text = cause.to_string();
    let error = match (&cause, number(&cause)) {
        // From `REQUIRE_WRITABLE`. The server's words would only mislead.
        (_, Some(WRONG_VALUE_FOR_VARIABLE)) if text.contains("'read_only'") => {
            return Error::unavailable(
                "it has read_only set, as a replica does; connect to the primary",
            );
        }
        (_, Some(number)) => from_server(number, &text),
        (sqlx::Error::Tls(_), _) => return TLS.explain(cause),
        // This is how rustls reports a certificate that either side refused.
        (sqlx::Error::Io(why), _) if why.kind() == io::ErrorKind::InvalidData => {
            return TLS.explain(cause);
        }
        (sqlx::Error::Io(why), _) => Error::network(why),
        (sqlx::Error::Configuration(_), _) => {
            Error::invalid("ssl-key must hold a private key, and go with ssl-cert")
        }
        _ if text.contains("mysql_cleartext_plugin") => Error::denied(
            "it asks for the password as clear text, which is sent only over verified TLS; set \
             ssl-mode=verify_identity, and ssl-ca=PATH if it has an authority of its own",
        ),
        _ => Error::unavailable("its answer cannot be understood"),
    };
    error.with_source(cause)
}

fn from_server(number: u16, text: &str) -> Error {
    let full = |limit| {
        let message = format!("it has no room for another client; wait, or raise {limit}");
        Error::unavailable(message).with_server_full()
    };
    match number {
        TOO_MANY_CONNECTIONS => full("max_connections"),
        TOO_MANY_USER_CONNECTIONS => full("max_user_connections"),
        ACCOUNT_LIMIT_REACHED if text.contains("max_user_connections") => {
            full("the account's MAX_USER_CONNECTIONS")
        }
        ACCOUNT_LIMIT_REACHED => {
            Error::unavailable("the account's hourly quota is used up; raise it with ALTER USER")
        }
        HOST_BLOCKED => Error::unavailable("this host has reached max_connect_errors"),
        LOGIN_DENIED | LOGIN_DENIED_WITHOUT_PASSWORD => Error::denied(
            "it refused the login; check the user and the password, and whether the account \
             requires TLS (ssl-mode) or a client certificate (ssl-cert)",
        ),
        HOST_DENIED => Error::denied("it has no account for this host"),
        MUST_CHANGE_PASSWORD | PASSWORD_EXPIRED | ACCOUNT_LOCKED | MARIADB_ACCOUNT_LOCKED => {
            Error::denied("an administrator must enable the account again with ALTER USER")
        }
        INSECURE_TRANSPORT => Error::denied("it takes only TLS; set ssl-mode=required"),
        DATABASE_DENIED | TABLE_DENIED | COLUMN_DENIED => Error::denied(
            "the account needs SELECT, INSERT, UPDATE and DELETE on distlock's tables, and CREATE \
             unless an administrator has run distlock's schema.sql",
        ),
        NO_DATABASE_SELECTED => {
            Error::invalid("name a database in the URL, as in mysql://user@host/DATABASE")
        }
        UNKNOWN_DATABASE => Error::invalid("create the database, or correct its name in the URL"),
        UNKNOWN_CHARSET | UNKNOWN_COLLATION | UNKNOWN_TIME_ZONE => {
            Error::invalid("it refuses an option of the URL")
        }
        STATEMENT_BINLOG => Error::unsupported("binlog_format must be ROW or MIXED, not STATEMENT"),
        LOCK_WAIT_TIMEOUT | DEADLOCK => {
            Error::unavailable("another session keeps distlock's rows or tables locked")
        }
        // Clusters and Vitess use numbers that say nothing.
        _ if text.contains("GET_LOCK") => Error::unsupported(
            "a cluster that forbids named locks is not supported; use a server that allows them",
        ),
        _ if text.contains("PIPES_AS_CONCAT") => vitess(),
        _ => Error::unavailable("it cannot serve the request"),
    }
}

/// It ignores session settings that we rely on, and spreads one session over several connections.
pub(crate) fn vitess() -> Error {
    Error::unsupported("Vitess and PlanetScale are not supported; use a MySQL or MariaDB server")
}

/// Rewords contention that is known to be for a table.
pub(crate) fn table_locked(cause: sqlx::Error) -> Error {
    let message = "another session holds a table lock on distlock_claims, as LOCK TABLES and \
                   mysqldump do; dump with --single-transaction";
    match number(&cause) {
        Some(LOCK_WAIT_TIMEOUT | QUERY_TIMEOUT) => Error::unavailable(message).with_source(cause),
        _ => from_driver(cause),
    }
}

/// Whether another session was in the way, so that the same statements may work next time.
pub(crate) fn is_contention(error: &Error) -> bool {
    let number = (error.source()).and_then(|cause| number(cause.downcast_ref()?));
    matches!(number, Some(DEADLOCK | LOCK_WAIT_TIMEOUT | QUERY_TIMEOUT))
}

pub(crate) fn is_missing_table(error: &sqlx::Error) -> bool {
    number(error) == Some(NO_SUCH_TABLE)
}

fn number(error: &sqlx::Error) -> Option<u16> {
    let error = error.as_database_error()?;
    Some(error.try_downcast_ref::<MySqlDatabaseError>()?.number())
}

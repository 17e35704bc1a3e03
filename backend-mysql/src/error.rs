//! The driver's errors as distlock's.

use std::io;

use distlock_core::{Error, ErrorKind};
use sqlx::mysql::MySqlDatabaseError;

const DATABASE_DENIED: u16 = 1044;
const LOGIN_DENIED: u16 = 1045;
const NO_DATABASE_SELECTED: u16 = 1046;
const UNKNOWN_DATABASE: u16 = 1049;
const UNKNOWN_CHARSET: u16 = 1115;
const HOST_DENIED: u16 = 1130;
const TABLE_DENIED: u16 = 1142;
const COLUMN_DENIED: u16 = 1143;
const NO_SUCH_TABLE: u16 = 1146;
const LOCK_WAIT_TIMEOUT: u16 = 1205;
const DEADLOCK: u16 = 1213;
const WRONG_VALUE_FOR_VARIABLE: u16 = 1231;
const UNKNOWN_COLLATION: u16 = 1273;
const UNKNOWN_TIME_ZONE: u16 = 1298;
const STATEMENT_BINLOG: u16 = 1665;
const LOGIN_DENIED_WITHOUT_PASSWORD: u16 = 1698;
const MUST_CHANGE_PASSWORD: u16 = 1820;
const PASSWORD_EXPIRED: u16 = 1862;
const ACCOUNT_LOCKED: u16 = 3118;
const INSECURE_TRANSPORT: u16 = 3159;
const MARIADB_ACCOUNT_LOCKED: u16 = 4151;

pub(crate) fn from_driver(error: sqlx::Error) -> Error {
    let (kind, problem) = match (&error, number(&error)) {
        // From `REQUIRE_WRITABLE`. The server's words would only mislead.
        (_, Some(WRONG_VALUE_FOR_VARIABLE)) if error.to_string().contains("'read_only'") => {
            return Error::unavailable(
                "the server has read_only set, as a replica does; connect to the primary",
            );
        }
        (_, Some(number)) => from_server(number),
        (sqlx::Error::Tls(why), _) => (ErrorKind::Denied, from_tls(&why.to_string())),
        // This is how rustls reports a certificate that either side refused.
        (sqlx::Error::Io(why), _) if why.kind() == io::ErrorKind::InvalidData => {
            (ErrorKind::Denied, from_tls(&why.to_string()))
        }
        (sqlx::Error::Configuration(_), _) => (ErrorKind::Invalid, "the driver refuses an option"),
        _ => (ErrorKind::Unavailable, "the connection to MySQL failed"),
    };
    Error::new(kind, problem).with_source(error)
}

/// Goes by the text, because the driver exports no type for these.
fn from_tls(cause: &str) -> &'static str {
    if cause.contains("server does not support TLS") {
        "TLS is asked for, and MySQL does not offer it; turn it on in the server, or for plain \
         text make ssl-mode=disabled the URL's only TLS option"
    } else if cause.contains("not valid for name") || cause.contains("NotValidForName") {
        "MySQL's certificate is for another name; give that name in tls-sni-servername=NAME, or \
         encrypt without verifying with ssl-verify=false"
    } else if cause.contains("invalid peer certificate") {
        "MySQL's certificate is not trusted; give its authority in ssl-ca=PATH, or encrypt \
         without verifying with ssl-verify=false"
    } else {
        "TLS with MySQL failed"
    }
}

fn from_server(number: u16) -> (ErrorKind, &'static str) {
    match number {
        LOGIN_DENIED
        | LOGIN_DENIED_WITHOUT_PASSWORD
        | HOST_DENIED
        | MUST_CHANGE_PASSWORD
        | PASSWORD_EXPIRED
        | ACCOUNT_LOCKED
        | MARIADB_ACCOUNT_LOCKED
        | INSECURE_TRANSPORT => (ErrorKind::Denied, "MySQL refused the login"),
        DATABASE_DENIED | TABLE_DENIED | COLUMN_DENIED => (
            ErrorKind::Denied,
            "the account needs SELECT, INSERT, UPDATE and DELETE on distlock's tables, and CREATE \
             unless an administrator has run distlock's schema.sql",
        ),
        NO_DATABASE_SELECTED => (
            ErrorKind::Invalid,
            "no database is named, as it is in mysql://user@host/DATABASE",
        ),
        UNKNOWN_DATABASE => (ErrorKind::Invalid, "the database does not exist"),
        UNKNOWN_CHARSET | UNKNOWN_COLLATION | UNKNOWN_TIME_ZONE => {
            (ErrorKind::Invalid, "MySQL refuses an option")
        }
        STATEMENT_BINLOG => (
            ErrorKind::Unsupported,
            "binlog_format must be ROW or MIXED, not STATEMENT",
        ),
        _ => (ErrorKind::Unavailable, "MySQL cannot serve the request"),
    }
}

/// Whether another transaction was in the way, so that the same statements may work next time.
pub(crate) fn is_contention(error: &sqlx::Error) -> bool {
    matches!(number(error), Some(DEADLOCK | LOCK_WAIT_TIMEOUT))
}

pub(crate) fn is_missing_table(error: &sqlx::Error) -> bool {
    number(error) == Some(NO_SUCH_TABLE)
}

fn number(error: &sqlx::Error) -> Option<u16> {
    let error = error.as_database_error()?;
    Some(error.try_downcast_ref::<MySqlDatabaseError>()?.number())
}

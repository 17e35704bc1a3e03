//! The driver's errors as distlock's.

use std::io;

use distlock_core::Error;
use distlock_core::backend::sql::TlsSpelling;
use sqlx::postgres::PgDatabaseError;

pub(crate) const TLS: TlsSpelling = TlsSpelling {
    files: ["sslrootcert", "sslcert", "sslkey"],
    plain_text: "sslmode=disable",
    unverified: "sslmode=require and no sslrootcert",
};

/// PgBouncer gives this code to all of its own errors.
const PROTOCOL_VIOLATION: &str = "08P01";
const BAD_PARAMETER_VALUE: &str = "22023";
const READ_ONLY: &str = "25006";
const UNKNOWN_STATEMENT: &str = "26000";
const NOT_AUTHORIZED: &str = "28000";
const WRONG_PASSWORD: &str = "28P01";
const UNKNOWN_DATABASE: &str = "3D000";
const UNKNOWN_SCHEMA: &str = "3F000";
const SERIALIZATION_FAILURE: &str = "40001";
const DEADLOCK: &str = "40P01";
const MISSING_RIGHT: &str = "42501";
const UNKNOWN_PARAMETER: &str = "42704";
const UNKNOWN_FUNCTION: &str = "42883";
const UNKNOWN_TABLE: &str = "42P01";
const DISK_FULL: &str = "53100";
const TOO_MANY_CONNECTIONS: &str = "53300";
const LOCK_TIMEOUT: &str = "55P03";
const CANCELLED: &str = "57014";
const TERMINATED: &str = "57P01";
const NOT_READY: &str = "57P03";

pub(crate) fn from_driver(cause: sqlx::Error) -> Error {
    let error = match &cause {
        sqlx::Error::Database(why) => from_server(&why.code().unwrap_or_default(), why.message()),
        sqlx::Error::Tls(_) => return TLS.explain(cause),
        // This is how rustls reports a certificate that either side refused.
        sqlx::Error::Io(why) if why.kind() == io::ErrorKind::InvalidData => {
            return TLS.explain(cause);
        }
        sqlx::Error::Io(why) => Error::network(why),
        sqlx::Error::Configuration(_) => {
            Error::invalid("sslkey must hold a private key, and go with sslcert")
        }
        _ => not_understood(),
    };
    error.with_source(cause)
}

fn from_server(code: &str, text: &str) -> Error {
    let says = |words| text.contains(words);
    let full = |limit| {
        let message = format!("it has no room for another client; wait, or raise {limit}");
        Error::unavailable(message).with_server_full()
    };
    let login_refused = || Error::denied("it refused the login; check the user and the password");
    let no_database = || Error::invalid("create the database, or correct its name in the URL");
    match code {
        TOO_MANY_CONNECTIONS if says("connections for role") => {
            full("the account's CONNECTION LIMIT")
        }
        TOO_MANY_CONNECTIONS if says("for database") => full("the database's CONNECTION LIMIT"),
        TOO_MANY_CONNECTIONS => full("max_connections"),
        WRONG_PASSWORD => login_refused(),
        NOT_AUTHORIZED => Error::denied(
            "it does not let this account in; check the user, and whether pg_hba.conf asks for TLS \
             (sslmode) or a client certificate (sslcert and sslkey)",
        ),
        MISSING_RIGHT => Error::denied(
            "the account needs CONNECT, and SELECT, INSERT, UPDATE and DELETE on distlock's tables; \
             until an administrator has run distlock's schema.sql, it also needs CREATE on the \
             schema, which is public unless the URL has schema=NAME",
        ),
        UNKNOWN_DATABASE => no_database(),
        UNKNOWN_SCHEMA => Error::invalid(
            "create the schema and grant USAGE on it to the account, or correct schema=NAME",
        ),
        BAD_PARAMETER_VALUE | UNKNOWN_PARAMETER => {
            Error::invalid("it refuses a setting in the URL's options")
        }
        READ_ONLY => read_only(),
        LOCK_TIMEOUT | DEADLOCK => Error::unavailable(
            "another session keeps distlock's rows or tables locked, as VACUUM FULL does, or a \
             commit that waits for a synchronous standby",
        ),
        CANCELLED => Error::unavailable("statement_timeout or an administrator ended the request"),
        UNKNOWN_TABLE | UNKNOWN_FUNCTION => Error::unavailable("distlock's tables are missing"),
        DISK_FULL => Error::unavailable("it has no space left"),
        TERMINATED => Error::unavailable("it closed the connection"),
        NOT_READY => Error::unavailable("it takes no clients now"),
        PROTOCOL_VIOLATION if says("max_client_conn") => full("the pooler's max_client_conn"),
        PROTOCOL_VIOLATION if says("authentication failed") || says("no such user") => {
            login_refused()
        }
        PROTOCOL_VIOLATION if says("no such database") => no_database(),
        PROTOCOL_VIOLATION if says("SSL required") => {
            Error::denied("it takes only TLS; set sslmode=verify-full")
        }
        PROTOCOL_VIOLATION if says("unsupported startup parameter") => Error::invalid(
            "the pooler does not pass settings on; keep only search_path in the URL's options, and \
             set the rest with ALTER ROLE",
        ),
        _ => Error::unavailable("it cannot serve the request"),
    }
}

pub(crate) fn standby() -> Error {
    Error::unavailable("it is a standby; name the primary, or list both hosts in the URL")
}

pub(crate) fn read_only() -> Error {
    Error::unavailable(
        "the session is read-only; connect to the primary, and turn default_transaction_read_only off",
    )
}

pub(crate) fn not_understood() -> Error {
    Error::unavailable("its answer cannot be understood")
}

fn has_code(error: &sqlx::Error, code: &str) -> bool {
    (error.as_database_error().and_then(|why| why.code())).is_some_and(|its| its == code)
}

pub(crate) fn is_missing_layout(error: &sqlx::Error) -> bool {
    has_code(error, UNKNOWN_TABLE) || has_code(error, UNKNOWN_FUNCTION)
}

pub(crate) fn is_missing_statement(error: &sqlx::Error) -> bool {
    has_code(error, UNKNOWN_STATEMENT)
}

/// Whether a row that was to be locked is gone. A serializable transaction's other conflicts have
/// the same code, but they come with a hint.
pub(crate) fn is_deleted_row(error: &sqlx::Error) -> bool {
    let details = error
        .as_database_error()
        .and_then(|why| why.try_downcast_ref());
    has_code(error, SERIALIZATION_FAILURE) && details.and_then(PgDatabaseError::hint).is_none()
}

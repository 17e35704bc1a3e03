//! The driver's errors, as distlock's.

use std::error::Error as StdError;
use std::fmt::Display;
use std::io;
use std::sync::Arc;

use distlock_core::{Error, ErrorKind};
use redis::{ErrorKind as DriverKind, RedisError};

/// The server gives these causes no code of their own.
const PHRASES: [(&str, ErrorKind); 8] = [
    ("ACL failure in script", ErrorKind::Denied),
    ("The user executing the script", ErrorKind::Denied),
    ("without any password configured", ErrorKind::Denied),
    ("DB index is out of range", ErrorKind::Invalid),
    ("SELECT is not allowed", ErrorKind::Invalid),
    ("cluster support disabled", ErrorKind::Invalid),
    ("No such master", ErrorKind::Invalid),
    ("unknown command", ErrorKind::Unsupported),
];

pub(crate) fn from_driver(error: impl Into<RedisError>) -> Error {
    let error = error.into();
    let text = match (error.code(), error.detail()) {
        (Some(code), Some(detail)) => format!("{code} {detail}"),
        _ => error.to_string(),
    };
    // A server that does not know HELLO quotes its arguments, and the password is among them.
    if text.contains("unknown command") && text.contains("HELLO") {
        return too_old();
    }
    let kind = match (error.code(), error.kind()) {
        (Some("WRONGTYPE" | "NOTALOCK"), _) => {
            let message = "the Redis key of this name holds other data; \
                 add namespace= to the URL, or use another name";
            return Error::invalid(message).with_source(error);
        }
        (_, DriverKind::RESP3NotSupported) => return too_old(),
        // In `redis://PASSWORD@host` the password is read as a user, so no user is named here.
        (Some("NOAUTH"), _) => {
            return Error::denied(
                "Redis needs a password and the URL has none; it goes after a colon, as in \
                 redis://:PASSWORD@host, or for sentinels in sentinel_password=",
            );
        }
        (Some("WRONGPASS" | "NOPERM" | "DENIED"), _) | (_, DriverKind::AuthenticationFailed) => {
            ErrorKind::Denied
        }
        (Some("LAYOUT" | "NOPROTO"), _) | (_, DriverKind::UnexpectedReturnType) => {
            ErrorKind::Unsupported
        }
        (Some("CROSSSLOT"), _) | (_, DriverKind::InvalidClientConfig) => ErrorKind::Invalid,
        _ if is_certificate_refused(&error) => ErrorKind::Denied,
        _ => PHRASES
            .iter()
            .find(|(phrase, _)| text.contains(phrase))
            .map_or(ErrorKind::Unavailable, |&(_, kind)| kind),
    };
    Error::new(kind, format!("Redis: {text}")).with_source(error)
}

/// A port that expects TLS hangs up on plain text, or answers with an alert that is not RESP.
pub(crate) fn from_plain_dial(error: RedisError, address: impl Display) -> Error {
    let hung_up = error.is_connection_dropped() && !error.is_connection_refusal();
    if hung_up || error.kind() == DriverKind::Parse {
        return Error::unavailable(format!(
            "{address} took the connection but did not answer as Redis does; \
             if it expects TLS, use rediss://"
        ));
    }
    from_driver(error)
}

pub(crate) fn too_old() -> Error {
    Error::unsupported("distlock needs Redis 7 or later, or Valkey, with HELLO and RESP3")
}

pub(crate) fn silent(who: &str) -> Error {
    Error::unavailable(format!("{who} did not answer in time"))
}

/// Of the errors of two servers, the one to report: an outage says less than a refusal.
pub(crate) fn more_telling(earlier: Error, later: Error) -> Error {
    match earlier.kind() {
        ErrorKind::Unavailable => later,
        _ => earlier,
    }
}

/// Whether either side refused the other's certificate.
fn is_certificate_refused(error: &RedisError) -> bool {
    use rustls::Error::{AlertReceived, InvalidCertificate};
    let tls = (error.source())
        .and_then(|source| source.downcast_ref::<Arc<dyn StdError + Send + Sync>>())
        .and_then(|source| source.downcast_ref::<io::Error>())
        .and_then(|source| source.get_ref()?.downcast_ref());
    matches!(tls, Some(InvalidCertificate(_) | AlertReceived(_)))
}

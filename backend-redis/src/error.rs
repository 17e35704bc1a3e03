//! The driver's errors, as distlock's.

use std::error::Error as StdError;
use std::io;
use std::sync::Arc;

use distlock_core::Error;
use distlock_core::ErrorKind::{Denied, Invalid, Unavailable, Unsupported};
use redis::{ConnectionAddr, ErrorKind as DriverKind, RedisError};

const WRONG_LOGIN: &str = "the login was refused; check the user and the password";
const MISSING_RIGHT: &str = "the user lacks a right; grant it with ACL SETUSER";
const NO_DATABASE: &str = "it does not offer the URL's database; leave the number out";

pub(crate) fn from_driver(error: impl Into<RedisError>) -> Error {
    let error = error.into();
    // A pipeline's error lists every answer, and the first is the cause.
    let error = match error.clone().into_server_errors().as_deref() {
        Some([(_, first), ..]) => first.clone().into(),
        _ => error,
    };
    // The early returns leave the driver's error out: it is our script's own, or would mislead.
    let ours = match (error.code(), io_cause(&error)) {
        // In `redis://PASSWORD@host` the password is read as a user, so no user is named here.
        (Some("NOAUTH"), _) => {
            return Error::denied(
                "it needs a password and the URL has none; it goes after a colon, as in \
                 redis://:PASSWORD@host, or for sentinels in sentinel_password=",
            );
        }
        (Some("WRONGTYPE" | "NOTALOCK"), _) => {
            return Error::invalid(
                "the key of this name holds other data; add namespace= to the URL, or use another \
                 name",
            );
        }
        (Some("LAYOUT"), _) => return Error::unsupported(error.detail().unwrap_or_default()),
        (Some(code), _) => from_answer(code, error.detail().unwrap_or_default()),
        (None, Some(cause)) => Error::network(cause),
        (None, None) => match error.kind() {
            DriverKind::InvalidClientConfig => Error::invalid("the settings cannot be used"),
            DriverKind::UnexpectedReturnType => Error::unsupported("its answer is not understood"),
            DriverKind::Parse => Error::unavailable("its answer is not understood"),
            _ => Error::unavailable("the connection failed"),
        },
    };
    ours.with_source(error)
}

/// For a failure to connect, or of the `HELLO` that logs in.
pub(crate) fn from_dial(error: RedisError, server: &ConnectionAddr) -> Error {
    // A server or proxy that does not know HELLO may quote its arguments, with the password.
    let answer = error.detail().unwrap_or_default().to_lowercase();
    let quotes_command = answer.contains("unknown command") || answer.contains("hello");
    if error.kind() == DriverKind::RESP3NotSupported
        || error.code() == Some("NOPROTO")
        || (quotes_command && error.code() != Some("NOAUTH"))
    {
        return too_old();
    }
    let was_closed = error.is_connection_dropped() && !error.is_connection_refusal();
    match server {
        // A port that expects TLS closes on plain text, or answers with an alert that is not RESP.
        ConnectionAddr::Tcp(..) if was_closed || error.kind() == DriverKind::Parse => {
            Error::unavailable(
                "it took the connection but did not answer as Redis does; if it expects TLS, use \
                 rediss://",
            )
        }
        ConnectionAddr::TcpTls { .. } if was_closed => Error::unavailable(
            "it closed the connection before the login; it may have reached maxclients, or want a \
             client certificate in tls_cert= and tls_key=",
        )
        .with_source(error),
        _ => from_driver(error),
    }
}

fn from_answer(code: &str, detail: &str) -> Error {
    // The server gives many causes no code of their own.
    let says = |phrase| detail.contains(phrase);
    let (kind, message) = match code {
        "WRONGPASS" => (Denied, WRONG_LOGIN),
        "NOPERM" => (Denied, MISSING_RIGHT),
        "DENIED" => (Denied, "it takes only local clients; give it a password"),
        "CROSSSLOT" => (Invalid, "it shards its keys; use redis+cluster://"),
        "OOM" => (Unavailable, "it is out of memory; raise maxmemory"),
        "BUSY" => (
            Unavailable,
            "a slow script blocks it; wait, or run SCRIPT KILL",
        ),
        "MISCONF" => (
            Unavailable,
            "it takes no writes while it cannot save; check its disk",
        ),
        "READONLY" | "MASTERDOWN" => return no_longer_primary(),
        "MOVED" | "ASK" | "TRYAGAIN" => (Unavailable, "the lock is moving to another node"),
        _ if says("max number of clients") => {
            return Error::unavailable("it has no room for another connection; raise maxclients")
                .with_server_full();
        }
        _ if says("ACL failure in script") || says("The user executing the script") => {
            (Denied, MISSING_RIGHT)
        }
        _ if says("without any password configured") => (Denied, WRONG_LOGIN),
        _ if says("DB index is out of range") || says("SELECT is not allowed") => {
            (Invalid, NO_DATABASE)
        }
        _ if says("cluster support disabled") => (Invalid, "it is not a cluster; use redis://"),
        _ if says("No such master") => (Invalid, "it does not monitor the service in the URL"),
        _ if says("unknown command 'SENTINEL'") => (
            Invalid,
            "it is not a sentinel; list the sentinels, or use redis://",
        ),
        _ if says("unknown command") => (Unsupported, "it lacks a command that distlock needs"),
        _ => (Unavailable, "it refused the request"),
    };
    Error::new(kind, message)
}

/// Whether the server refuses everyone for now, so that a new connection would do no better.
pub(crate) fn is_server_wide(error: &Error) -> bool {
    let answer = error
        .source()
        .and_then(|it| it.downcast_ref::<RedisError>());
    matches!(
        answer.and_then(RedisError::code),
        Some("BUSY" | "MISCONF" | "OOM")
    )
}

fn io_cause(error: &RedisError) -> Option<&io::Error> {
    let shared: &Arc<dyn StdError + Send + Sync> = error.source()?.downcast_ref()?;
    shared.downcast_ref()
}

pub(crate) fn too_old() -> Error {
    Error::unsupported("distlock needs Redis 7 or later, or Valkey, with HELLO and RESP3")
}

pub(crate) fn no_longer_primary() -> Error {
    Error::unavailable("it is no longer the primary")
}

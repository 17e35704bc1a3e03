//! Turns the driver's errors into distlock's, with the cause and the remedy in the user's terms.

use std::error::Error as StdError;
use std::io;

use distlock_core::{Error, ErrorKind};
use etcd_client::Error as DriverError;
use tonic::{Code, ConnectError, Status};

// etcd gives one code to unrelated errors, and its own client tells them apart by their text.
const EXPIRED_TOKEN: &str = "invalid auth token";
const OUTDATED_TOKEN: &str = "revision of auth store is old";

pub(crate) fn from_driver(error: DriverError) -> Error {
    let described = match error {
        DriverError::GRpcStatus(ref status) => match status.source() {
            Some(cause) => describe_connection_failure(cause),
            None => describe_answer(status),
        },
        // The driver connects lazily, so this comes from its set-up. Its own error hides the cause.
        DriverError::TransportError(cause) => {
            return Error::invalid("the driver's options cannot be used").with_source(cause);
        }
        DriverError::InvalidArgs(_) | DriverError::InvalidUri(_) => {
            Error::invalid("the endpoint is malformed, or does not fit the driver's options")
        }
        _ => Error::unavailable("the request failed"),
    };
    described.with_source(error)
}

/// For a connection that could not be opened.
pub(crate) fn from_transport(error: tonic::transport::Error, has_tls: bool) -> Error {
    let described = match find_cause::<io::Error>(&error).map(io::Error::kind) {
        Some(io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) if has_tls => {
            Error::unavailable(
                "it closed the connection during the TLS handshake; if it has no TLS, use etcd://",
            )
        }
        _ => describe_connection_failure(&error),
    };
    described.with_source(error)
}

/// For a reply that does not have the shape of its request.
pub(crate) fn bad_reply() -> Error {
    Error::unsupported("the server's reply does not fit the request; is it etcd 3.4 or later?")
}

/// Names the usual reasons why a server accepts a connection and ends it before its first answer.
pub(crate) fn explain_early_close(error: Error, has_tls: bool) -> Error {
    let message = match has_tls {
        true => "it closed the connection before answering; it may require tls_cert and tls_key",
        false => "it closed the connection before answering; if it requires TLS, use etcds://",
    };
    match status_of(&error) {
        Some(status) if status.source().is_some() && error.kind() == ErrorKind::Unavailable => {
            Error::unavailable(message).with_source(DriverError::GRpcStatus(status.clone()))
        }
        _ => error,
    }
}

/// A token expires with time, and when etcd's accounts change. The password may still be right.
pub(crate) fn is_expired_login(error: &Error) -> bool {
    matches!(
        status_of(error).map(reason),
        Some(EXPIRED_TOKEN | OUTDATED_TOKEN)
    )
}

pub(crate) fn is_missing_right(error: &Error) -> bool {
    status_of(error).is_some_and(|status| status.code() == Code::PermissionDenied)
}

/// Whether a request failed for what its connection was dialled with: the login, the certificates
/// or the address. The driver reopens a closed connection by itself, with the same ones.
pub(crate) fn needs_new_dial(error: &Error) -> bool {
    error.kind() == ErrorKind::Denied
        || status_of(error).is_some_and(|status| find_cause::<ConnectError>(status).is_some())
}

fn status_of(error: &Error) -> Option<&Status> {
    match error.source()?.downcast_ref()? {
        DriverError::GRpcStatus(status) => Some(status),
        _ => None,
    }
}

fn reason(status: &Status) -> &str {
    let message = status.message();
    message.strip_prefix("etcdserver: ").unwrap_or(message)
}

fn find_cause<'a, T: StdError + 'static>(error: &'a (dyn StdError + 'static)) -> Option<&'a T> {
    std::iter::successors(Some(error), |&cause| cause.source())
        .find_map(<dyn StdError>::downcast_ref)
}

fn describe_answer(status: &Status) -> Error {
    match (status.code(), reason(status)) {
        (Code::PermissionDenied, _) => Error::denied(
            "the user lacks a right; give its role readwrite on the prefix of the locks' keys",
        ),
        (_, "authentication failed, invalid user ID or password") => Error::denied(
            "the user or the password is wrong; if the password rotates, use password_file",
        ),
        (_, "authentication is not enabled") => {
            Error::denied("it has logins turned off; remove the user and the password from the URL")
        }
        (_, "user name is empty") => {
            Error::denied("it requires a login; put a user and a password in the URL")
        }
        (_, EXPIRED_TOKEN | OUTDATED_TOKEN) => Error::unavailable(
            "it keeps refusing the logins that it has just given; do its members share --auth-token?",
        ),
        (_, "no leader") => Error::unavailable("the member is out of touch with the majority"),
        (_, "mvcc: database space exceeded") => Error::unavailable(
            "its quota is full; compact and defragment it, or raise --quota-backend-bytes, and \
             then run etcdctl alarm disarm",
        ),
        (_, "too many operations in txn request") => {
            Error::invalid("its --max-txn-ops is too low; it must be at least 16")
        }
        (Code::InvalidArgument, _) => Error::invalid("it refused the request"),
        (Code::Unimplemented, _) => {
            Error::unsupported("it does not know the request; is it etcd 3.4 or later?")
        }
        _ => Error::unavailable("it could not serve the request"),
    }
}

fn describe_connection_failure(error: &(dyn StdError + 'static)) -> Error {
    match find_cause::<io::Error>(error) {
        // HTTP/2 passes on an alert that follows the handshake only as text.
        Some(cause) if cause.to_string().contains("received fatal alert") => {
            Error::denied("it refused the TLS connection; check tls_cert= and tls_key=")
        }
        Some(cause) => Error::network(cause),
        None => Error::unavailable("the connection failed"),
    }
}

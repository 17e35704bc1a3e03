//! Sorts the driver's errors into distlock's kinds.

use std::error::Error as _;
use std::io;

use distlock_core::{Error, ErrorKind};
use etcd_client::Error as DriverError;
use tonic::{Code, ConnectError, Status};

const STALE_LOGIN: &str = "revision of auth store is old";

pub(crate) fn from_driver(error: DriverError) -> Error {
    // The driver's error has no `source`, so look inside it for the cause.
    let (kind, message) = match &error {
        DriverError::GRpcStatus(status) => (kind_of(status), cause_of(status)),
        // Connections open lazily, so this comes only from a bad address or bad TLS files.
        DriverError::TransportError(setup) => (ErrorKind::Invalid, root_cause(setup)),
        DriverError::InvalidArgs(_) | DriverError::InvalidUri(_) => {
            (ErrorKind::Invalid, error.to_string())
        }
        _ => (ErrorKind::Unavailable, error.to_string()),
    };
    let never_connected = matches!(&error, DriverError::GRpcStatus(status)
        if causes(status).any(|cause| cause.is::<ConnectError>()));
    Error::new(kind, message)
        .with_source(error)
        .with_unsent(never_connected)
}

/// For a reply that does not have the shape of its request.
pub(crate) fn bad_reply() -> Error {
    Error::unsupported("the server's reply does not fit the request; is it etcd 3.4 or later?")
}

/// Any change to etcd's accounts makes every JWT stale. A new connection logs in afresh.
pub(crate) fn is_stale_login(error: &Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(DriverError::GRpcStatus(status)) if status.message().ends_with(STALE_LOGIN))
}

fn causes(status: &Status) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(status.source(), |&cause| cause.source())
}

/// Invalid data is how rustls reports a certificate that either side refused.
fn is_refused_certificate(status: &Status) -> bool {
    causes(status)
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::InvalidData)
}

fn kind_of(status: &Status) -> ErrorKind {
    // etcd gives one code to unrelated errors, and its own client tells them apart by their text.
    let reason = status.message().strip_prefix("etcdserver: ");
    match (status.code(), reason.unwrap_or_default()) {
        (Code::PermissionDenied, _)
        | (_, "authentication failed, invalid user ID or password")
        | (_, "authentication is not enabled" | "user name is empty") => ErrorKind::Denied,
        _ if is_refused_certificate(status) => ErrorKind::Denied,
        (_, STALE_LOGIN) => ErrorKind::Unavailable,
        (Code::InvalidArgument, _) => ErrorKind::Invalid,
        (Code::Unimplemented, _) => ErrorKind::Unsupported,
        _ => ErrorKind::Unavailable,
    }
}

fn cause_of(status: &Status) -> String {
    status
        .source()
        .map_or_else(|| status.message().to_owned(), root_cause)
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

//! What the driver's errors mean.

use distlock_core::Error;
use zookeeper_client::Error as ZkError;

pub(crate) type ZkResult<T> = Result<T, ZkError>;

pub(crate) fn translate(error: ZkError) -> Error {
    match &error {
        ZkError::NoAuth => {
            Error::denied("ZooKeeper's ACLs refuse this: the login is wrong, or lacks a right")
        }
        ZkError::AuthFailed => Error::denied("ZooKeeper refused the login"),
        ZkError::InvalidAcl => Error::denied("ZooKeeper refused the ACL for new nodes"),
        ZkError::BadArguments(why) => Error::invalid(format!("bad ZooKeeper setting: {why}")),
        ZkError::NoChildrenForEphemerals => {
            Error::invalid("the lock's path leads through an ephemeral node")
        }
        ZkError::Unimplemented => Error::unsupported("ZooKeeper 3.6 or later is needed"),
        ZkError::NoHosts => Error::unavailable("no ZooKeeper server could be reached"),
        other => Error::unavailable(format!("ZooKeeper: {other}")),
    }
    .with_source(error)
}

/// Whether the request is known to have changed nothing, on a connection that still works.
pub(crate) fn is_refusal(error: &ZkError) -> bool {
    matches!(
        error,
        ZkError::NoNode
            | ZkError::NodeExists
            | ZkError::NotEmpty
            | ZkError::BadVersion
            | ZkError::NoAuth
            | ZkError::InvalidAcl
            | ZkError::NoChildrenForEphemerals
            | ZkError::QuotaExceeded
            | ZkError::Throttled
            | ZkError::BadArguments(_)
    )
}

/// Turns a missing node from an error into an answer.
pub(crate) fn found<T>(outcome: ZkResult<T>) -> Result<Option<T>, Error> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(ZkError::NoNode) => Ok(None),
        Err(error) => Err(translate(error)),
    }
}

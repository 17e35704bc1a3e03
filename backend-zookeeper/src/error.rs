//! What the driver's errors mean.

use distlock_core::Error;
use zookeeper_client::Error as ZkError;

pub(crate) type ZkResult<T> = Result<T, ZkError>;

pub(crate) fn translate(error: ZkError) -> Error {
    match &error {
        ZkError::NoAuth => Error::denied(
            "a node's ACL refuses this client; check the user and the password, \
             and that they have the rights cdr on the chroot",
        ),
        ZkError::AuthFailed => {
            Error::denied("it refused the login; check whether it requires SASL or another scheme")
        }
        ZkError::InvalidAcl => {
            Error::denied("it refused the ACL for new nodes; log in, or use acl=open")
        }
        ZkError::BadArguments(_) => Error::invalid("an address or the chroot is not valid"),
        ZkError::NoChildrenForEphemerals => {
            Error::invalid("the lock's path leads through an ephemeral node; use another chroot")
        }
        ZkError::Unimplemented => Error::unsupported("ZooKeeper 3.6 or later is needed"),
        ZkError::QuotaExceeded => {
            Error::unavailable("a hard quota above the lock is used up; raise it with setquota")
        }
        ZkError::Throttled => Error::unavailable("it is overloaded"),
        ZkError::Timeout => Error::no_answer(),
        ZkError::ConnectionLoss | ZkError::Custom(_) => Error::unavailable("the connection broke"),
        _ => Error::unavailable("the request failed"),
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

//! The things that are made to go wrong.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Something that is made to go wrong for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// To the worker with this number, or to its link.
    Worker(WorkerAction, usize),
    /// To the store's servers.
    Server(ServerAction, ServerTarget),
}

/// What is done to a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WorkerAction {
    /// `SIGKILL`. A new process takes its place afterwards.
    Kill,
    /// `SIGSTOP`, then `SIGCONT`.
    Pause,
    /// Its connections are closed, and new ones refused.
    Cut,
    /// Nothing gets through its link, either way.
    Silence,
    /// Its existing connections go silent. New ones work.
    Strand,
    /// Its requests are held back, and all arrive late.
    HoldRequests,
    /// Its requests arrive, and the replies are lost.
    DropReplies,
    /// The replies come late.
    DelayReplies,
}

/// What is done to a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ServerAction {
    /// It is killed, and stays down for long enough to be replaced.
    Kill,
    /// It is killed, and started again at once.
    Restart,
    /// It is frozen, with its connections open.
    Pause,
    /// It is cut off from its peers, while clients still reach it.
    Isolate,
}

/// Which server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ServerTarget {
    /// The one that orders the writes of one of the locks.
    Leader,
    /// Any but that one.
    Other,
    /// Every one, or the only one.
    All,
}

/// What a store is documented to lose in a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Loss {
    /// Nothing that it acknowledged.
    Nothing,
    /// Writes that did not wait for a replica: places in the queue, and releases.
    Unreplicated,
    /// Holds as well. Their guards stay valid, since the store grants nothing for a lease.
    Holds,
}

impl fmt::Display for WorkerAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kill => "kill",
            Self::Pause => "pause",
            Self::Cut => "cut",
            Self::Silence => "silence",
            Self::Strand => "strand",
            Self::HoldRequests => "hold",
            Self::DropReplies => "drop",
            Self::DelayReplies => "delay",
        })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Worker(action, _) => action.fmt(f),
            Self::Server(action, target) => f.pad(&format!("{action:?} {target:?}").to_lowercase()),
        }
    }
}

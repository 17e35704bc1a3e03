//! The Lua script, and how requests are put to it.

use std::sync::LazyLock;
use std::time::Duration;

use distlock_core::backend::{Claim, ClaimId, Renewal};
use redis::{Cmd, RedisWrite, Script, cmd};

use crate::layout::Keys;
use crate::options::Options;

const SOURCE: &str = concat!(
    include_str!("lua/prelude.lua"),
    include_str!("lua/alone.lua"),
    // Each run defines its functions anew, which costs more than a short cut does.
    "local function define_verbs()\n",
    include_str!("lua/index.lua"),
    include_str!("lua/queue.lua"),
    include_str!("lua/acquire.lua"),
    include_str!("lua/renew.lua"),
    include_str!("lua/release.lua"),
    include_str!("lua/inspect.lua"),
    "return verbs\nend\n",
    include_str!("lua/batch.lua"),
);

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// One thing to do to one lock.
#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) keys: Keys,
    pub(crate) verb: Verb,
    /// Whether it follows an `ASK` to the node that is importing its slot.
    pub(crate) is_redirected: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Verb {
    Acquire(Claim),
    Renew(Renewal),
    Release {
        id: ClaimId,
        keep_for: Duration,
    },
    /// A release by the text of an id, which may be Redisson's.
    Evict(String),
    Inspect,
    /// The same read for a watch, which can wait for others.
    Watch,
}

/// How a call names the script.
#[derive(Clone, Copy)]
pub(crate) enum Eval {
    ByHash,
    /// The server then caches it, as after `SCRIPT LOAD`.
    BySource,
}

pub(crate) fn load() -> Cmd {
    cmd("SCRIPT").arg("LOAD").arg(SOURCE).take()
}

/// One run of the script. On a cluster, the requests must all be in one slot, and one that is
/// redirected must be alone.
pub(crate) fn call(eval: Eval, options: &Options, listener_id: &str, requests: &[&Request]) -> Cmd {
    let layout = &options.layout;
    let (counter_slot, publish) = if options.is_cluster() {
        (requests[0].keys.slot, "SPUBLISH")
    } else {
        (0, "PUBLISH")
    };
    let mut call = Cmd::with_capacity(8 + 7 * requests.len(), 256 * (1 + requests.len()));
    // An importing node refuses a call that declares several keys unless it has them all.
    let declared_keys = match requests[0].is_redirected {
        true => 1,
        false => 1 + 2 * requests.len(),
    };
    match eval {
        Eval::ByHash => call.arg("EVALSHA").arg(SCRIPT.get_hash()),
        Eval::BySource => call.arg("EVAL").arg(SOURCE),
    };
    call.arg(declared_keys).arg(layout.counter(counter_slot));
    for request in requests {
        call.arg(request.keys.lock()).arg(request.keys.helper());
    }
    call.arg(layout.channel_prefix()).arg(listener_id);
    call.arg(if layout.is_shared_with_redisson() {
        publish
    } else {
        ""
    });
    for request in requests {
        request.verb.write_to(&mut call);
    }
    call
}

impl Verb {
    fn write_to(&self, call: &mut Cmd) {
        match self {
            Self::Acquire(claim) => {
                call.arg(if claim.queues() { "acquire" } else { "try" });
                call.write_arg_fmt(claim.id());
                call.write_arg_fmt(format_args!("{} {}", claim.mode().code(), claim.label()));
                call.arg(millis(claim.granted_lease()));
                call.arg(millis(claim.waiting_lease()));
            }
            Self::Renew(renewal) => {
                call.arg("renew").write_arg_fmt(renewal.claim.id());
                call.arg(renewal.token.get());
                call.arg(millis(renewal.claim.lease()));
                call.arg(renewal.hold_count);
            }
            Self::Release { id, keep_for } => {
                call.arg("release").write_arg_fmt(id);
                call.arg(millis(*keep_for));
            }
            Self::Evict(id) => _ = call.arg("release").arg(id).arg(0),
            Self::Inspect | Self::Watch => _ = call.arg("inspect"),
        }
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_secs() * 1000 + u64::from(duration.subsec_nanos().div_ceil(1_000_000))
}

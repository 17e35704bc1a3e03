//! Where locks and claims are stored, and what their nodes hold.

use std::time::Duration;

use distlock_core::backend::{Claim, Scope};
use distlock_core::{Error, Mode, Name, Result};
use percent_encoding::{percent_decode_str, percent_encode_byte};
use serde::{Deserialize, Serialize};
use zookeeper_client::Stat;

const VERSION: u32 = 1;

/// Curator orders a lock's children by what follows the last of these.
const SEQUENCE_MARK: &str = "lock-";
pub(crate) const SEQUENCE_DIGITS: usize = 10;

/// The data version of a lock's node that distlock made: see [`is_own_lock_node`].
pub(crate) const OWN_LOCK_VERSION: i32 = 1;

/// The paths of one namespace.
pub(crate) struct Layout {
    /// The parent of its locks. Empty for the root.
    base: String,
}

impl Layout {
    pub(crate) fn new(chroot: &str, scope: &Scope) -> Self {
        let base = match scope.namespace() {
            Some(namespace) => format!("{chroot}/@{}", escape(namespace)),
            None => chroot.to_owned(),
        };
        Self { base }
    }

    pub(crate) fn base(&self) -> &str {
        if self.base.is_empty() {
            "/"
        } else {
            &self.base
        }
    }

    /// A path that is neither a lock's nor a namespace's.
    pub(crate) fn scratch(&self) -> String {
        format!("{}/@", self.base)
    }

    /// The node of a move's marker. No name is stored with a bare `%`.
    pub(crate) fn marker(&self) -> String {
        format!("{}/%marker", self.base)
    }

    pub(crate) fn lock(&self, name: &Name) -> String {
        format!("{}/{}", self.base, escape(name))
    }

    /// The path of a claim's node, to which the server appends the sequence number.
    pub(crate) fn claim_prefix(&self, claim: &Claim) -> String {
        let mode = match claim.mode() {
            Mode::Shared => "s".to_owned(),
            Mode::Permits(permits) => format!("p{permits}"),
            _ => "x".to_owned(),
        };
        let (lock, id) = (self.lock(claim.name()), claim.id());
        format!("{lock}/_c_{id}-v{VERSION}-{mode}-{SEQUENCE_MARK}")
    }
}

/// The servers check UTF-16 units, so they refuse all that needs a surrogate pair.
fn is_forbidden(c: char) -> bool {
    c.is_control() || matches!(c, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..)
}

/// Whether the servers take this as one element of a path.
pub(crate) fn is_node_name(text: &str) -> bool {
    !matches!(text, "" | "." | "..") && !text.contains(is_forbidden)
}

/// One path element for any text. It never starts with `@`, which marks a namespace.
fn escape(text: &str) -> String {
    let reserved = matches!(text, "." | ".." | "zookeeper") || text.starts_with('@');
    let mut escaped = String::with_capacity(text.len());
    for (at, c) in text.char_indices() {
        if is_forbidden(c) || c == '/' || c == '%' || (reserved && at == 0) {
            escaped.extend(c.encode_utf8(&mut [0; 4]).bytes().map(percent_encode_byte));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// The lock that a child of the base stands for, if any.
pub(crate) fn lock_name(child: &str) -> Option<Name> {
    let text = percent_decode_str(child).decode_utf8().ok()?;
    Name::new(&text).ok().filter(|name| escape(name) == child)
}

/// Whether distlock made this lock's node, and so may delete it: only distlock writes to the node
/// in the transaction that creates it. Any other may carry someone's data or ACL.
pub(crate) fn is_own_lock_node(stat: &Stat) -> bool {
    stat.version == OWN_LOCK_VERSION && stat.czxid == stat.mzxid && stat.data_length == 0
}

/// What the name of a claim's node says.
pub(crate) struct ClaimNode<'a> {
    pub(crate) name: &'a str,
    pub(crate) sequence: i32,
    /// The claim's id; for another library's claim, the node's name.
    pub(crate) id: &'a str,
    pub(crate) mode: Mode,
    version: u32,
}

impl<'a> ClaimNode<'a> {
    /// `None` for a child that is no claim, or that came after the lock's sequence numbers ran out.
    pub(crate) fn parse(name: &'a str) -> Option<Self> {
        let (head, digits) = name.split_at_checked(name.len().checked_sub(SEQUENCE_DIGITS)?)?;
        let head = head.strip_suffix(SEQUENCE_MARK)?;
        let sequence = digits.parse().ok().filter(|n| (0..i32::MAX).contains(n))?;
        let foreign = Self {
            name,
            sequence,
            id: name,
            mode: Mode::Exclusive,
            version: VERSION,
        };
        let own = || {
            let (id, rest) = head.strip_prefix("_c_")?.split_once("-v")?;
            let (version, mode) = rest.split_once('-')?;
            let mode = match mode.trim_end_matches('-').split_at_checked(1) {
                Some(("s", "")) => Mode::Shared,
                Some(("p", permits)) => Mode::from_code(permits.parse::<u32>().ok()?.into()),
                _ => Mode::Exclusive,
            };
            Some(Self {
                id,
                mode,
                version: version.parse().ok()?,
                ..foreign
            })
        };
        own().or(Some(foreign))
    }

    /// The claims among a lock's children, in arrival order.
    pub(crate) fn queue(children: &'a [String]) -> Vec<Self> {
        let mut queue: Vec<_> = children
            .iter()
            .filter_map(|child| Self::parse(child))
            .collect();
        queue.sort_unstable_by_key(|node| node.sequence);
        queue
    }

    pub(crate) fn check_version(&self) -> Result<()> {
        if self.version <= VERSION {
            return Ok(());
        }
        Err(Error::unsupported(format!(
            "a claim is stored in layout version {}, and this client knows only version {VERSION}: upgrade it",
            self.version
        )))
    }
}

/// The data of a claim's node. It is only ever shown: no grant depends on it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) label: String,
    pub(crate) hold_count: u32,
    /// How long the claim outlives this write, should its process stop there.
    pub(crate) lease_ms: u64,
}

impl Record {
    pub(crate) fn encode(claim: &Claim, hold_count: u32, session_timeout: Duration) -> Vec<u8> {
        let record = Self {
            label: claim.label().to_owned(),
            hold_count,
            lease_ms: claim.lease().min(session_timeout).as_millis() as u64,
        };
        serde_json::to_vec(&record).expect("text and numbers always serialize")
    }

    pub(crate) fn decode(data: &[u8]) -> Option<Self> {
        serde_json::from_slice(data).ok()
    }
}

//! The names of keys and channels. The scripts in `lua/` say what the keys hold.

use std::sync::LazyLock;

use distlock_core::Name;
use uuid::Uuid;

const SLOTS: usize = 16384;

/// Names and namespaces hold no control characters, so neither of these can be forged.
const HELPER_MARK: char = '\x01';
const NAMESPACE_END: char = '\x1f';

/// The length of what a helper key has in front of its lock's key: the mark and `{tttt}`.
const HELPER_PREFIX_BYTES: usize = 7;

/// A cluster's hash slot.
pub(crate) type Slot = u16;

pub(crate) const MARKER_SLOT: Slot = 0;

/// Where one namespace keeps its locks.
#[derive(Debug)]
pub(crate) struct Layout {
    prefix: String,
    channel_prefix: String,
}

/// The two keys of one lock, which are in the same slot.
#[derive(Debug)]
pub(crate) struct Keys {
    helper: String,
    pub(crate) slot: Slot,
}

impl Layout {
    pub(crate) fn new(namespace: Option<&str>) -> Self {
        let prefix = namespace.map_or_else(String::new, |name| format!("{name}{NAMESPACE_END}"));
        Self {
            channel_prefix: format!("distlock:{prefix}"),
            prefix,
        }
    }

    pub(crate) fn keys(&self, name: &str) -> Keys {
        let mut helper = self.helper_key(0, name);
        let slot = slot_of(&helper[HELPER_PREFIX_BYTES..]);
        helper.replace_range(2..HELPER_PREFIX_BYTES - 1, tag_of(slot));
        Keys { helper, slot }
    }

    /// The key of the last token. It is the helper key of the empty name, which no lock has.
    pub(crate) fn counter(&self, slot: Slot) -> String {
        self.helper_key(slot, "")
    }

    /// The key of a move's marker. It is the helper key of a name that no lock can have.
    pub(crate) fn marker(&self) -> String {
        self.helper_key(MARKER_SLOT, "\x02marker")
    }

    /// A client's channel is this, followed by the id of its listener.
    pub(crate) fn channel_prefix(&self) -> &str {
        &self.channel_prefix
    }

    pub(crate) fn namespace(&self) -> Option<&str> {
        self.prefix.strip_suffix(NAMESPACE_END)
    }

    /// Redisson knows no namespaces, so only locks outside them are shared with it.
    pub(crate) fn is_shared_with_redisson(&self) -> bool {
        self.prefix.is_empty()
    }

    /// A `SCAN` pattern for the helper keys of the names that start with `prefix`.
    pub(crate) fn helper_pattern(&self, prefix: &str) -> String {
        let mut pattern = format!("{HELPER_MARK}{{????}}");
        for character in self.prefix.chars().chain(prefix.chars()) {
            if r"*?[]\".contains(character) {
                pattern.push('\\');
            }
            pattern.push(character);
        }
        pattern + "*"
    }

    /// The lock that a helper key belongs to, if it is one of this namespace.
    pub(crate) fn name_of(&self, helper: &[u8]) -> Option<Name> {
        let lock = str::from_utf8(helper.get(HELPER_PREFIX_BYTES..)?).ok()?;
        Name::new(lock.strip_prefix(&self.prefix)?).ok()
    }

    fn helper_key(&self, slot: Slot, name: &str) -> String {
        let mut key = String::with_capacity(HELPER_PREFIX_BYTES + self.prefix.len() + name.len());
        key.push(HELPER_MARK);
        key.extend(["{", tag_of(slot), "}", &self.prefix, name]);
        key
    }
}

impl Keys {
    /// The hash of holders.
    pub(crate) fn lock(&self) -> &str {
        &self.helper[HELPER_PREFIX_BYTES..]
    }

    /// Everything that Redisson's layout has no room for.
    pub(crate) fn helper(&self) -> &str {
        &self.helper
    }
}

/// Whether a field is `<uuid>:<number>`. Redisson's number is a thread's id, which can be negative.
pub(crate) fn is_holder_id(field: &str) -> bool {
    field.split_once(':').is_some_and(|(process, number)| {
        process.parse::<Uuid>().is_ok() && number.parse::<i128>().is_ok()
    })
}

/// Where Redisson announces that it has released a lock.
pub(crate) fn redisson_channel(name: &str) -> String {
    if name.contains('{') {
        format!("redisson_lock__channel:{name}")
    } else {
        format!("redisson_lock__channel:{{{name}}}")
    }
}

/// The slot of a key or a shard channel, by the rule of the cluster specification.
pub(crate) fn slot_of(key: &str) -> Slot {
    let tag = key
        .split_once('{')
        .and_then(|(_, rest)| rest.split_once('}'))
        .map(|(tag, _)| tag)
        .filter(|tag| !tag.is_empty());
    hash(tag.unwrap_or(key).as_bytes())
}

fn hash(bytes: &[u8]) -> Slot {
    crc16::State::<crc16::XMODEM>::calculate(bytes) % SLOTS as Slot
}

/// The alphabetically first word of four lower-case letters that hashes to the slot.
///
/// Putting braces around the name itself would not do, because names can hold braces.
fn tag_of(slot: Slot) -> &'static str {
    static TAGS: LazyLock<Vec<[u8; 4]>> = LazyLock::new(|| {
        let mut tags = vec![[0; 4]; SLOTS];
        let (mut word, mut missing) = (*b"aaaa", SLOTS);
        while missing > 0 {
            let tag = &mut tags[usize::from(hash(&word))];
            if tag[0] == 0 {
                (*tag, missing) = (word, missing - 1);
            }
            let mut place = 3;
            while word[place] == b'z' {
                word[place] = b'a';
                place -= 1;
            }
            word[place] += 1;
        }
        tags
    });
    str::from_utf8(&TAGS[usize::from(slot)]).expect("tags are ASCII")
}

//! The keys and values that stand for claims.
//!
//! A claim is the key `<name>/<suffix>`, or `/<namespace>/<name>/<suffix>`. Names and
//! namespaces have `/` escaped and cannot be empty, so no lock's prefix covers another's.

use std::borrow::Cow;
use std::time::{Duration, UNIX_EPOCH};

use distlock_core::backend::{Claim, ClaimId};
use distlock_core::{Error, Mode, Name, Result};
use etcd_client::{GetResponse, KeyValue};
use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

const VERSION: u32 = 1;

/// Where one namespace's keys are.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    root: String,
}

impl Layout {
    pub(crate) fn new(key_prefix: &str, namespace: Option<&str>) -> Self {
        let namespace = namespace.map(|namespace| format!("/{}/", escape(namespace)));
        Self {
            root: key_prefix.to_owned() + &namespace.unwrap_or_default(),
        }
    }

    /// What all its keys start with.
    pub(crate) fn root(&self) -> &str {
        &self.root
    }

    /// The key of a move's marker. No name is stored with a bare `%`.
    pub(crate) fn marker(&self) -> String {
        format!("{}%marker", self.root)
    }

    /// What the keys of all locks whose names start with `text` start with.
    pub(crate) fn names_from(&self, text: &str) -> Vec<u8> {
        [self.root.as_bytes(), escape(text).as_bytes()].concat()
    }

    /// What the keys of one lock's claims start with.
    pub(crate) fn prefix(&self, name: &Name) -> Vec<u8> {
        [self.root.as_bytes(), escape(name).as_bytes(), b"/"].concat()
    }

    pub(crate) fn key(&self, name: &Name, suffix: Uuid) -> Vec<u8> {
        format!("{}{}/{}", self.root, escape(name), suffix.simple()).into_bytes()
    }

    /// The key up to the `/` after its name, and that name if a lock could have it.
    pub(crate) fn split<'k>(&self, key: &'k [u8]) -> Option<(&'k [u8], Option<Name>)> {
        let rest = key.strip_prefix(self.root.as_bytes())?;
        let stored = &rest[..rest.iter().position(|&byte| byte == b'/')?];
        let text = percent_decode(stored).decode_utf8().ok();
        let name = text
            .filter(|text| escape(text).as_bytes() == stored)
            .and_then(|text| Name::new(&text).ok());
        Some((&key[..self.root.len() + stored.len()], name))
    }
}

/// Escapes no more than it must, so that `etcdctl lock` takes most names as they are.
fn escape(text: &str) -> Cow<'_, str> {
    if text.contains(['%', '/']) {
        text.replace('%', "%25").replace('/', "%2F").into()
    } else {
        text.into()
    }
}

/// A claim's value. The order of the fields is part of the layout: see [`value_head`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    distlock: u32,
    mode: i64,
    /// Zero if the claim was released and stays for its minimum hold.
    pub(crate) holds: u32,
    pub(crate) id: String,
    /// Milliseconds since 1970 on its client's clock, for people to read.
    since: u64,
    pub(crate) label: String,
}

impl Record {
    /// `None` for a value that distlock did not write.
    fn read(value: &[u8]) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            distlock: u32,
        }

        let record = serde_json::from_slice::<Self>(value).ok();
        let record =
            record.filter(|record| value.starts_with(value_head(record.mode()).as_bytes()));
        if record.is_none()
            && let Ok(Versioned { distlock: found }) = serde_json::from_slice(value)
            && found > VERSION
        {
            return Err(Error::unsupported(format!(
                "a claim is stored in layout version {found}, and this client knows only version \
                 {VERSION}: upgrade distlock"
            )));
        }
        Ok(record)
    }

    fn mode(&self) -> Mode {
        Mode::from_code(self.mode)
    }

    /// By the wall clocks of its client and of this one.
    pub(crate) fn age(&self) -> Duration {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        now.saturating_sub(Duration::from_millis(self.since))
    }

    pub(crate) fn to_value(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("numbers and a string can be written as JSON")
    }
}

/// The same arguments always give the same bytes, so a transaction can compare with them.
pub(crate) fn value(claim: &Claim, holds: u32) -> Vec<u8> {
    let since = claim.created_at().duration_since(UNIX_EPOCH);
    let record = Record {
        distlock: VERSION,
        mode: claim.mode().code(),
        holds,
        id: claim.id().to_string(),
        since: since.map_or(0, |since| since.as_millis() as u64),
        label: claim.label().to_owned(),
    };
    record.to_value()
}

/// What the values of all claims in this mode start with, and no others.
pub(crate) fn value_head(mode: Mode) -> String {
    format!(r#"{{"distlock":{VERSION},"mode":{},"#, mode.code())
}

/// A claim as it is stored.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) key: Vec<u8>,
    /// The key's create revision.
    pub(crate) token: i64,
    /// The revision of its last write.
    pub(crate) changed_at: i64,
    pub(crate) lease: i64,
    /// `None` for another library's claim.
    pub(crate) record: Option<Record>,
}

impl Entry {
    pub(crate) fn read(stored: KeyValue) -> Result<Self> {
        Ok(Self {
            token: stored.create_revision(),
            changed_at: stored.mod_revision(),
            lease: stored.lease(),
            record: Record::read(stored.value())?,
            key: stored.into_key_value().0,
        })
    }

    pub(crate) fn mode(&self) -> Mode {
        self.record.as_ref().map_or(Mode::Exclusive, Record::mode)
    }

    pub(crate) fn claim_id(&self) -> Option<ClaimId> {
        self.record.as_ref()?.id.parse().ok()
    }

    pub(crate) fn is_released(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.holds == 0)
    }
}

/// All of one lock's claims at one revision, in arrival order.
#[derive(Debug)]
pub(crate) struct Snapshot {
    pub(crate) revision: i64,
    pub(crate) entries: Vec<Entry>,
}

impl Snapshot {
    pub(crate) fn read(mut range: GetResponse) -> Result<Self> {
        let stored = range.take_kvs().into_iter();
        let mut entries = stored.map(Entry::read).collect::<Result<Vec<_>>>()?;
        entries.sort_by_key(|entry| entry.token);
        Ok(Self {
            revision: range.header().map_or(0, |header| header.revision()),
            entries,
        })
    }

    pub(crate) fn modes(&self) -> impl Iterator<Item = Mode> {
        self.entries.iter().map(Entry::mode)
    }
}

//! What a ticket says, and its text.
//!
//! The text is `distlock.` and then, in URL-safe Base64, some lines and their CRC-32. Tabs separate a
//! line's fields, and an empty field stands for none. Times are in milliseconds.
//!
//! ```text
//! version
//! lease  token base  kind of store  namespace  CRC-32 of each address...
//! name   claim id    token          end of the minimum hold  end of the maximum hold    (each lock)
//! ```

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use crc::{CRC_32_ISCSI, Crc};

use crate::backend::{ClaimId, StoreIdentity};
use crate::{Error, Limits, Name, Result, Token};

const PREFIX: &str = "distlock.";
const VERSION: &str = "1";
const CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// A held lock as one line of text, with which any process can renew or release it.
///
/// [`Guard::into_ticket`](crate::Guard::into_ticket) makes one, `to_string` gives its text, and
/// `parse` reads that back. The text has only letters, digits, `.`, `-` and `_`, and no password.
/// It stays the same through renewals. Dropping a ticket releases nothing.
///
/// ```
/// # use std::time::Duration;
/// # use distlock_core::{Client, MemoryStore, Ticket};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> distlock_core::Result<()> {
/// # let store = MemoryStore::new();
/// # let (first_step, last_step) = (Client::new(store.clone())?, Client::new(store)?);
/// let guard = first_step.lock("deploy").lease(Duration::from_secs(1800)).acquire().await?;
/// let text = guard.into_ticket().await?.to_string();
///
/// let ticket: Ticket = text.parse()?;
/// last_step.release_ticket(&ticket).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "without its ticket, the lock stays taken until its lease runs out"]
pub struct Ticket {
    pub(super) issuer: Issuer,
    pub(super) lease: Duration,
    pub(super) token_base: i64,
    /// At least one, in the order in which the caller listed the names.
    pub(super) claims: Vec<TicketClaim>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TicketClaim {
    pub(super) name: Name,
    pub(super) id: ClaimId,
    /// As the store has it, without the token base.
    pub(super) token: Token,
    /// As an age of the claim, which the store tells every process alike.
    pub(super) min_hold_ends: Option<Duration>,
    /// The same.
    pub(super) max_hold_ends: Option<Duration>,
}

/// A store's identity, with its addresses hashed so that a log does not show them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Issuer {
    /// Empty if the store gave no identity.
    kind: String,
    namespace: String,
    addresses: Vec<u32>,
}

impl Ticket {
    /// The lock's name; of several, the first listed.
    pub fn name(&self) -> &str {
        &self.claims[0].name
    }

    /// The fencing token that the guard had; of several locks, that of the first listed.
    pub fn token(&self) -> Token {
        self.token_of(&self.claims[0])
    }

    /// Each name with its token, in the order listed.
    pub fn tokens(&self) -> impl Iterator<Item = (&str, Token)> {
        (self.claims.iter()).map(|claim| (claim.name.as_str(), self.token_of(claim)))
    }

    /// How long the lock lasts after each renewal, unless its maximum hold ends first.
    pub fn lease(&self) -> Duration {
        self.lease
    }

    fn token_of(&self, claim: &TicketClaim) -> Token {
        Token::new(claim.token.get().saturating_add(self.token_base))
    }

    fn write(&self) -> String {
        let Issuer {
            kind, namespace, ..
        } = &self.issuer;
        let (lease, base) = (self.lease.as_millis(), self.token_base);
        let mut text = format!("{VERSION}\n{lease}\t{base}\t{kind}\t{namespace}");
        text.extend(self.issuer.addresses.iter().map(|it| format!("\t{it}")));
        for claim in &self.claims {
            let [min, max] = [claim.min_hold_ends, claim.max_hold_ends]
                .map(|end| end.map_or(String::new(), |end| end.as_millis().to_string()));
            let TicketClaim {
                name, id, token, ..
            } = claim;
            text += &format!("\n{name}\t{id}\t{token}\t{min}\t{max}");
        }
        text
    }

    /// Reads the lines after the version.
    fn read(text: &str) -> Option<Self> {
        let mut lines = text.lines().map(|line| Vec::from_iter(line.split('\t')));
        let [lease, token_base, kind, namespace, ref addresses @ ..] = lines.next()?[..] else {
            return None;
        };
        let addresses = addresses.iter().map(|it| it.parse().ok());
        let ticket = Self {
            issuer: Issuer {
                kind: kind.to_owned(),
                namespace: namespace.to_owned(),
                addresses: addresses.collect::<Option<_>>()?,
            },
            lease: Duration::from_millis(lease.parse().ok()?),
            token_base: token_base.parse().ok()?,
            claims: lines.map(TicketClaim::read).collect::<Option<_>>()?,
        };
        let lease_is_valid = (Limits::MIN_LEASE..=Limits::MAX_LEASE).contains(&ticket.lease);
        (lease_is_valid && !ticket.claims.is_empty()).then_some(ticket)
    }
}

impl TicketClaim {
    fn read(fields: Vec<&str>) -> Option<Self> {
        let [name, id, token, min, max] = fields[..] else {
            return None;
        };
        let end = |text: &str| match text {
            "" => Some(None),
            _ => text.parse().ok().map(Duration::from_millis).map(Some),
        };
        Some(Self {
            name: Name::new(name).ok()?,
            id: id.parse().ok()?,
            token: token.parse().ok()?,
            min_hold_ends: end(min)?,
            max_hold_ends: end(max)?,
        })
    }
}

impl Issuer {
    pub(super) fn new(identity: Option<StoreIdentity>) -> Self {
        identity.map_or_else(Self::default, |identity| Self {
            kind: identity.kind,
            namespace: identity.namespace.unwrap_or_default(),
            addresses: (identity.addresses.iter())
                .map(|address| CRC.checksum(address.as_bytes()))
                .collect(),
        })
    }

    /// Why a ticket of this issuer is not for the store `here`, if they are known to differ.
    pub(super) fn mismatch(&self, here: &Self) -> Option<Error> {
        let in_words = |namespace: &str| match namespace {
            "" => "no namespace".to_owned(),
            _ => format!("the namespace {namespace:?}"),
        };
        let cause = if self.kind.is_empty() || here.kind.is_empty() {
            return None;
        } else if self.kind != here.kind {
            let (its, ours) = (self.kind.escape_debug(), &here.kind);
            format!("the ticket is for another store: {its}, not {ours}")
        } else if self.namespace != here.namespace {
            let (its, ours) = (in_words(&self.namespace), in_words(&here.namespace));
            format!("the ticket has {its}, and this client has {ours}")
        } else if !self.addresses.iter().any(|it| here.addresses.contains(it)) {
            "the ticket seems to be for another store: it was acquired at another address, and \
             its lock is not here"
                .to_owned()
        } else {
            return None;
        };
        Some(for_another_store(&cause))
    }
}

pub(super) fn for_another_store(cause: &str) -> Error {
    Error::invalid(format!("{cause}; use the URL that it was acquired with"))
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&seal(&self.write()))
    }
}

impl FromStr for Ticket {
    type Err = Error;

    /// Ignores white space around the text. No error repeats it, as it may be a misplaced secret.
    fn from_str(text: &str) -> Result<Self> {
        let encoded = match text.trim() {
            "" => Err(Error::invalid(
                "the ticket is empty; check that the step which acquires the lock passed it on",
            )),
            text => text.strip_prefix(PREFIX).ok_or_else(|| {
                Error::invalid(format!(
                    "this is not a ticket, or is a damaged one; pass the text that acquiring the \
                     lock gave, which starts with {PREFIX:?}"
                ))
            }),
        }?;
        let damaged = || Error::invalid("the ticket is damaged; pass it on whole and unchanged");
        let lines = unseal(encoded).ok_or_else(damaged)?;
        match lines.split_once('\n').ok_or_else(damaged)? {
            (VERSION, rest) => Self::read(rest).ok_or_else(damaged),
            (version, _) => Err(Error::unsupported(format!(
                "the ticket has version {}, and this client knows only version {VERSION}: upgrade \
                 distlock",
                version.escape_debug()
            ))),
        }
    }
}

fn seal(lines: &str) -> String {
    let checksum = CRC.checksum(lines.as_bytes()).to_le_bytes();
    PREFIX.to_owned() + &URL_SAFE_NO_PAD.encode([lines.as_bytes(), &checksum].concat())
}

fn unseal(encoded: &str) -> Option<String> {
    let bytes = URL_SAFE_NO_PAD.decode(encoded).ok()?;
    let (lines, checksum) = bytes.split_last_chunk()?;
    let lines = str::from_utf8(lines).ok()?;
    (CRC.checksum(lines.as_bytes()).to_le_bytes() == *checksum).then(|| lines.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    const CLAIM: &str = "déploy $(x) 'a'\t0b6e7c52-61d4-4f0e-9a37-5c1f0d2e8b90:7\t41\t\t60000";

    fn sample() -> String {
        seal(&format!("1\n30000\t100\tRedis\tshop\t17\t18\n{CLAIM}"))
    }

    fn refusal(text: &str) -> Error {
        text.parse::<Ticket>().expect_err(text)
    }

    #[test]
    fn version_1_reads_back_and_is_safe_in_a_shell() {
        let text = sample();
        let ticket: Ticket = format!(" {text}\r\n").parse().unwrap();
        assert_eq!(ticket.to_string(), text);
        assert_eq!(
            (ticket.name(), ticket.token().get()),
            ("déploy $(x) 'a'", 141)
        );
        assert_eq!(ticket.lease(), Duration::from_secs(30));
        assert!(
            text.chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        );
    }

    #[test]
    fn any_changed_missing_or_added_character_is_damage() {
        let text = sample();
        for at in 1..text.len() {
            let (head, tail) = text.split_at(at);
            let mut damaged = vec![head.to_owned(), format!("{head}{}", &tail[1..])];
            for other in ('0'..='z').filter(|&other| !tail.starts_with(other)) {
                damaged.push(format!("{head}{other}{}", &tail[1..]));
                damaged.push(format!("{head}{other}{tail}"));
            }
            for error in damaged.iter().map(|text| refusal(text)) {
                assert_eq!(error.kind(), ErrorKind::Invalid);
                assert!(error.to_string().contains("damaged"), "{error}");
            }
        }
    }

    #[test]
    fn a_right_checksum_does_not_excuse_wrong_fields() {
        for lines in [
            "1\n30000\t0\t\t".to_owned(),
            format!("1\n0\t0\t\t\n{CLAIM}"),
            format!("1\n{}\t0\t\t\n{CLAIM}", u64::MAX),
            format!("1\n30000\t0\t\t\n\u{1b}{CLAIM}"),
        ] {
            assert_eq!(refusal(&seal(&lines)).kind(), ErrorKind::Invalid);
        }
    }

    #[test]
    fn other_text_is_named_and_not_repeated() {
        assert!(refusal("\n").to_string().contains("empty"));
        assert!(
            !refusal("redis://:secret@host")
                .to_string()
                .contains("secret")
        );
        assert_eq!(refusal(&seal("2\nnew")).kind(), ErrorKind::Unsupported);
    }

    #[test]
    fn stores_differ_by_kind_namespace_or_all_their_addresses() {
        let issuer = |kind, namespace, addresses: &str| {
            let addresses = addresses.split(',').map(str::to_owned);
            Issuer::new(Some(StoreIdentity::new(kind, namespace, addresses)))
        };
        let ours = issuer("etcd", Some("shop"), "a,b");
        let cause = |other| ours.mismatch(&other).map(|error| error.to_string());
        assert_eq!(cause(issuer("etcd", Some("shop"), "c,b")), None);
        assert_eq!(cause(Issuer::new(None)), None);
        for (other, words) in [
            (issuer("Redis", Some("shop"), "a,b"), "etcd, not Redis"),
            (issuer("etcd", None, "a,b"), "no namespace"),
            (issuer("etcd", Some("shop"), "c"), "another address"),
        ] {
            assert!(cause(other).unwrap().contains(words));
        }
    }
}

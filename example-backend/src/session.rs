//! A lock's record in memcached, and the atomic steps that read and change it.
//!
//! Every write gives an item a new version, which memcached calls its CAS value. A write that names
//! a version fails if the item has changed since, and that makes a read and a write one step.

use std::str::FromStr;

use distlock_core::backend::{Claim, ClaimId, Credentials, Dialer, async_trait};
use distlock_core::{Error, Result, Token};

use crate::connection::Connection;

/// Memcached counts its uptime from 2. Once it shows 4, the server's next start is in a later second.
const LEAST_UPTIME: i64 = 4;

/// Far more than the writes that a server can make in a second.
const TOKENS_PER_SECOND: i64 = 1_000_000_000;

/// A server's host and port.
pub(crate) struct Address(pub(crate) String);

/// A connection to one run of a server.
pub(crate) struct Session {
    connection: Connection,
    /// Versions start again at each run. Added to this, they are above those of all earlier runs.
    first_token: i64,
}

/// A live claim. It is stored as `ID`, and from its first renewal as `ID TOKEN`.
pub(crate) struct Record {
    pub(crate) id: ClaimId,
    pub(crate) token: Token,
    version: i64,
    seconds_left: u64,
}

#[async_trait]
impl Dialer for Address {
    type Connection = Session;

    fn server(&self) -> String {
        format!("memcached at {}", self.0)
    }

    async fn dial(&self, _credentials: Credentials) -> Result<Session> {
        let opened = Connection::open(&self.0).await;
        let connection = opened.map_err(|cause| Error::network(&cause))?;
        let stats = connection.ask("stats").await?;
        let stat = |name| number::<i64>(stats.iter().map(String::as_str), name);
        let (now, uptime) = (stat("STAT time ")?, stat("STAT uptime ")?);
        if uptime < LEAST_UPTIME {
            return Err(Error::unavailable("the server has only just started"));
        }
        Ok(Session {
            connection,
            first_token: (now - uptime) * TOKENS_PER_SECOND,
        })
    }

    fn is_open(&self, session: &Session) -> bool {
        session.connection.is_open()
    }
}

impl Session {
    /// Stores the claim and gives its token, unless the key is taken.
    pub(crate) async fn add(&self, key: &str, claim: &Claim, ttl: u64) -> Result<Option<Token>> {
        let id = claim.id().to_string();
        let command = format!("ms {key} {} ME T{ttl} c\r\n{id}", id.len());
        let Some(reply) = self.ask(&command).await? else {
            return Ok(None);
        };
        let version: i64 = number(reply[0].split(' '), "c")?;
        Ok(Some(Token::new(self.first_token + version)))
    }

    pub(crate) async fn read(&self, key: &str) -> Result<Option<Record>> {
        let Some(reply) = self.ask(&format!("mg {key} v c t")).await? else {
            return Ok(None);
        };
        let [header, value] = &reply[..] else {
            return Err(unexpected(&reply[0]));
        };
        let version = number(header.split(' '), "c")?;
        let (id, token) = match value.split_once(' ') {
            Some((id, token)) => (id, token.parse().map_err(|_| unexpected(value))?),
            None => (value.as_str(), self.first_token + version),
        };
        Ok(Some(Record {
            id: id.parse()?,
            token: Token::new(token),
            version,
            seconds_left: number(header.split(' '), "t")?,
        }))
    }

    /// Has the record live for at least `ttl` seconds. False if it has changed since it was read.
    pub(crate) async fn extend(&self, key: &str, record: &Record, ttl: u64) -> Result<bool> {
        // A late request must not move the deadline earlier.
        let ttl = ttl.max(record.seconds_left);
        let (value, version) = (format!("{} {}", record.id, record.token), record.version);
        let command = format!("ms {key} {} C{version} T{ttl}\r\n{value}", value.len());
        Ok(self.ask(&command).await?.is_some())
    }

    /// False if the record has changed since it was read.
    pub(crate) async fn remove(&self, key: &str, record: &Record) -> Result<bool> {
        let command = format!("md {key} C{}", record.version);
        Ok(self.ask(&command).await?.is_some())
    }

    /// The reply, or `None` if the item is not as the command requires.
    async fn ask(&self, command: &str) -> Result<Option<Vec<String>>> {
        let reply = self.connection.ask(command).await?;
        match reply[0].split(' ').next() {
            Some("HD" | "VA") => Ok(Some(reply)),
            Some("EN" | "EX" | "NF" | "NS") => Ok(None),
            _ => Err(unexpected(&reply[0])),
        }
    }
}

/// The number after `prefix`, in the first field that has one.
fn number<'a, T: FromStr>(mut fields: impl Iterator<Item = &'a str>, prefix: &str) -> Result<T> {
    let found = fields.find_map(|field| field.strip_prefix(prefix)?.parse().ok());
    found.ok_or_else(|| Error::invalid(format!("the server's reply lacks {prefix:?}")))
}

fn unexpected(line: &str) -> Error {
    Error::unavailable(format!("the server answered {line:?}"))
}

//! Points the ports that servers announce at the proxy's listeners.

use std::io;
use std::net::SocketAddr;

const DIGITS: usize = 5;

pub(super) struct Rewrite {
    /// A bare number could be a lease or a token, so only one after a prefix is taken for a port.
    prefixes: Vec<String>,
    ports: Vec<(String, String)>,
}

impl Rewrite {
    pub(super) fn new(
        prefixes: &[&str],
        from: &[SocketAddr],
        to: &[SocketAddr],
    ) -> io::Result<Self> {
        let digits = |address: &SocketAddr| address.port().to_string();
        if !prefixes.is_empty() && from.iter().chain(to).any(|it| digits(it).len() != DIGITS) {
            return Err(io::Error::other("only five-digit ports can be rewritten"));
        }
        Ok(Self {
            prefixes: prefixes.iter().map(|&prefix| prefix.to_owned()).collect(),
            ports: from.iter().map(digits).zip(to.iter().map(digits)).collect(),
        })
    }

    pub(super) fn apply(&self, reply: &mut [u8]) {
        if self.prefixes.is_empty() {
            return;
        }
        let mut start = 0;
        while start < reply.len() {
            let (before, rest) = reply.split_at_mut(start);
            let length = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
            let number = &mut rest[..length];
            if length == DIGITS
                && self
                    .prefixes
                    .iter()
                    .any(|prefix| before.ends_with(prefix.as_bytes()))
                && let Some((_, to)) = self
                    .ports
                    .iter()
                    .find(|(from, _)| from.as_bytes() == number)
            {
                number.copy_from_slice(to.as_bytes());
            }
            start += length + 1;
        }
    }
}

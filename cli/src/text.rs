//! Text for a terminal, which stored text must not be able to control.

use std::io::{self, Write};

/// A line on stderr. If stderr has gone, the lock must still be released, so this cannot fail.
pub(crate) fn say(message: &str) {
    _ = io::stderr().write_all(format!("distlock: {}\n", printable(message)).as_bytes());
}

pub(crate) fn printable(text: &str) -> String {
    escape(text, |c| c.escape_default().to_string())
}

/// JSON escapes only some of the characters that a terminal obeys.
pub(crate) fn printable_json(value: &serde_json::Value) -> String {
    escape(&value.to_string(), |c| format!("\\u{:04x}", u32::from(c)))
}

fn escape(text: &str, spell: impl Fn(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders_the_line = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders_the_line {
            escaped += &spell(c);
        } else {
            escaped.push(c);
        }
    }
    escaped
}

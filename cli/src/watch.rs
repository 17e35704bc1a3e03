//! `watch`.

use std::io::{self, Write};

use distlock::moving::open_lazy_unchecked;
use distlock::{ClaimStatus, Client, ErrorKind, LockStatus};

use crate::exit::{Outcome, SUCCESS};
use crate::report;
use crate::text::{printable, printable_json};

pub(crate) async fn watch(url: &str, name: &str, json: bool) -> Outcome {
    let client = Client::builder(open_lazy_unchecked(&url.parse()?)?).build()?;
    let mut states = client.watch(name);
    while let Some(state) = states.next().await {
        let line = match state {
            Ok(lock) if json => printable_json(&report::json(&lock)),
            Ok(lock) => printable(&sentence(&lock)),
            Err(error) if error.kind() != ErrorKind::Unavailable => return Err(error.into()),
            // Also on stdout, so that its last line does not go on naming a holder.
            Err(error) if json => printable_json(&report::json_of_outage(name, &error)),
            Err(error) => printable(&format!("{error:#}")),
        };
        // Rust flushes stdout at each line, even into a pipe.
        writeln!(io::stdout(), "{line}")?;
    }
    Ok(SUCCESS)
}

fn sentence(lock: &LockStatus) -> String {
    let holders = Vec::from_iter(lock.holders.iter().map(describe));
    match lock.is_free() {
        true => format!("{} is free", lock.name),
        false => format!("{} is held by {}", lock.name, holders.join(", ")),
    }
}

fn describe(holder: &ClaimStatus) -> String {
    let token = (holder.token).map_or(String::new(), |token| format!(" with token {token}"));
    let released = match holder.hold_count {
        0 => " (released, but kept for its minimum hold)",
        _ => "",
    };
    format!("{}{token}{released}", report::who(holder))
}

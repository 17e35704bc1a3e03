//! `status`, `list`, `force-release` and `token-base`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use distlock::backend::StoreUrl;
use distlock::moving::{open_unchecked, token_base_between};
use distlock::{Client, Token};

use crate::exit::{FAILED, Failure, Outcome, SUCCESS};
use crate::report;
use crate::text::{printable, printable_json};

/// An operator can look at a store that a move has retired, and can work out a new base for one.
async fn connect(url: &str) -> distlock::Result<Client> {
    Client::builder(open_unchecked(&url.parse()?).await?).build()
}

pub(crate) fn print(text: &str) -> Outcome {
    writeln!(io::stdout(), "{text}")?;
    Ok(SUCCESS)
}

pub(crate) async fn status(url: &str, name: &str, json: bool) -> Outcome {
    let lock = connect(url).await?.status(name).await?;
    print(&if json {
        printable_json(&report::json(&lock))
    } else if lock.is_free() {
        format!("{} is free", printable(name))
    } else {
        report::table([&lock])
    })
}

pub(crate) async fn list(url: &str, prefix: String, json: bool) -> Outcome {
    let mut listing = connect(url).await?.list(prefix);
    // Stores list in their own order, and may repeat a lock.
    let mut locks = BTreeMap::new();
    while let Some(page) = listing.next_page().await? {
        locks.extend(page.into_iter().map(|lock| (lock.name.clone(), lock)));
    }
    print(&if json {
        let each: Vec<_> = locks
            .values()
            .map(|lock| printable_json(&report::json(lock)))
            .collect();
        format!("[{}]", each.join(",\n"))
    } else {
        report::table(locks.values())
    })
}

pub(crate) async fn force_release(url: &str, name: &str, token: Option<Token>) -> Outcome {
    let removed = connect(url).await?.force_release(name, token).await?;
    let with_token = |token: Option<Token>| {
        token
            .map(|token| format!(" with token {token}"))
            .unwrap_or_default()
    };
    if removed.is_empty() {
        return Err(Failure::new(
            FAILED,
            format!("{name} has no holder{}", with_token(token)),
        ));
    }
    for holder in &removed {
        print(&printable(&format!(
            "removed {}{}",
            report::who(holder),
            with_token(holder.token)
        )))?;
    }
    Ok(SUCCESS)
}

pub(crate) async fn token_base(old_url: &str, new_url: &str) -> Outcome {
    let present_base = StoreUrl::parse(new_url)?.scope().token_base();
    let old = present_token(old_url).await?;
    let new = present_token(new_url).await?.get() - present_base;
    print(&token_base_between(old, Token::new(new))?.to_string())
}

/// A store's tokens rise across all its locks, so any new grant shows where they stand.
async fn present_token(url: &str) -> distlock::Result<Token> {
    let probe = connect(url)
        .await?
        .lock("distlock-token-base")
        .shared()
        .wait(Duration::from_secs(5));
    Ok(probe.run(|hold| async move { hold.token() }).await?)
}

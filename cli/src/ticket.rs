//! `acquire`, `renew` and `release`: a lock that outlives the command that took it.

use std::io::{self, Write};

use distlock::{Ticket, connect};

use crate::args::AcquireArgs;
use crate::exit::{Failure, Outcome, SUCCESS, USAGE};
use crate::text::say;
use crate::wait::Wait;

pub(crate) async fn acquire(url: &str, args: &AcquireArgs) -> Outcome {
    let mut wait = Wait::begin(&args.lock, None)?;
    let client = wait.connect(url).await?;
    // The library would say so only after the wait.
    if !client.limits().tickets {
        return Err(Failure::new(
            USAGE,
            "this store has no tickets, since its locks end with their process; \
             put the steps in one `distlock run`",
        ));
    }
    let names: Vec<_> = args.lock.names.iter().collect();
    let holdings = wait.inherited(&client).await?;
    if let Some(name) = names.iter().find(|name| holdings.token(name).is_some()) {
        return Err(Failure::new(
            USAGE,
            format!(
                "an outer run holds {name:?}, so this would wait on itself; use `distlock run` here"
            ),
        ));
    }
    let guard = wait
        .take(&client, &names, |lock| lock.lease(args.lease))
        .await?;
    let ticket = wait
        .unless_signalled(&client, guard.into_ticket())
        .await??;
    if let Err(error) = writeln!(io::stdout(), "{ticket}") {
        // Nobody else has the ticket.
        if let Err(error) = client.release_ticket(&ticket).await {
            say(&format!("{error:#}; the lock is left to expire"));
        }
        return Err(error.into());
    }
    Ok(SUCCESS)
}

/// The ticket is parsed here, since clap would repeat a bad one, which may be a misplaced secret.
pub(crate) async fn renew(url: &str, ticket: &str) -> Outcome {
    let ticket: Ticket = ticket.parse()?;
    connect(url).await?.renew_ticket(&ticket).await?;
    Ok(SUCCESS)
}

pub(crate) async fn release(url: &str, ticket: &str) -> Outcome {
    let ticket: Ticket = ticket.parse()?;
    connect(url).await?.release_ticket(&ticket).await?;
    Ok(SUCCESS)
}

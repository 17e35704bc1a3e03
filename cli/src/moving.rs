//! `move`. Only a URL goes to the stdout of `start` and `finish`, so that a script can use it.

use distlock::moving::{self, MoveStatus, MoveStep};

use crate::admin::print;
use crate::args::MoveCommand;
use crate::exit::{Outcome, SUCCESS};
use crate::report;
use crate::store::for_other_processes;
use crate::text::say;

const NOT_SEEN: &str =
    "Idle clients cannot be seen here, nor Redisson's. Check your deployment for them.";
const NOT_REFUSED: &str = "The old store refuses clients that connect to it alone, but not those that \
    are connected already, nor those of the first release.";

pub(crate) async fn run(url: &str, command: MoveCommand) -> Outcome {
    match command {
        MoveCommand::Start { new_url } => {
            let started = moving::start(url, for_other_processes(new_url)?).await?;
            for warning in &started.warnings {
                say(&format!("warning about the new store: {warning}"));
            }
            say("roll every client onto this URL, then run `distlock move finish` with it");
            print(&started.url)
        }
        MoveCommand::Status => print(&describe(&moving::status(url).await?)),
        MoveCommand::Finish => {
            let new_url = moving::finish(url).await?;
            say(NOT_SEEN);
            say(NOT_REFUSED);
            say("roll every client onto this URL, then retire the old store");
            print(&new_url)
        }
        MoveCommand::Clear => {
            moving::clear(url).await?;
            say("this store now has no marker, and admits any client");
            Ok(SUCCESS)
        }
    }
}

fn describe(status: &MoveStatus) -> String {
    let step = match status.step.token_base() {
        None => "Started: clients are rolling onto both stores. Tokens come from the old store."
            .to_owned(),
        Some(base) => format!(
            "Finished: clients are rolling onto the new store. Tokens come from there, with token_base={base}."
        ),
    };
    let next = match (status.step, &status.in_old_alone[..]) {
        (MoveStep::Started, []) => "once every client has this URL, run `distlock move finish`",
        (MoveStep::Started, _) => {
            "roll those clients onto this URL, and let their minimum holds and tickets end"
        }
        (MoveStep::MarkedInOne { .. }, []) => {
            "only one store has the marker, so run `distlock move finish` again"
        }
        (_, []) => "roll every client onto the URL that `distlock move finish` prints",
        (_, _) => "stop those clients now: they do not exclude clients of the new store alone",
    };
    let alone = match &status.in_old_alone[..] {
        [] => "No client was seen on the old store alone.".to_owned(),
        locks => format!("Still on the old store alone:\n{}", report::table(locks)),
    };
    let unseen = match status.step {
        MoveStep::Started => NOT_SEEN.to_owned(),
        _ => format!("{NOT_SEEN}\n{NOT_REFUSED}"),
    };
    format!("{step}\n{alone}\n{unseen}\nNext: {next}.")
}

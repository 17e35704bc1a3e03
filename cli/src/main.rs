//! The `distlock` command.

mod admin;
mod args;
mod check;
mod duration;
mod exit;
mod moving;
mod nested;
mod report;
mod run;
mod signals;
mod store;
mod text;
mod ticket;
mod wait;
mod watch;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::args::{Args, Command, StoreArgs};
use crate::exit::{Failure, Outcome};

fn main() -> ExitCode {
    let mut words = std::env::args_os().skip(1);
    if words.next().is_some_and(|first| first == run::SUPERVISE) {
        return run::supervise(words.next());
    }
    let Args { store, command } = Args::parse();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let outcome = runtime.map_err(Failure::from).and_then(|runtime| {
        let outcome = runtime.block_on(dispatch(&store, command));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    ExitCode::from(outcome.unwrap_or_else(Failure::report))
}

async fn dispatch(store: &StoreArgs, command: Command) -> Outcome {
    match command {
        Command::Run(args) => run::run(store.url()?, &args).await,
        Command::Acquire(args) => ticket::acquire(&store.url()?, &args).await,
        Command::Renew { ticket } => ticket::renew(&store.url()?, &ticket).await,
        Command::Release { ticket } => ticket::release(&store.url()?, &ticket).await,
        Command::Status { name, json } => admin::status(&store.url()?, &name, json).await,
        Command::Watch { name, json } => watch::watch(&store.url()?, &name, json).await,
        Command::List { prefix, json } => {
            admin::list(&store.url()?, prefix.unwrap_or_default(), json).await
        }
        Command::ForceRelease { name, token } => {
            admin::force_release(&store.url()?, &name, token).await
        }
        Command::TokenBase { new_url } => admin::token_base(&store.url()?, &new_url).await,
        Command::Move(step) => moving::run(&store.url()?, step).await,
        Command::Check => check::check(&store.url()?).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "distlock", &mut script);
            io::stdout().write_all(&script)?;
            Ok(exit::SUCCESS)
        }
    }
}

//! What a job is told of its locks, and how a run inside it recognises them.

use std::env;

use distlock::{Client, Hold, Mode, Name, Token};
use nix::unistd::getsid;

use crate::exit::{Failure, USAGE};
use crate::text::say;

/// A line of `session<TAB>token<TAB>label<TAB>name` for each lock of each enclosing run.
const HELD_VARIABLE: &str = "DISTLOCK_HELD";

pub(crate) fn is_inside_a_run() -> bool {
    env::var_os(HELD_VARIABLE).is_some()
}

pub(crate) struct Holdings {
    lines: String,
    tokens: Vec<(String, Token)>,
}

impl Holdings {
    /// Finds which of `names` an enclosing run holds. The store has the last word, since the
    /// environment may be from a run that has ended, or that locks in another store.
    pub(crate) async fn inherited(
        client: &Client,
        names: &[Name],
        wanted: Mode,
    ) -> Result<Self, Failure> {
        let lines = env::var(HELD_VARIABLE).unwrap_or_default();
        let mut tokens = Vec::new();
        for name in names
            .iter()
            .filter(|name| lines.contains(&format!("\t{name}\n")))
        {
            for holder in client.status(name).await?.holders {
                let (Some(token), Some(label)) = (holder.token, &holder.label) else {
                    continue;
                };
                let grant = grant(name, token, label);
                let mut held = lines.split_inclusive('\n');
                let outer_session = held.find_map(|line| line.strip_suffix(&grant));
                let Some(outer_session) = outer_session.filter(|_| holder.hold_count > 0) else {
                    continue;
                };
                if outer_session != session() {
                    say(&format!(
                        "an outer run holds {name:?}, but cannot stop a process that has left its \
                         session, so this run takes its turn like any other"
                    ));
                    continue;
                }
                if holder.mode != Mode::Exclusive && holder.mode != wanted {
                    let has = holder.mode;
                    let problem = format!(
                        "an outer run holds {name:?} as {has}, so taking it as {wanted} would wait on itself"
                    );
                    return Err(Failure::new(USAGE, problem));
                }
                tokens.push((name.to_string(), token));
            }
        }
        Ok(Self { lines, tokens })
    }

    pub(crate) fn token(&self, name: &str) -> Option<Token> {
        self.tokens
            .iter()
            .find(|(held, _)| held == name)
            .map(|&(_, token)| token)
    }

    pub(crate) fn add(&mut self, hold: &Hold) {
        for (name, token) in hold.tokens() {
            self.lines += &(session() + &grant(name, token, hold.label()));
            self.tokens.push((name.to_owned(), token));
        }
    }

    /// What the job is told. `names` are all held by now, and there is at least one.
    pub(crate) fn variables(&self, names: &[Name]) -> [(&'static str, String); 5] {
        let tokens: Vec<_> = names
            .iter()
            .filter_map(|name| self.token(name))
            .map(|token| token.to_string())
            .collect();
        let names: Vec<_> = names.iter().map(Name::as_str).collect();
        [
            ("DISTLOCK_NAME", names[0].to_owned()),
            ("DISTLOCK_TOKEN", tokens[0].clone()),
            ("DISTLOCK_NAMES", names.join("\n")),
            ("DISTLOCK_TOKENS", tokens.join("\n")),
            (HELD_VARIABLE, self.lines.clone()),
        ]
    }
}

fn session() -> String {
    let own = getsid(None).expect("a process can always read its own session");
    own.to_string()
}

fn grant(name: &str, token: Token, label: &str) -> String {
    format!("\t{token}\t{label}\t{name}\n")
}

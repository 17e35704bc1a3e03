//! Compares what holders believe with what the store knows.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::network::at_once;
use crate::{DistLock, Hold, MemoryStore, Mode, Name, Token};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Record {
    pub(super) grants: Vec<(Name, Mode, Token)>,
    pub(super) losses: usize,
    pub(super) objections: Vec<String>,
}

#[derive(Default)]
pub(super) struct Referee {
    pub(super) store: MemoryStore,
    /// The holds last seen valid, once for each of their names.
    valid: Mutex<Vec<(String, Hold)>>,
    min_holds: Mutex<Vec<(Name, Token, Instant)>>,
    record: Mutex<Record>,
    store_is_busy_until: Mutex<Option<Instant>>,
}

impl Referee {
    pub(super) fn record(&self) -> Record {
        self.record.lock().clone()
    }

    pub(super) fn object(&self, objection: String) {
        self.record.lock().objections.push(objection);
    }

    /// The store serves requests in turn, 4,000 a second.
    pub(super) async fn wait_for_store(&self) {
        let served_at = {
            let mut busy_until = self.store_is_busy_until.lock();
            let begins = Instant::now().max(busy_until.unwrap_or_else(Instant::now));
            *busy_until.insert(begins + Duration::from_micros(250))
        };
        sleep_until(served_at).await;
    }

    pub(super) fn note_loss(&self) {
        self.record.lock().losses += 1;
    }

    pub(super) fn note_grant(&self, hold: Hold, mode: Mode) {
        for (name, token) in hold.tokens() {
            let name = Name::new(name).unwrap();
            let outranks = |(earlier_name, earlier_mode, earlier_token): &&(Name, Mode, Token)| {
                let conflicts = mode == Mode::Exclusive || mode != *earlier_mode;
                *earlier_name == name && conflicts && *earlier_token >= token
            };
            let earlier = self.record.lock().grants.iter().find(outranks).cloned();
            if let Some(earlier) = earlier {
                self.object(format!(
                    "{name} was granted with token {token} after {earlier:?}"
                ));
            }
            self.record.lock().grants.push((name, mode, token));
        }
        self.watch(hold);
    }

    pub(super) fn note_min_hold(&self, hold: &Hold, min_hold: Duration) {
        let until = Instant::now() + min_hold;
        self.min_holds
            .lock()
            .push((Name::new(hold.name()).unwrap(), hold.token(), until));
    }

    pub(super) fn watch(&self, hold: Hold) {
        hold.tokens()
            .for_each(|(name, _)| self.valid.lock().push((name.to_owned(), hold.clone())));
        hold.tokens().for_each(|(name, _)| self.audit(name));
    }

    /// The store grants by the rule, so guards that it backs in full cannot overlap.
    pub(super) fn audit(&self, name: &str) {
        self.valid.lock().retain(|(_, hold)| hold.is_held());
        for (_, hold) in self.valid.lock().iter().filter(|(held, _)| held == name) {
            let backed = |(_, token)| self.time_left(name, token) > hold.valid_for();
            if !hold.tokens().filter(|(held, _)| *held == name).all(backed) {
                self.object(format!("{hold:?} claims more than the store will keep"));
            }
        }
        self.min_holds
            .lock()
            .retain(|(_, _, until)| *until > Instant::now());
        for (name, token, until) in self.min_holds.lock().iter() {
            if self.time_left(name, *token) < *until - Instant::now() {
                self.object(format!(
                    "{name} with token {token} will not last its minimum hold"
                ));
            }
        }
    }

    pub(super) fn expect_all_free(&self) {
        self.valid.lock().clear();
        for lock in at_once(self.store.list("", None)).locks {
            self.object(format!("left behind: {lock:?}"));
        }
    }

    fn time_left(&self, name: &str, token: Token) -> Duration {
        let holders = at_once(self.store.inspect(&Name::new(name).unwrap())).holders;
        let holder = holders
            .into_iter()
            .find(|holder| holder.token == Some(token));
        holder
            .and_then(|holder| holder.time_left)
            .unwrap_or_default()
    }
}

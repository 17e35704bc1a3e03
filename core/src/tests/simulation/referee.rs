//! Compares what holders believe with what the store knows.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::network::at_once;
use crate::backend::{ClaimId, holders};
use crate::{ClaimStatus, DistLock, Hold, MemoryStore, Mode, Name, Token};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Record {
    pub(super) grants: Vec<(Name, Mode, Token)>,
    pub(super) losses: usize,
    pub(super) objections: Vec<String>,
}

pub(super) struct Destination {
    pub(super) store: MemoryStore,
    /// That of the store which is left.
    pub(super) old_token_base: i64,
}

#[derive(Default)]
pub(super) struct Referee {
    pub(super) store: MemoryStore,
    /// Set in schedules that move away from `store`.
    pub(super) destination: Option<Destination>,
    /// The holds last seen valid, once for each of their names.
    valid: Mutex<Vec<(String, Hold)>>,
    min_holds: Mutex<Vec<(Name, Token, Instant)>>,
    record: Mutex<Record>,
    store_is_busy_until: Mutex<Option<Instant>>,
    longest_wait_for_store: Mutex<Duration>,
}

impl Referee {
    pub(super) fn of_move(destination: Destination) -> Self {
        Self {
            destination: Some(destination),
            ..Self::default()
        }
    }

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
        let longest = self
            .longest_wait_for_store()
            .max(served_at - Instant::now());
        *self.longest_wait_for_store.lock() = longest;
        sleep_until(served_at).await;
    }

    pub(super) fn longest_wait_for_store(&self) -> Duration {
        *self.longest_wait_for_store.lock()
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

    /// Valid guards must not conflict, and the store must back each in full.
    pub(super) fn audit(&self, name: &str) {
        self.valid.lock().retain(|(_, hold)| hold.is_held());
        let mut modes = BTreeMap::new();
        for (_, hold) in self.valid.lock().iter().filter(|(held, _)| held == name) {
            let claims = hold
                .stored_claims()
                .filter(|(it, _)| it.name().as_str() == name);
            modes.extend(claims.map(|(claim, _)| (claim.id(), claim.mode())));
        }
        if holders(modes.values().copied()) < modes.len() {
            self.object(format!("{name} has guards that overlap"));
        }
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
        let stores = [&self.store]
            .into_iter()
            .chain(self.destination.iter().map(|it| &it.store));
        for lock in stores.flat_map(|store| at_once(store.list("", None)).locks) {
            self.object(format!("left behind: {lock:?}"));
        }
    }

    /// The store's holders. In a move, those that every store of their client backs, with the
    /// tokens that their guards must have.
    fn holders(&self, name: &Name) -> Vec<ClaimStatus> {
        let old = at_once(self.store.inspect(name)).holders;
        let Some(destination) = &self.destination else {
            return old;
        };
        let new = at_once(destination.store.inspect(name)).holders;
        let marker = at_once(destination.store.marker());
        let new_base = marker.map_or(0, |marker| marker.token_base());
        let id = |claim: &ClaimStatus| claim.id.parse::<ClaimId>().unwrap();
        let raised = |claim: &ClaimStatus, base| {
            let token = claim.token.map(|token| token.raised_by(base).unwrap());
            ClaimStatus {
                token,
                ..claim.clone()
            }
        };
        let in_old = old.iter().filter(|claim| id(claim).tag() == 0);
        let in_old = in_old.map(|claim| raised(claim, destination.old_token_base));
        let in_new = new.iter().filter_map(|claim| {
            if id(claim).tag() == 0 {
                return Some(raised(claim, new_base));
            }
            let other = old.iter().find(|it| id(it) == id(claim).with_tag(1))?;
            let whole = match id(claim).tag() {
                2 => raised(other, destination.old_token_base),
                _ => raised(claim, new_base),
            };
            let time_left = claim.time_left.min(other.time_left);
            Some(ClaimStatus { time_left, ..whole })
        });
        in_old.chain(in_new).collect()
    }

    fn time_left(&self, name: &str, token: Token) -> Duration {
        let holders = self.holders(&Name::new(name).unwrap());
        let holder = holders
            .into_iter()
            .find(|holder| holder.token == Some(token));
        holder
            .and_then(|holder| holder.time_left)
            .unwrap_or_default()
    }
}

//! Takes a set of names, all or none.

use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, timeout_at};

use super::engine::Engine;
use super::owner::{Owner, Seat};
use super::share::Share;
use super::stake::Stake;
use super::terms::Terms;
use super::turn::{self, LAST_REQUEST, Turn, Wait};
use crate::{Error, ErrorKind, Mode, Name, Result, Token};

pub(super) enum Outcome {
    /// In the order in which the caller listed the names.
    Held(Vec<Taken>),
    Busy(Name),
}

pub(super) struct Taken {
    pub(super) share: Share,
    pub(super) token: Token,
    position: usize,
    reentered: bool,
    /// Keeps the owner's other acquisitions of this name out until all the names are held.
    seat: Option<Seat>,
}

pub(super) struct Acquisition<'a> {
    pub(super) engine: &'a Arc<Engine>,
    pub(super) owner: Option<&'a Owner>,
    pub(super) terms: Terms,
    pub(super) wait: Wait,
}

impl Acquisition<'_> {
    pub(super) async fn take_all(&self, names: &[Name]) -> Result<Outcome> {
        let mut taken = Vec::with_capacity(names.len());
        for (position, name) in in_locking_order(names)? {
            let is_last = taken.len() + 1 == names.len();
            match self
                .take(position, name, is_last)
                .await
                .map_err(|error| error.about(name))?
            {
                Some(one) => taken.push(one),
                None => {
                    join_all(taken.into_iter().map(|one| one.share.release(LAST_REQUEST))).await;
                    return Ok(Outcome::Busy(name.clone()));
                }
            }
        }
        self.start_holds(&mut taken).await?;
        taken.sort_by_key(|one| one.position);
        Ok(Outcome::Held(taken))
    }

    async fn take(&self, position: usize, name: &Name, is_last: bool) -> Result<Option<Taken>> {
        let engine = self.engine;
        let mut seat = None;
        if let Some(owner) = self.owner {
            let Some(free_seat) = self.wait_for_seat(owner, name).await else {
                // The owner's other acquisition may be held up by an outage, not by a holder.
                withdraw(self.new_claim(name)?).await?;
                return Ok(None);
            };
            if let Some(share) = self.enter(free_seat.upgrade())? {
                drop(free_seat);
                self.renew(&share.stake).await?;
                let token = share.stake.renewal()?.token.raised_by(engine.token_base)?;
                return Ok(Some(Taken {
                    share,
                    token,
                    position,
                    reentered: true,
                    seat: None,
                }));
            }
            seat = Some(free_seat);
        }
        let share = self.new_claim(name)?;
        // Until the last name is held, the watchdog renews the others even if their lease is fixed.
        let turn = tokio::select! {
            biased;
            turn = turn::take(engine, &share.stake, self.wait, self.terms.fixed && is_last) => turn?,
            shut_down = share.stake.ended() => return Err(shut_down),
        };
        match turn {
            Turn::Holding(token) => {
                if !is_last {
                    engine.ledger.schedule(&share.stake);
                }
                let token = token.raised_by(engine.token_base)?;
                return Ok(Some(Taken {
                    share,
                    token,
                    position,
                    reentered: false,
                    seat,
                }));
            }
            Turn::StillQueued => withdraw(share).await?,
            Turn::Refused => share.forget(),
        }
        Ok(None)
    }

    fn new_claim(&self, name: &Name) -> Result<Share> {
        Share::of_new_claim(self.engine, self.terms.claim(name, self.wait != Wait::No))
    }

    async fn renew(&self, stake: &Stake) -> Result<()> {
        let engine = self.engine;
        let within = self.wait.outage_ends(engine.timeout) - Instant::now();
        engine.renew(&engine.foreground, stake, within).await
    }

    /// Another acquisition by this owner may be under way. If it succeeds, this one re-enters.
    async fn wait_for_seat(&self, owner: &Owner, name: &Name) -> Option<Seat> {
        let until = match self.wait {
            Wait::Unbounded => return Some(owner.seat(name).await),
            Wait::Until(deadline) => deadline,
            Wait::No => Instant::now() + LAST_REQUEST,
        };
        timeout_at(until, owner.seat(name)).await.ok()
    }

    fn enter(&self, held: Option<Arc<Stake>>) -> Result<Option<Share>> {
        let Some(stake) = held.filter(|stake| stake.hold_count() > 0) else {
            return Ok(None);
        };
        let (has, wants) = (stake.claim.mode(), self.terms.mode);
        if has != Mode::Exclusive && has != wants {
            return Err(Error::invalid(format!(
                "its owner holds it as {has}, so taking it as {wants} would wait on itself"
            )));
        }
        Share::of_held_claim(self.engine, stake)
    }

    async fn start_holds(&self, taken: &mut [Taken]) -> Result<()> {
        let engine = self.engine;
        if self.terms.fixed {
            let earlier = taken.iter().rev().skip(1).filter(|one| !one.reentered);
            try_join_all(earlier.map(|one| {
                one.share.stake.restart_lease();
                self.renew(&one.share.stake)
            }))
            .await?;
        }
        for one in &*taken {
            one.share.stake.valid_for()?;
        }
        for one in taken.iter_mut().filter(|one| !one.reentered) {
            let stake = &one.share.stake;
            stake.start_hold(self.terms.max_hold);
            engine.ledger.schedule(stake);
            if let Some(mut seat) = one.seat.take() {
                *seat = Arc::downgrade(stake);
            }
        }
        Ok(())
    }
}

/// Ends a wait. It fails in an outage, which a waiter may not have noticed and must not call busy.
async fn withdraw(share: Share) -> Result<()> {
    match share.release(LAST_REQUEST).await {
        Err(error) if error.kind() != ErrorKind::Lost => Err(error),
        _ => Ok(()),
    }
}

/// Everyone takes names in byte order, so no two callers can wait for each other.
fn in_locking_order(names: &[Name]) -> Result<Vec<(usize, &Name)>> {
    let mut ordered: Vec<_> = names.iter().enumerate().collect();
    ordered.sort_by_key(|&(_, name)| name);
    if let Some(pair) = ordered.windows(2).find(|pair| pair[0].1 == pair[1].1) {
        return Err(Error::invalid("the name is listed twice").about(pair[0].1));
    }
    if ordered.is_empty() {
        return Err(Error::invalid("the list of names is empty"));
    }
    Ok(ordered)
}

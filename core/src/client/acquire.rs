//! Takes a set of names, all or none, waiting for each in turn.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::admission::{Class, shed_new_claim};
use super::claim_state::{Event, Phase};
use super::claims::Entry;
use super::local_queue::{LocalQueueRef, WaitPermit};
use super::options::{CheckedOptions, Options};
use super::owner::{Owner, OwnerSlot};
use super::requests::Answer;
use super::shared::{ClaimRef, Shared};
use super::timing::{Backoff, jittered};
use super::wait::{LAST_REQUEST, Wait};
use crate::backend::{Acquired, Claim, Grant, Place, Release, Wake};
use crate::{Error, ErrorKind, Mode, Name, Result, Token};

/// An answer this recent shows that the store is up.
const RECENT: Duration = Duration::from_millis(250);

pub(super) enum Outcome {
    /// In the order in which the caller listed the names.
    Held(Vec<Taken>),
    Busy(Name),
}

pub(super) struct Taken {
    pub(super) claim: ClaimRef,
    pub(super) token: Token,
    /// Where the caller listed the name.
    position: usize,
    reentered: bool,
    /// Keeps the owner's other acquisitions of this name out until all the names are held.
    owner_slot: Option<OwnerSlot>,
}

pub(super) struct Acquisition<'a> {
    pub(super) shared: &'a Arc<Shared>,
    pub(super) owner: Option<&'a Owner>,
    pub(super) options: CheckedOptions,
    pub(super) wait: Wait,
}

impl Acquisition<'_> {
    /// `given` are the options before their check, which is repeated if the store's limits change.
    pub(super) async fn take_all(mut self, names: &[Name], given: &Options) -> Result<Outcome> {
        let ordered = in_locking_order(names)?;
        if self.shared.claims.limits().provisional {
            let opened = Box::pin(self.open_store(&names[0])).await;
            self.options = (opened.and_then(|()| CheckedOptions::check(given, self.shared)))
                .map_err(|error| error.about(&names[0]))?;
        }
        let mut taken = Vec::with_capacity(names.len());
        for (position, name) in ordered {
            let is_last = taken.len() + 1 == names.len();
            match self
                .take(position, name, is_last)
                .await
                .map_err(|error| error.about(name))?
            {
                Some(one) => taken.push(one),
                None => {
                    join_all(taken.into_iter().map(|one| one.claim.release(LAST_REQUEST))).await;
                    return Ok(Outcome::Busy(name.clone()));
                }
            }
        }
        if let Some(watchdog) = self
            .shared
            .watchdog
            .as_ref()
            .filter(|_| !self.options.fixed)
        {
            let claim = &taken[0].claim.entry.claim;
            watchdog.connect(claim.name(), claim.lease()).await;
        }
        self.start_holds(&mut taken).await?;
        taken.sort_by_key(|one| one.position);
        Ok(Outcome::Held(taken))
    }

    /// Waits for a store that is opened on first use, since its limits decide what a claim asks for.
    async fn open_store(&self, name: &Name) -> Result<()> {
        let Shared {
            claims, requests, ..
        } = &**self.shared;
        // It is never sent. Through it, a shutdown ends this wait like any other.
        let unsent = ClaimRef::new(
            self.shared,
            self.options.claim(name, true),
            self.options.group,
        )?;
        let until = self.wait.give_up_at(Instant::now(), self.shared.timeout);
        let ping = |_| requests.store.ping(name);
        tokio::select! {
            biased;
            answer = requests.send(Class::NewClaim, Claim::MAX_WAITING_LEASE, until, ping) => answer?,
            shut_down = claims.ended(&unsent.entry) => return Err(shut_down),
        };
        claims.set_final_limits(requests.store.limits());
        Ok(())
    }

    /// `None` if the name is still busy when the wait ends.
    async fn take(&self, position: usize, name: &Name, is_last: bool) -> Result<Option<Taken>> {
        let Shared {
            claims,
            local_queues,
            token_base,
            ..
        } = &**self.shared;
        let taken = |claim, token: Token, reentered, owner_slot| {
            let token = token.raised_by(*token_base)?;
            Ok(Some(Taken {
                claim,
                token,
                position,
                reentered,
                owner_slot,
            }))
        };
        let new_claim = || self.options.claim(name, self.wait != Wait::No);

        let mut owner_slot = None;
        if let Some(owner) = self.owner {
            let Some(slot) = self.wait_for_owner(owner, name).await else {
                return self
                    .check_store_answers(&local_queues.get(name), new_claim())
                    .await
                    .map(|()| None);
            };
            if let Some(claim) = self.reenter(slot.upgrade())? {
                drop(slot);
                self.renew(&claim.entry, Duration::ZERO).await?;
                let token = claims.renewal_request(&claim.entry, Instant::now())?.token;
                return taken(claim, token, true, None);
            }
            owner_slot = Some(slot);
        }

        let claim = ClaimRef::new(self.shared, new_claim(), self.options.group)?;
        let queue = local_queues.get(name);
        let token = tokio::select! {
            biased;
            token = self.wait_for_grant(&claim.entry, &queue, is_last) => token?,
            shut_down = claims.ended(&claim.entry) => return Err(shut_down),
        };
        match token {
            Some(token) => taken(claim, token, false, owner_slot),
            // This fails in an outage, which a waiter may not have noticed and must not call busy.
            None => match claim.release(LAST_REQUEST).await {
                Err(error) if error.kind() != ErrorKind::Lost => Err(error),
                _ => Ok(None),
            },
        }
    }

    /// Asks for the lock until it is granted or the wait ends.
    async fn wait_for_grant(
        &self,
        entry: &Arc<Entry>,
        queue: &LocalQueueRef<'_>,
        is_last: bool,
    ) -> Result<Option<Token>> {
        self.refuse_if_long_overloaded().await?;
        let mut wait_permit = None;
        let is_behind_others = if self.wait == Wait::No {
            queue.has_waiters()
        } else {
            wait_permit = self.wait_in_local_queue(queue).await?;
            wait_permit.is_none()
        };
        // Those ahead of a reader or a permit may all be getting in, and then so would it.
        let may_have_room = self.options.mode.capacity() > 1 && !queue.contact().was_busy;
        if is_behind_others && !may_have_room {
            return self
                .check_store_answers(queue, entry.claim.clone())
                .await
                .map(|()| None);
        }

        // A fixed lease and a minimum hold begin only once every name is held: see `start_holds`.
        let starts_fixed_lease = is_last && entry.claim.is_fixed();
        let claim = &match is_last {
            true => entry.claim.clone(),
            false => entry.claim.clone().with_min_hold(Duration::ZERO),
        };
        let accept = |grant: Grant, sent| {
            let event = Event::Granted {
                grant,
                sent,
                starts_fixed_lease,
            };
            let state = self.shared.claims.apply_if_live(entry, event)?;
            Ok::<_, Error>(matches!(state.phase, Phase::Holding(_)))
        };
        // An announced grant has only the time left from the queue. A claim that needs more asks again.
        let trusts_announcement = !starts_fixed_lease
            && self.options.max_hold.is_none()
            && claim.min_hold().is_zero()
            && claim.lease() == claim.waiting_lease();

        let (mut class, mut backoff) = (Class::NewClaim, Backoff::default());
        // Kept until the next answer, so that a subscription which the two share stays open.
        let mut _last_place = None;
        loop {
            let Answer { value, sent, .. } = self.send_acquire(entry, claim, class, queue).await?;
            wait_permit.iter_mut().for_each(WaitPermit::note_joined);
            let poll_at = |backoff: &mut Backoff| {
                Instant::now() + jittered(backoff.next_pause(claim.lease()))
            };
            match value {
                Acquired::Granted(grant) if accept(grant, sent)? => return Ok(Some(grant.token)),
                Acquired::Granted(_) if self.wait.is_over() => {
                    return Err(Error::unavailable(
                        "the grant arrived after its lease had run out",
                    ));
                }
                _ if self.wait.is_over() => return Ok(None),
                Acquired::Granted(_) | Acquired::Busy => {
                    sleep_until(self.wait.cap(poll_at(&mut backoff))).await;
                }
                Acquired::Queued(mut place) => {
                    let validity = place.validity.min(claim.waiting_lease());
                    let mut ask_again = self.shared.claims.ticks.renewal_time(sent, validity);
                    if place.wake.is_none() {
                        ask_again = ask_again.min(poll_at(&mut backoff));
                    }
                    if self.hears_of_grant(&mut place, ask_again).await
                        && trusts_announcement
                        && sent.elapsed() < validity / 2
                        && accept(Grant::new(place.token, validity), sent)?
                    {
                        return Ok(Some(place.token));
                    }
                    if self.wait.is_over() {
                        return Ok(None);
                    }
                    (class, _last_place) = (Class::Renewal, Some(place));
                }
            }
        }
    }

    async fn send_acquire(
        &self,
        entry: &Arc<Entry>,
        claim: &Claim,
        class: Class,
        queue: &LocalQueueRef<'_>,
    ) -> Result<Answer<Acquired>> {
        let Shared {
            claims, requests, ..
        } = &**self.shared;
        let request = |_| async {
            claims.apply_if_live(entry, Event::AcquireSent)?;
            let acquired = requests.store.acquire(claim).await.inspect_err(|error| {
                if error.is_unsent() {
                    claims.apply(entry, Event::AcquireUnsent);
                }
            })?;
            let in_store = !matches!(acquired, Acquired::Busy);
            claims.apply(entry, Event::AcquireAnswered { in_store });
            queue.note_answer(!matches!(acquired, Acquired::Granted(_)));
            Ok(acquired)
        };
        queue.note_request();
        requests
            .send(
                class,
                claim.waiting_lease(),
                self.give_up_at(queue),
                request,
            )
            .await
    }

    /// Sleeps until the claim is woken or should ask again, and says whether the store granted it.
    async fn hears_of_grant(&self, place: &mut Place, ask_again: Instant) -> bool {
        let recheck_at = place
            .recheck_in
            .and_then(|delay| Instant::now().checked_add(delay));
        let until = self
            .wait
            .cap(recheck_at.map_or(ask_again, |time| time.min(ask_again)));
        let Some(wake) = &mut place.wake else {
            sleep_until(until).await;
            return false;
        };
        // An announcement with another token is for a place that this claim has since lost.
        timeout_at(until, wake).await == Ok(Wake::Granted(place.token))
    }

    /// `None` if the wait ends first.
    async fn wait_in_local_queue<'q>(
        &self,
        queue: &'q LocalQueueRef<'_>,
    ) -> Result<Option<WaitPermit<'q>>> {
        if let Some(permit) = queue.try_wait_permit() {
            return Ok(Some(permit));
        }
        let mut place = pin!(queue.wait_permit(self.options.mode));
        loop {
            match timeout_at(self.wait.cap(self.give_up_at(queue)), &mut place).await {
                Ok(place) => return Ok(Some(place)),
                Err(_) if self.wait.is_over() => return Ok(None),
                Err(_) if Instant::now() >= self.give_up_at(queue) => {
                    let admission = &self.shared.requests.admission;
                    return Err(admission.refusal(Class::NewClaim, Instant::now()));
                }
                Err(_) => {}
            }
        }
    }

    /// For a wait that ends before its claim was sent: those ahead of it may be held up by an
    /// outage, not by a holder. One probe serves all who give up at about the same time.
    async fn check_store_answers(&self, queue: &LocalQueueRef<'_>, unsent: Claim) -> Result<()> {
        let (requests, began) = (&self.shared.requests, Instant::now());
        let contact = queue.contact();
        let admission = &requests.admission;
        if contact.unanswered_since.is_some() && admission.overloaded_for().is_some() {
            return Err(shed_new_claim());
        }
        let answered = || {
            queue
                .contact()
                .answered_at
                .is_some_and(|time| time + RECENT > began)
        };
        if answered() {
            return Ok(());
        }
        let until = began + LAST_REQUEST;
        let _probing = timeout_at(until, queue.probing.lock())
            .await
            .map_err(|_| Error::no_answer())?;
        if !answered() {
            let (lease, probe) = (unsent.waiting_lease(), Release::new(unsent, Duration::ZERO));
            requests
                .send(Class::Release, lease, until, |_| {
                    requests.store.release(&probe)
                })
                .await?;
            queue.note_answer(queue.contact().was_busy);
        }
        Ok(())
    }

    /// A brief overload is waited out like an outage. In a lasting one, new claims fail at once.
    async fn refuse_if_long_overloaded(&self) -> Result<()> {
        if self.shared.requests.admission.overloaded_for() < Some(self.shared.timeout) {
            return Ok(());
        }
        // A caller that tries again at once must not keep its thread from other tasks.
        tokio::task::yield_now().await;
        Err(shed_new_claim())
    }

    fn give_up_at(&self, queue: &LocalQueueRef<'_>) -> Instant {
        self.wait
            .give_up_at(queue.outage_began(), self.shared.timeout)
    }

    async fn renew(&self, entry: &Arc<Entry>, at_least: Duration) -> Result<()> {
        let until = self.wait.give_up_at(Instant::now(), self.shared.timeout);
        self.shared.renew(entry, at_least, until).await
    }

    /// Another acquisition by this owner may be under way. If it succeeds, this one re-enters.
    async fn wait_for_owner(&self, owner: &Owner, name: &Name) -> Option<OwnerSlot> {
        let until = match self.wait {
            Wait::Unbounded => return Some(owner.slot(name).await),
            Wait::Until(deadline) => deadline,
            Wait::No => Instant::now() + LAST_REQUEST,
        };
        timeout_at(until, owner.slot(name)).await.ok()
    }

    fn reenter(&self, held: Option<Arc<Entry>>) -> Result<Option<ClaimRef>> {
        let Some(entry) = held.filter(|entry| entry.state().hold_count > 0) else {
            return Ok(None);
        };
        let (has, wants) = (entry.claim.mode(), self.options.mode);
        if has != Mode::Exclusive && has != wants {
            return Err(Error::invalid(format!(
                "its owner holds it as {has}, so taking it as {wants} would wait on itself"
            )));
        }
        ClaimRef::reenter(self.shared, entry)
    }

    /// Names taken before the last were only kept alive. Now their fixed lease and minimum hold start.
    async fn start_holds(&self, taken: &mut [Taken]) -> Result<()> {
        let (claims, options) = (&self.shared.claims, &self.options);
        if options.fixed || !options.min_hold.is_zero() {
            let earlier = taken.iter().rev().skip(1).filter(|one| !one.reentered);
            try_join_all(earlier.map(|one| {
                claims.apply(&one.claim.entry, Event::LeaseRestarted);
                self.renew(&one.claim.entry, options.min_hold)
            }))
            .await?;
        }
        for one in &*taken {
            claims.valid_for(&one.claim.entry)?;
        }
        for one in taken.iter_mut().filter(|one| !one.reentered) {
            claims.apply(
                &one.claim.entry,
                Event::HoldStarted {
                    max_hold: options.max_hold,
                },
            );
            if let Some(mut slot) = one.owner_slot.take() {
                *slot = Arc::downgrade(&one.claim.entry);
            }
        }
        Ok(())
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

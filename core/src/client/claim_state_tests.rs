//! The state machine, by table. Times are milliseconds from the claim's first request.

use std::time::Duration;

use tokio::time::Instant;

use super::claim_state::Event::*;
use super::claim_state::{ClaimState, Context, Due, Event, Failure, Phase};
use super::timing::RenewalTicks;
use crate::backend::{Claim, Grant};
use crate::{Limits, Mode, Name, Token};

/// Its margin is 40 ms. Renewals fall on ticks of 67 ms, so the first is due at 939.
const LEASE: u64 = 3000;

fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[derive(Clone)]
struct Story {
    claim: Claim,
    start: Instant,
    now: Instant,
    state: ClaimState,
}

impl Story {
    fn new(start: Instant, configure: fn(Claim) -> Claim) -> Self {
        let claim = Claim::new(
            Name::new("a").unwrap(),
            Mode::Exclusive,
            millis(LEASE),
            "me".into(),
        );
        Self {
            claim: configure(claim),
            start,
            now: start,
            state: ClaimState::NEW,
        }
    }

    fn with_context<T>(&self, step: impl FnOnce(Context<'_>) -> T) -> T {
        step(Context {
            claim: &self.claim,
            limits: &Limits::full(millis(1000)),
            ticks: RenewalTicks { origin: self.start },
            now: self.now,
        })
    }

    fn at(&self, time: u64, event: Event) -> Self {
        let mut next = Self {
            now: self.start + millis(time),
            ..self.clone()
        };
        next.state = next.with_context(|cx| self.state.next(event, cx));
        next
    }

    fn describe(&self) -> String {
        let time = |time: Instant| (time - self.start).as_millis();
        let phase = match (self.state.phase, self.state.ending()) {
            (Phase::Holding(holding), _) => format!("holding to {}", time(holding.valid_until)),
            (Phase::Releasing(_), Some(ending)) => format!("releasing ({ending:?})"),
            (Phase::Ended(ending), _) => format!("ended ({ending:?})"),
            _ => "waiting".to_owned(),
        };
        let due = self.state.due().map(|(due, backoff)| {
            let request = match due {
                Due::Renewal { .. } => "renew",
                Due::OverdueRenewal { .. } => "renew last",
                Due::Release { .. } => "release",
            };
            format!(
                "{request}{}",
                if backoff.has_failed() { " again" } else { "" }
            )
        });
        let deadline = self
            .state
            .deadline()
            .map(|it| format!("next at {}", time(it)));
        Vec::from_iter([Some(phase), due, deadline].into_iter().flatten()).join(", ")
    }
}

fn granted(sent: Instant, validity: u64, starts_fixed_lease: bool) -> Event {
    let grant = Grant::new(Token::new(7), millis(validity));
    Granted {
        grant,
        sent,
        starts_fixed_lease,
    }
}

#[test]
#[rustfmt::skip]
fn each_event_in_each_state() {
    let start = Instant::now();
    let renewed = |sent, hold_count| Renewed { sent: start + millis(sent), validity: millis(LEASE), hold_count };
    let capped_at = |max_hold| HoldStarted { max_hold: Some(millis(max_hold)) };
    let grant = granted(start, LEASE, false);

    let new = Story::new(start, |claim| claim);
    let sent = new.at(0, AcquireSent);
    let queued = sent.at(0, AcquireAnswered { in_store: true });
    let busy = sent.at(0, AcquireAnswered { in_store: false });
    let holding = queued.at(0, grant);
    let renewing = holding.at(1000, WatchdogSent);
    let reentered = holding.at(0, Reentered);
    let capped = holding.at(0, capped_at(500));
    let lost = holding.at(100, Gone);
    let released_by_caller = holding.at(100, ReleaseCalled);
    let releasing = holding.at(100, Dropped).at(100, WatchdogSent);
    let cancelled = sent.at(100, Dropped).at(100, WatchdogSent);
    let answered_four_times = (1..=4).fold(cancelled.clone(), |story, _| story.at(100, ReleaseAnswered));
    let unfixed = Story::new(start, |claim| claim.with_fixed_lease(true));
    let fixed = unfixed.at(0, granted(start, LEASE, true));

    let table = [
        // Waiting
        (&new, 9999, Tick, "waiting"),
        (&new, 100, Dropped, "ended (Released)"),
        (&new, 100, Shutdown, "ended (Shutdown)"),
        (&sent.at(0, AcquireUnsent), 100, Dropped, "ended (Released)"),
        (&busy, 100, ReleaseCalled, "ended (Released)"),
        (&sent, 100, Dropped, "releasing (Released), release, next at 4100"),
        (&queued, 100, Dropped, "releasing (Released), release, next at 4100"),
        (&queued, 100, ReleaseCalled, "releasing (Released), next at 4100"),
        (&queued, 100, Shutdown, "releasing (Shutdown), release, next at 4100"),
        (&queued, 100, grant, "holding to 2960, next at 939"),
        (&queued, 100, granted(start, 9000, false), "holding to 2960, next at 939"),
        (&queued, 2960, grant, "waiting"),
        // Holding
        (&holding, 938, Tick, "holding to 2960, next at 939"),
        (&holding, 940, Tick, "holding to 2960, renew, next at 2460"),
        (&holding, 2460, Tick, "holding to 2960, renew last, next at 2960"),
        (&holding, 2960, Tick, "ended (NotRenewed)"),
        (&queued.at(0, granted(start, 1500, false)), 1475, Tick, "releasing (NotRenewed), next at 1500"),
        (&holding, 100, WatchdogSent, "holding to 2960, next at 939"),
        (&holding, 1000, WatchdogSent, "holding to 2960, next at 2960"),
        (&holding, 100, Gone, "releasing (Gone), next at 140"),
        (&holding, 100, Dropped, "releasing (Released), release, next at 4100"),
        (&holding, 100, ReleaseCalled, "releasing (Released), next at 4100"),
        (&holding, 100, Shutdown, "releasing (Shutdown), release, next at 4100"),
        (&holding, 100, Detached, "ended (Detached)"),
        (&holding.at(100, Detached), 200, Shutdown, "ended (Detached)"),
        (&reentered, 100, Detached, "holding to 2960, next at 939"),
        (&lost, 100, Detached, "releasing (Gone), next at 140"),
        (&renewing, 1500, renewed(1000, 1), "holding to 3960, next at 1946"),
        (&renewing, 1500, renewed(1000, 2), "holding to 3960, renew, next at 3460"),
        (&renewing, 2960, renewed(1000, 1), "releasing (NotRenewed), next at 3000"),
        (&renewing, 1500, RenewalFailed(Failure::TimedOut), "holding to 2960, next at 1504"),
        (&renewing, 1500, RenewalFailed(Failure::Refused), "holding to 2960, next at 1800"),
        (&renewing.at(1500, RenewalFailed(Failure::Unavailable)), 1504, Tick, "holding to 2960, renew again, next at 2460"),
        (&reentered, 100, Dropped, "holding to 2960, renew, next at 2460"),
        (&reentered, 100, ReleaseCalled, "holding to 2960, next at 939"),
        (&reentered.at(100, ReleaseCalled), 200, CountAbandoned, "holding to 2960, renew, next at 2460"),
        // A maximum hold, and a fixed lease
        (&holding, 0, capped_at(500), "holding to 500, next at 500"),
        (&capped, 100, renewed(100, 1), "holding to 500, next at 500"),
        (&capped, 500, Tick, "releasing (MaxHold), next at 540"),
        (&unfixed, 0, grant, "holding to 2960, next at 939"),
        (&unfixed, 0, granted(start, 1500, true), "holding to 1475, next at 469"),
        (&fixed, 2000, Tick, "holding to 2960, next at 2960"),
        (&fixed, 2960, Tick, "releasing (LeaseOver), next at 3000"),
        (&fixed, 1000, LeaseRestarted, "holding to 2960, next at 2960"),
        (&fixed.at(1000, LeaseRestarted), 1100, renewed(1000, 1), "holding to 3960, next at 3960"),
        // Releasing
        (&lost, 120, renewed(110, 1), "releasing (Gone), next at 140"),
        (&lost, 120, Reentered, "releasing (Gone), next at 140"),
        (&lost, 120, Dropped, "releasing (Gone), release, next at 4100"),
        (&lost, 140, Tick, "releasing (Gone), release, next at 4100"),
        (&released_by_caller, 200, ReleaseAnswered, "ended (Released)"),
        (&released_by_caller, 200, CountAbandoned, "releasing (Released), next at 4100"),
        (&released_by_caller, 200, ReleaseAbandoned, "releasing (Released), release, next at 4100"),
        (&released_by_caller, 200, Shutdown, "releasing (Released), release, next at 4100"),
        (&releasing, 200, ReleaseAnswered, "ended (Released)"),
        (&releasing, 200, RenewalFailed(Failure::TimedOut), "releasing (Released), next at 4100"),
        (&releasing, 200, ReleaseFailed(Failure::Unavailable), "releasing (Released), next at 204"),
        (&releasing, 200, ReleaseFailed(Failure::Refused), "ended (Released)"),
        (&releasing, 4100, Tick, "ended (Released)"),
        (&cancelled, 200, ReleaseAnswered, "releasing (Released), next at 250"),
        (&cancelled, 200, grant, "releasing (Released), next at 4100"),
        (&answered_four_times, 2200, ReleaseAnswered, "ended (Released)"),
        // Ended
        (&new.at(0, Shutdown), 100, grant, "ended (Shutdown)"),
    ];
    for (story, time, event, expected) in table {
        let before = story.describe();
        assert_eq!(story.at(time, event).describe(), expected, "{before}; at {time}: {event:?}");
    }
}

#[test]
fn a_renewal_asks_for_no_time_past_the_end_of_the_hold() {
    let start = Instant::now();
    let plain = Story::new(start, |claim| claim).at(0, granted(start, LEASE, false));
    let capped = plain.at(
        0,
        HoldStarted {
            max_hold: Some(millis(2500)),
        },
    );
    let fixed =
        Story::new(start, |claim| claim.with_fixed_lease(true)).at(0, granted(start, 2990, true));
    for (story, time, lease) in [
        (&plain, 1000, LEASE),
        (&capped, 1000, 1540),
        (&capped, 2499, 100),
        (&fixed, 1000, 2000),
    ] {
        let story = story.at(time, Tick);
        let renewal = story
            .with_context(|cx| story.state.renewal_request(cx))
            .unwrap();
        assert_eq!(renewal.claim.lease(), millis(lease), "{}", story.describe());
    }
}

#[test]
fn a_release_keeps_the_rest_of_a_minimum_hold_that_has_begun() {
    let start = Instant::now();
    let taken = Story::new(start, |claim| claim.with_min_hold(millis(2000)))
        .at(0, granted(start, LEASE, false));
    let begun = taken.at(100, HoldStarted { max_hold: None });
    for (story, time, keep_for) in [(&taken, 500, 0), (&begun, 500, 1600), (&begun, 2500, 0)] {
        let story = story.at(time, Dropped);
        for story in [story.clone(), story.at(time, ReleaseAnswered)] {
            let release = story.with_context(|cx| story.state.release_request(cx));
            assert_eq!(release.keep_for, millis(keep_for), "{}", story.describe());
        }
    }
}

//! The checker on made-up histories. Times are in milliseconds.

use std::time::Duration;

use distlock_torture::Breach::{self, *};
use distlock_torture::history::Mode::{self, *};
use distlock_torture::history::{AttemptId, Event, Moment, Name, Record, Step, Terms, Uses};
use distlock_torture::{Checker, Fault, Loss, ServerAction, ServerTarget, Verdict};
use libtest_mimic::Trial;

macro_rules! trials {
    ($(fn $name:ident() $body:block)*) => {
        pub(crate) fn trials() -> Vec<Trial> {
            vec![$(Trial::test(concat!("checker::", stringify!($name)), || {
                $body;
                Ok(())
            })),*]
        }
    };
}

trials! {
    fn holds_that_follow_each_other_pass() {
        let story = Story::default().hold(0, Exclusive, 1, 10, 20).hold(1, Exclusive, 2, 20, 30);
        story.shows(&[]);
    }

    fn only_modes_that_the_rule_allows_hold_together() {
        let together = |modes: &[Mode]| {
            let holds = modes.iter().enumerate();
            holds.fold(Story::default(), |story, (n, &mode)| story.hold(n, mode, n as i64, 10 + n as u64, 50))
        };
        together(&[Shared, Shared, Shared]).shows(&[]);
        together(&[Permits(2), Permits(2)]).shows(&[]);
        together(&[Exclusive, Exclusive]).shows(&[Overlap]);
        together(&[Shared, Exclusive]).shows(&[Overlap]);
        together(&[Shared, Permits(2)]).shows(&[Overlap]);
        together(&[Permits(3), Permits(2)]).shows(&[Overlap]);
        together(&[Permits(2), Permits(2), Permits(2)]).shows(&[Overlap]);
    }

    fn a_killed_holder_holds_for_as_long_as_its_guard_said() {
        let killed = Story::default().ask(0, Exclusive, 0).grant(0, 1, 10, 100);
        let killed = killed.step(0, 50, Step::Extended { until: at(150) });
        killed.clone().hold(1, Exclusive, 2, 149, 200).shows(&[Overlap]);
        killed.hold(1, Exclusive, 2, 150, 200).shows(&[]);
    }

    fn a_killed_holder_still_holds_when_its_worker_has_started_again() {
        let killed = Story::default().ask(0, Exclusive, 0).grant(0, 1, 10, 100).start(0, Uses::Old, 20);
        killed.clone().hold(1, Exclusive, 2, 99, 200).shows(&[Overlap]);
        killed.hold(1, Exclusive, 2, 100, 200).shows(&[]);
    }

    fn a_renewal_that_is_seen_late_shows_an_overlap() {
        let lapsed = Story::default().ask(0, Exclusive, 0).grant(0, 1, 10, 100).hold(1, Exclusive, 2, 120, 130);
        lapsed.step(0, 150, Step::Extended { until: at(250) }).shows(&[Overlap]);
    }

    fn only_a_worker_on_the_new_store_may_overtake_one_on_both() {
        let overtaken = |waiter, winner| {
            waiting_until(100).start(0, waiter, 0).start(1, winner, 0).hold(1, Exclusive, 2, 50, 60)
        };
        overtaken(Uses::Both, Uses::New).shows(&[]);
        overtaken(Uses::Both, Uses::Both).shows(&[Overtaken]);
        overtaken(Uses::New, Uses::Both).shows(&[Overtaken]);
    }

    fn what_has_ended_is_forgotten() {
        let mut checker = Checker::new(TERMS);
        for round in 1..1000 {
            let time = 100 * round;
            let placed = Step::Placed { name: NAME, token: None, until: at(time + 50) };
            let story = Story::default().ask(0, Shared, time).grant(0, round as i64, time + 1, time + 50);
            let story = story.ask(1, Shared, time + 2).step(1, time + 3, placed);
            let story = story.start(0, Uses::Old, time + 4).start(1, Uses::Old, time + 4);
            story.0.iter().for_each(|record| checker.note(record));
            assert!(checker.claims_in_memory() <= 2);
        }
        assert_eq!(checker.finish().counts.grants, 999);
    }

    fn a_paused_holder_that_releases_late_held_only_while_it_was_valid() {
        let paused = Story::default().ask(0, Exclusive, 0).grant(0, 1, 10, 100);
        let paused = paused.step(0, 500, lost()).step(0, 501, Step::Releasing);
        paused.hold(1, Exclusive, 2, 120, 200).shows(&[]);
    }

    fn a_minimum_hold_outlasts_the_release() {
        let (names, min_hold) = (vec![NAME], Duration::from_millis(200));
        let story = Story::default().step(0, 0, Step::Asked { names, mode: Exclusive, min_hold });
        let story = story.grant(0, 1, 5, 1000).step(0, 20, Step::Releasing);
        story.clone().hold(1, Exclusive, 2, 150, 300).shows(&[Overlap]);
        story.hold(1, Exclusive, 2, 200, 300).shows(&[]);
    }

    fn tokens_must_rise_between_conflicting_grants_only() {
        let pair = |first, second, token| {
            Story::default().hold(0, first, 5, 10, 20).hold(1, second, token, 30, 40)
        };
        pair(Exclusive, Exclusive, 5).shows(&[TokenOrder]);
        pair(Shared, Exclusive, 4).shows(&[TokenOrder]);
        pair(Shared, Shared, 4).shows(&[]);
    }

    fn a_grant_that_a_pause_hid_may_have_an_old_token() {
        let others = Story::default().hold(1, Exclusive, 2, 200, 300);
        others.clone().ask(0, Exclusive, 0).grant(0, 1, 500, 500).shows(&[]);
        others.ask(0, Exclusive, 400).grant(0, 1, 500, 500).shows(&[TokenOrder]);
    }

    fn a_reentry_must_keep_its_token() {
        let held = Story::default().hold(0, Exclusive, 1, 10, 50);
        held.clone().step(0, 20, Step::Reentered { token: 1 }).shows(&[]);
        held.step(0, 20, Step::Reentered { token: 2 }).shows(&[TokenOrder]);
    }

    fn only_an_accepted_write_can_lose_an_update() {
        let write = |value, accepted| Step::Wrote { name: NAME, value, accepted };
        let story = Story::default().ask(0, Exclusive, 0).step(0, 1, write(1, true));
        story.clone().step(0, 2, write(1, false)).step(0, 3, write(2, true)).shows(&[]);
        story.step(0, 2, write(1, true)).shows(&[LostUpdate]);
    }

    fn a_guard_may_be_lost_early_only_by_force() {
        let held = Story::default().ask(0, Exclusive, 0).grant(0, 1, 10, 100);
        held.clone().step(0, 50, lost()).shows(&[LostEarly]);
        let evicted = held.step(0, 20, Step::Evicting).step(0, 50, lost());
        evicted.hold(1, Exclusive, 2, 25, 30).shows(&[]);
    }

    fn an_evicted_hold_must_not_be_renewed() {
        let held = Story::default().ask(0, Exclusive, 0).grant(0, 1, 10, 100);
        let evicted = held.step(0, 20, Step::Evicting);
        let evicted = evicted.step(0, 25, Step::Evicted { at_most_until: at(125) });
        evicted.clone().step(0, 30, Step::Extended { until: at(120) }).shows(&[]);
        evicted.step(0, 60, Step::Extended { until: at(160) }).shows(&[Revived]);
    }

    fn a_waiter_keeps_its_turn_while_it_keeps_its_place() {
        let waiting = waiting_until(100);
        waiting.clone().hold(1, Exclusive, 2, 50, 60).shows(&[Overtaken]);
        waiting.clone().hold(1, Exclusive, 2, 100, 110).shows(&[]);
        waiting.clone().ask(1, Exclusive, 5).grant(1, 0, 50, 60).shows(&[]);
        let gone = waiting.step(0, 30, Step::Leaving { name: NAME });
        gone.hold(1, Exclusive, 2, 50, 60).shows(&[]);
    }

    fn a_name_that_nobody_else_asked_for_cannot_be_busy() {
        let busy = |name| {
            let asked = Step::Asked { names: vec![name], mode: Exclusive, min_hold: Duration::ZERO };
            Story::default().step(0, 0, asked).step(0, 5, Step::Busy)
        };
        busy(Name::Unused(AttemptId { worker: 0, number: 0 }, true)).shows(&[FalseConflict]);
        busy(NAME).shows(&[]);
    }

    fn every_lock_and_task_must_work_again_in_time() {
        let healed = Story::default().event(0, Event::Healed);
        let both = |second| healed.clone().hold(0, Shared, 1, 10, 20).hold(1, Shared, 2, second, 5000);
        both(900).shows(&[]);
        both(1100).shows(&[NoRecovery]);
        healed.hold(0, Shared, 1, 10, 20).shows(&[NoRecovery]);
    }

    fn a_crash_and_an_unexplained_error_are_failures() {
        let crashed = Event::Crashed { worker: 0, status: "a panic".into() };
        let story = Story::default().event(0, crashed).ask(1, Exclusive, 1);
        story.step(1, 2, Step::Failed { reason: "denied".into() }).shows(&[Failure, Failure]);
    }

    fn no_fault_excuses_an_overlap_or_a_low_token() {
        let story = Story::default().hold(0, Exclusive, 2, 10, 90).hold(1, Exclusive, 1, 50, 60);
        story.fault(Loss::Holds, 20, 70).shows(&[Overlap, TokenOrder]);
    }

    fn a_lost_place_is_excused_only_by_a_fault_that_could_lose_it() {
        let overtaken = || waiting_until(100).hold(1, Exclusive, 2, 50, 60);
        assert_eq!(overtaken().fault(Loss::Unreplicated, 20, 40).verdict().documented.total(), 1);
        overtaken().fault(Loss::Unreplicated, 20, 40).shows(&[]);
        overtaken().fault(Loss::Nothing, 20, 40).shows(&[Overtaken]);
        overtaken().fault(Loss::Unreplicated, 0, 4).shows(&[Overtaken]);
        overtaken().fault(Loss::Unreplicated, 51, 70).shows(&[Overtaken]);
    }
}

const NAME: Name = Name::Hot(0);

const TERMS: Terms = Terms {
    start: Moment(0),
    workers: 2,
    hot_names: 1,
    recovery_limit: Duration::from_secs(1),
};

fn at(millis: u64) -> Moment {
    Moment(millis * 1000)
}

fn lost() -> Step {
    Step::Lost {
        reason: "gone".into(),
    }
}

fn waiting_until(until: u64) -> Story {
    let placed = Step::Placed {
        name: NAME,
        token: Some(1),
        until: at(until),
    };
    Story::default().ask(0, Exclusive, 5).step(0, 10, placed)
}

/// A history of one lock, in which each worker makes one attempt.
#[derive(Clone, Default)]
struct Story(Vec<Record>);

impl Story {
    fn event(mut self, time: u64, event: Event) -> Self {
        self.0.push(Record {
            at: at(time),
            event,
        });
        self
    }

    fn step(self, worker: usize, time: u64, step: Step) -> Self {
        self.event(time, Event::Step(AttemptId { worker, number: 0 }, step))
    }

    fn ask(self, worker: usize, mode: Mode, time: u64) -> Self {
        let (names, min_hold) = (vec![NAME], Duration::ZERO);
        self.step(
            worker,
            time,
            Step::Asked {
                names,
                mode,
                min_hold,
            },
        )
    }

    fn grant(self, worker: usize, token: i64, time: u64, until: u64) -> Self {
        self.step(
            worker,
            time,
            Step::Granted {
                tokens: vec![token],
                until: at(until),
            },
        )
    }

    fn hold(self, worker: usize, mode: Mode, token: i64, from: u64, to: u64) -> Self {
        let granted = self
            .ask(worker, mode, from - 1)
            .grant(worker, token, from, 10_000);
        granted.step(worker, to, Step::Releasing)
    }

    fn start(self, worker: usize, uses: Uses, time: u64) -> Self {
        self.event(time, Event::Started { worker, uses })
    }

    fn fault(self, loss: Loss, from: u64, to: u64) -> Self {
        let fault = Fault::Server(ServerAction::Kill, ServerTarget::Leader);
        self.event(from, Event::Began(fault, loss))
            .event(to, Event::Ended(fault))
    }

    fn verdict(mut self) -> Verdict {
        self.0.sort_by_key(|record| record.at);
        let mut checker = Checker::new(TERMS);
        self.0.iter().for_each(|record| checker.note(record));
        checker.finish()
    }

    #[track_caller]
    fn shows(self, expected: &[Breach]) {
        let violations = self.verdict().violations.first;
        let found: Vec<_> = violations.iter().map(|finding| finding.breach).collect();
        assert_eq!(found, expected, "{violations:#?}");
    }
}

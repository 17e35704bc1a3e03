//! What one attempt asks for, and what it does with the lock.

use std::time::Duration;

use distlock::{Limits, Lock};
use fastrand::Rng;

use super::Orders;
use crate::Pace;
use crate::history::{Mode, Name};

/// Some leases are this many times the usual one. A store that loses a hold in a failover can be
/// caught only by a lease that outlasts the failover.
pub(crate) const LONG_LEASE_FACTOR: u32 = 4;

/// How many tasks of a worker at full speed each look after a cold name.
pub(super) const COLD_TASKS: usize = 96;

/// How many names keep the slow pace in a run at full speed, so that its rarer twists come often on
/// a slow machine too.
pub(super) const SLOW_NAMES: usize = 6;

pub(super) struct Plan {
    pub(super) names: Vec<Name>,
    pub(super) mode: Mode,
    pub(super) patience: Patience,
    pub(super) lease: Duration,
    pub(super) fixed: bool,
    pub(super) min_hold: Duration,
    pub(super) max_hold: Option<Duration>,
    pub(super) length: Duration,
    pub(super) twist: Option<Twist>,
    pub(super) drops_guard: bool,
    /// Whether it adds to the name's counter, if it holds alone.
    pub(super) writes: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Patience {
    Try,
    Wait(Duration),
    CancelAfter(Duration),
    Forever,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Twist {
    /// Takes the lock again, and releases one of the two guards.
    Reenter,
    /// Extends the lease by hand.
    Renew,
    /// Removes its own claim, as an operator would, and carries on.
    Evict,
    /// Tries a name that nobody has used, which differs from its own only in case.
    TryTwin,
}

impl Plan {
    /// A short exclusive hold of a name that must be free.
    pub(super) fn try_once(name: Name, lease: Duration) -> Self {
        Self {
            names: vec![name],
            mode: Mode::Exclusive,
            patience: Patience::Try,
            lease,
            fixed: false,
            min_hold: Duration::ZERO,
            max_hold: None,
            length: Duration::ZERO,
            twist: None,
            drops_guard: false,
            writes: false,
        }
    }

    /// The next attempt of the task that looks after `name`.
    pub(super) fn draw(
        rng: &mut Rng,
        orders: &Orders,
        name: Name,
        pace: Pace,
        limits: Limits,
    ) -> Self {
        // Even at full speed some holds must last, or no fault would meet a renewal or an expiry.
        match pace == Pace::Slow || rng.u32(..300) == 0 {
            true => Self::slow(rng, orders, name, limits),
            false => Self::quick(rng, orders, name),
        }
    }

    /// One attempt of a burst.
    pub(super) fn in_burst(rng: &mut Rng, orders: &Orders, name: Name) -> Self {
        Self {
            mode: draw_mode(rng),
            patience: match rng.u32(..4) {
                0 => Patience::Try,
                1 => Patience::CancelAfter(millis(rng, 0..100)),
                _ => Patience::Wait(orders.lease.mul_f64(rng.f64())),
            },
            drops_guard: rng.bool(),
            ..Self::try_once(name, orders.lease)
        }
    }

    fn quick(rng: &mut Rng, orders: &Orders, name: Name) -> Self {
        let mut plan = Self {
            mode: draw_mode(rng),
            patience: match rng.u32(..20) {
                0 => Patience::Try,
                1 => Patience::CancelAfter(millis(rng, 0..10)),
                2..4 => Patience::Wait(millis(rng, 0..50)),
                _ => Patience::Forever,
            },
            drops_guard: rng.u32(..8) == 0,
            ..Self::try_once(name, orders.lease)
        };
        match rng.u32(..100) {
            ..2 => plan.writes = true,
            2..6 => plan.length = Duration::from_millis(1),
            6..8 => plan.twist = Some(Twist::Reenter),
            8..12 => (plan.fixed, plan.twist) = (true, rng.bool().then_some(Twist::Renew)),
            // Another task's name, alone or with its own. That task may be stopped, so not for long.
            12..16 => {
                plan.names.push(other_than(name, rng, orders));
                plan.names.drain(..rng.usize(..2));
                plan.patience = Patience::Wait(millis(rng, 0..20));
            }
            _ => {}
        }
        plan
    }

    fn slow(rng: &mut Rng, orders: &Orders, name: Name, limits: Limits) -> Self {
        let lease = orders.lease;
        let mut plan = Self {
            mode: draw_mode(rng),
            writes: true,
            patience: match rng.u32(..10) {
                0 => Patience::Try,
                1 => Patience::CancelAfter(millis(rng, 0..100)),
                2..6 => Patience::Wait(lease.mul_f64(2.0 * rng.f64())),
                _ => Patience::Forever,
            },
            length: millis(rng, 10..100),
            drops_guard: rng.u32(..4) == 0,
            ..Self::try_once(name, lease)
        };
        // The rare long holds take about half of the time, so faults find both kinds under way.
        match rng.u32(..1000) {
            ..8 => plan.length = lease.mul_f64(0.5 + rng.f64()),
            8..13 => {
                plan.lease = lease * LONG_LEASE_FACTOR;
                plan.length = plan.lease.mul_f64(0.5 + rng.f64() / 2.0);
            }
            // Outstays its lease or its maximum hold, and then writes.
            13..23 => (plan.fixed, plan.lease, plan.length) = (true, lease / 8, lease / 4),
            23..33 => (plan.max_hold, plan.length) = (Some(lease / 16), lease / 8),
            33..48 => (plan.twist, plan.length) = (Some(Twist::Evict), lease / 2),
            48..68 if limits.min_hold => plan.min_hold = millis(rng, 100..300),
            68..88 => plan.twist = Some(Twist::TryTwin),
            88..200 => plan.twist = Some(Twist::Reenter),
            200..300 => (plan.fixed, plan.twist) = (true, rng.bool().then_some(Twist::Renew)),
            300..380 => {
                plan.names.push(other_than(name, rng, orders));
                // It holds one name while it waits for the other, which idles the first.
                plan.patience = Patience::Wait(lease / 4);
            }
            _ => {}
        }
        plan
    }

    pub(super) fn apply(&self, mut lock: Lock) -> Lock {
        lock = match self.mode {
            Mode::Exclusive => lock,
            Mode::Shared => lock.shared(),
            Mode::Permits(permits) => lock.permits(permits),
        };
        lock = if self.fixed {
            lock.lease(self.lease)
        } else {
            lock.ttl(self.lease)
        };
        if !self.min_hold.is_zero() {
            lock = lock.at_least(self.min_hold);
        }
        if let Some(max_hold) = self.max_hold {
            lock = lock.at_most(max_hold);
        }
        lock
    }
}

fn millis(rng: &mut Rng, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(rng.u64(range))
}

fn draw_mode(rng: &mut Rng) -> Mode {
    match rng.u32(..20) {
        ..12 => Mode::Exclusive,
        12..16 => Mode::Shared,
        16..19 => Mode::Permits(2),
        _ => Mode::Permits(3),
    }
}

/// Another name of the same kind that some task looks after.
fn other_than(name: Name, rng: &mut Rng, orders: &Orders) -> Name {
    let mut other = |own: usize, count: usize| (own + rng.usize(1..count)) % count;
    match name {
        Name::Hot(own) => Name::Hot(other(own, orders.hot_names)),
        Name::Cold(own) => Name::Cold(other(own, orders.workers * COLD_TASKS)),
        Name::Slow(own) => Name::Slow(other(own, SLOW_NAMES)),
        Name::Unused(..) => unreachable!("no task looks after an unused name"),
    }
}

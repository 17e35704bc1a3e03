//! What is run, and the loops that drive a Rust lock through it.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use futures_util::future::try_join_all;
use serde::Deserialize;

use crate::cpu::{self, CpuTime};
use crate::exclusion::Room;
use crate::locks::{Library, Mutex};

/// A group of workloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Part {
    /// Beside the baselines: solo, spread, contend, hand-off and late-hand-off
    Speed,
    /// The move workload
    Move,
    /// The hold workload
    Memory,
    /// queue, idle, list and table-size
    Scale,
    /// hot-lock, outage, too-many, exit and commands
    Overload,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Workload {
    /// One task, one name
    Solo,
    /// 64 tasks on one client, a name each
    Spread,
    /// 16 clients, one name, no hold time
    Contend,
    /// From starting a release to the waiter holding, after a hold of 20 to 50 ms
    HandOff,
    /// The same after a hold of about 300 ms, on loopback only
    LateHandOff,
    /// Solo on two stores at once, beside solo on each
    Move,
    /// The cost of a hand-off with 1,000 queued against 100
    Queue,
    /// Many locks held through three leases, and the memory that each takes
    Hold,
    /// The round trips that 1,000 idle waiters make
    Idle,
    /// Listing 100,000 locks
    List,
    /// 50 and then 5,000 tasks want one name, give up soon, and try again
    HotLock,
    /// 1,000 acquires a second through an outage of 20 s
    Outage,
    /// 20,000 holds with a lease of 3 s
    TooMany,
    /// A `main` that returns with 20,000 guards
    Exit,
    /// 20 and then 200 `distlock run` commands queue on one name
    Commands,
    /// The size of PostgreSQL's tables through a million cycles or more, each on a new name
    TableSize,
}

impl Workload {
    pub(crate) fn part(self) -> Part {
        use Workload::*;
        match self {
            Solo | Spread | Contend | HandOff | LateHandOff => Part::Speed,
            Move => Part::Move,
            Hold => Part::Memory,
            Queue | Idle | List | TableSize => Part::Scale,
            HotLock | Outage | TooMany | Exit | Commands => Part::Overload,
        }
    }

    /// What every lock runs for this workload, unless only distlock is measured.
    pub(crate) fn plan(self) -> Option<Plan> {
        let cycles = |clients, tasks, names| Plan::Cycles {
            clients,
            tasks,
            names,
        };
        match self {
            Self::Solo => Some(cycles(1, 1, 1)),
            Self::Spread => Some(cycles(1, 64, 64)),
            Self::Contend => Some(cycles(16, 1, 1)),
            Self::HandOff => Some(Plan::HandOffs { hold_ms: 20..50 }),
            // The range spans a polling interval, or a polling lock would always be in one phase.
            Self::LateHandOff => Some(Plan::HandOffs { hold_ms: 250..350 }),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Plan {
    /// Each client's tasks acquire and release as fast as they can, taking the names in turn.
    Cycles {
        clients: usize,
        tasks: usize,
        names: usize,
    },
    /// Two clients pass one lock back and forth.
    HandOffs { hold_ms: Range<u64> },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    /// Cycles run for this long before they count.
    pub(crate) lead_in: Duration,
    pub(crate) length: Duration,
}

/// What one run saw.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Run {
    /// By task.
    pub(crate) cycles: Vec<u64>,
    pub(crate) longest_wait_ms: f64,
    pub(crate) hand_offs_ms: Vec<f64>,
    /// How often a lock was granted while another task held it.
    pub(crate) overlaps: u64,
    pub(crate) cpu: CpuTime,
}

/// A run of hand-offs goes on until it has this many, however short it was meant to be.
pub(crate) const LEAST_HAND_OFFS: usize = 5;

/// `server` is the process whose CPU time is measured beside this one's.
pub(crate) async fn drive(
    library: &impl Library,
    plan: &Plan,
    timing: Timing,
    server: Option<u32>,
) -> Result<Run> {
    // New names for every run, so that none meets what another left behind.
    let prefix = format!("{:08x}", fastrand::u32(..));
    match plan {
        &Plan::Cycles {
            clients,
            tasks,
            names,
        } => {
            let rooms: Vec<Arc<Room>> = (0..names).map(|_| Arc::default()).collect();
            let task_names: Vec<_> = (0..tasks)
                .map(|task| format!("{prefix}-{}", task % names))
                .collect();
            let mut mutexes = Vec::new();
            for _ in 0..clients {
                let client = library.connect(&task_names).await?;
                mutexes.extend(client.into_iter().zip(rooms.iter().cloned().cycle()));
            }
            let (run, cpu) = tokio::join!(
                cycles(mutexes, clients * tasks > names, timing),
                cpu::during(timing, server),
            );
            let (mut run, _mutexes) = run?;
            run.cpu = cpu;
            run.overlaps = rooms.iter().map(|room| room.overlaps()).sum();
            Ok(run)
        }
        Plan::HandOffs { hold_ms } => {
            let name = [prefix];
            let first = library.connect(&name).await?.remove(0);
            let second = library.connect(&name).await?.remove(0);
            tokio::spawn(hand_offs(first, second, hold_ms.clone(), timing.length)).await?
        }
    }
}

/// Gives the mutexes back, so that no client closes while others or its server are being timed.
async fn cycles(
    mutexes: Vec<(Box<dyn Mutex>, Arc<Room>)>,
    contended: bool,
    timing: Timing,
) -> Result<(Run, Vec<Box<dyn Mutex>>)> {
    let start = Instant::now() + timing.lead_in;
    let end = start + timing.length;
    let tasks = mutexes.into_iter().map(|(mut mutex, room)| {
        tokio::spawn(async move {
            let (mut cycles, mut longest_wait) = (0, Duration::ZERO);
            let mut asked = Instant::now();
            while asked < end {
                mutex.lock().await?;
                let granted = Instant::now();
                room.enter();
                if contended {
                    // Gives a second holder the chance to be seen.
                    tokio::task::yield_now().await;
                }
                room.leave();
                mutex.unlock().await?;
                longest_wait = longest_wait.max(granted.duration_since(asked.max(start)));
                asked = Instant::now();
                cycles += u64::from((start..end).contains(&asked));
            }
            anyhow::Ok((cycles, longest_wait, mutex))
        })
    });
    let (mut run, mut mutexes) = (Run::default(), Vec::new());
    for task in try_join_all(tasks).await? {
        let (cycles, longest_wait, mutex) = task?;
        mutexes.push(mutex);
        run.cycles.push(cycles);
        run.longest_wait_ms = run.longest_wait_ms.max(millis(longest_wait));
    }
    Ok((run, mutexes))
}

async fn hand_offs(
    mut holder: Box<dyn Mutex>,
    mut waiter: Box<dyn Mutex>,
    hold_ms: Range<u64>,
    length: Duration,
) -> Result<Run> {
    let room = Arc::new(Room::default());
    let mut times = Vec::new();
    holder.lock().await?;
    room.enter();
    let end = Instant::now() + length;
    // The first wait of each client opens connections, so those two are left out.
    const UNCOUNTED: usize = 2;
    while Instant::now() < end || times.len() < UNCOUNTED + LEAST_HAND_OFFS {
        let waiting = tokio::spawn({
            let room = room.clone();
            async move {
                waiter.lock().await?;
                let granted = Instant::now();
                room.enter();
                anyhow::Ok((waiter, granted))
            }
        });
        let counted = times.len() >= UNCOUNTED;
        let hold = if counted {
            fastrand::u64(hold_ms.clone())
        } else {
            20
        };
        tokio::time::sleep(Duration::from_millis(hold)).await;
        room.leave();
        let releasing = Instant::now();
        holder.unlock().await?;
        let (next, granted) = waiting.await??;
        times.push(millis(granted.duration_since(releasing)));
        waiter = std::mem::replace(&mut holder, next);
    }
    holder.unlock().await?;
    Ok(Run {
        hand_offs_ms: times.split_off(UNCOUNTED),
        overlaps: room.overlaps(),
        ..Run::default()
    })
}

pub(crate) fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

#[cfg(test)]
mod tests {
    use async_trait::async_trait;

    use super::*;
    use crate::locks::ours::Distlock;

    struct OpenDoor;

    #[async_trait]
    impl Library for OpenDoor {
        const NAME: &str = "open door";

        async fn connect(&self, names: &[String]) -> Result<Vec<Box<dyn Mutex>>> {
            Ok(names.iter().map(|_| Box::new(OpenDoor) as _).collect())
        }
    }

    #[async_trait]
    impl Mutex for OpenDoor {
        async fn lock(&mut self) -> Result<()> {
            Ok(())
        }

        async fn unlock(&mut self) -> Result<()> {
            Ok(())
        }
    }

    async fn run(library: &impl Library, workload: Workload) -> Run {
        let timing = Timing {
            lead_in: Duration::ZERO,
            length: Duration::from_millis(500),
        };
        let plan = workload.plan().unwrap();
        drive(library, &plan, timing, None).await.unwrap()
    }

    #[tokio::test]
    async fn a_lock_that_lets_everyone_in_is_caught() {
        for workload in [Workload::Contend, Workload::HandOff] {
            assert!(run(&OpenDoor, workload).await.overlaps > 0, "{workload:?}");
        }
    }

    #[tokio::test]
    async fn a_sound_lock_shows_no_overlap() {
        let memory = Distlock::new("memory://benchmark".into());
        let contend = run(&memory, Workload::Contend).await;
        assert_eq!((contend.overlaps, contend.cycles.len()), (0, 16));
        assert!(contend.cycles.iter().sum::<u64>() > 0);
        let hand_off = run(&memory, Workload::HandOff).await;
        assert_eq!(hand_off.overlaps, 0);
        assert!(hand_off.hand_offs_ms.len() >= LEAST_HAND_OFFS);
    }
}

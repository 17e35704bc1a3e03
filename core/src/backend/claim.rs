//! One owner's bid for one lock.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use uuid::Uuid;

use crate::{Error, Mode, Name};

/// A claim's id, which is never reused. It prints as `<uuid>:<number>`, in at most 57 bytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClaimId {
    process: Uuid,
    number: u64,
}

impl ClaimId {
    /// Numbers count from one, so their two highest bits are free.
    const TAG_SHIFT: u32 = u64::BITS - 2;

    /// A number from 0 to 3 that the id carries into any store. The client's ids have 0.
    pub fn tag(self) -> u8 {
        (self.number >> Self::TAG_SHIFT) as u8
    }

    /// The same id with another [`tag`](Self::tag), for a store that keeps one claim as several.
    ///
    /// # Panics
    ///
    /// If `tag` is above 3.
    #[must_use]
    pub fn with_tag(mut self, tag: u8) -> Self {
        assert!(tag <= 3, "a claim id's tag is at most 3");
        self.number ^= u64::from(self.tag() ^ tag) << Self::TAG_SHIFT;
        self
    }

    fn next() -> Self {
        static PROCESS: LazyLock<Uuid> = LazyLock::new(Uuid::new_v4);
        static NUMBER: AtomicU64 = AtomicU64::new(1);
        // The pid keeps apart the children of a process that forks after it has locked.
        let process = Uuid::from_u128(PROCESS.as_u128() ^ u128::from(std::process::id()));
        Self {
            process,
            number: NUMBER.fetch_add(1, Ordering::Relaxed),
        }
    }
}

impl fmt::Display for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.process, self.number)
    }
}

impl fmt::Debug for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for ClaimId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.split_once(':')
            .and_then(|(process, number)| {
                Some(Self {
                    process: process.parse().ok()?,
                    number: number.parse().ok()?,
                })
            })
            .ok_or_else(|| Error::invalid(format!("{text:?} is not a claim id")))
    }
}

/// One owner's bid for one lock. Clones are cheap, and are the same claim.
#[derive(Clone, Debug)]
pub struct Claim(Arc<Fields>);

#[derive(Clone, Debug)]
struct Fields {
    id: ClaimId,
    name: Name,
    mode: Mode,
    label: Arc<str>,
    /// In nanoseconds, which take half the memory of a `Duration`.
    lease: u64,
    min_hold: u64,
    created_at: SystemTime,
    fixed: bool,
    asked_fixed: bool,
    queues: bool,
    from_ticket: bool,
}

impl Claim {
    /// The longest label, in bytes. Labels hold no control characters.
    pub const MAX_LABEL_BYTES: usize = 256;

    /// The most that waiters can cost those behind them by dying.
    pub(crate) const MAX_WAITING_LEASE: Duration = Duration::from_secs(30);

    /// A claim with a new id, which queues and is not fixed. The client makes these; a backend needs
    /// to only in its tests.
    pub fn new(name: Name, mode: Mode, lease: Duration, label: Arc<str>) -> Self {
        let id = ClaimId::next();
        Self(Arc::new(Fields {
            id,
            name,
            mode,
            label,
            lease: nanos(lease),
            min_hold: 0,
            created_at: SystemTime::now(),
            fixed: false,
            asked_fixed: false,
            queues: true,
            from_ticket: false,
        }))
    }

    /// Sets [`name`](Self::name), for a store that wraps another and renames its locks.
    #[must_use]
    pub fn with_name(mut self, name: Name) -> Self {
        Arc::make_mut(&mut self.0).name = name;
        self
    }

    /// Sets [`id`](Self::id), for a store that keeps one claim as several: see [`ClaimId::with_tag`].
    #[must_use]
    pub fn with_id(mut self, id: ClaimId) -> Self {
        Arc::make_mut(&mut self.0).id = id;
        self
    }

    /// Sets [`lease`](Self::lease). The client does so for a renewal that needs less time, or more,
    /// than the claim was made with.
    #[must_use]
    pub fn with_lease(mut self, lease: Duration) -> Self {
        // Most renewals change nothing, and need no copy.
        if lease != self.lease() {
            Arc::make_mut(&mut self.0).lease = nanos(lease);
        }
        self
    }

    /// Sets [`queues`](Self::queues).
    #[must_use]
    pub fn with_queueing(mut self, queues: bool) -> Self {
        Arc::make_mut(&mut self.0).queues = queues;
        self
    }

    /// Sets [`is_fixed`](Self::is_fixed).
    #[must_use]
    pub fn with_fixed_lease(mut self, fixed: bool) -> Self {
        Arc::make_mut(&mut self.0).fixed = fixed;
        self
    }

    pub(crate) fn with_asked_fixed(mut self, asked_fixed: bool) -> Self {
        Arc::make_mut(&mut self.0).asked_fixed = asked_fixed;
        self
    }

    /// Sets [`min_hold`](Self::min_hold).
    #[must_use]
    pub fn with_min_hold(mut self, min_hold: Duration) -> Self {
        Arc::make_mut(&mut self.0).min_hold = nanos(min_hold);
        self
    }

    /// Makes this stand for the stored claim with that id, as a ticket does: see
    /// [`is_from_ticket`](Self::is_from_ticket).
    #[must_use]
    pub fn for_ticket(mut self, id: ClaimId) -> Self {
        let fields = Arc::make_mut(&mut self.0);
        (fields.id, fields.fixed, fields.from_ticket) = (id, true, true);
        self
    }

    /// The claim's id.
    pub fn id(&self) -> ClaimId {
        self.0.id
    }

    /// The lock it is for.
    pub fn name(&self) -> &Name {
        &self.0.name
    }

    /// Whom it can hold with.
    pub fn mode(&self) -> Mode {
        self.0.mode
    }

    /// Who made it, for people to read.
    pub fn label(&self) -> &str {
        &self.0.label
    }

    /// When it was made, by the client's wall clock. For stores without a clock to show its age;
    /// it must decide nothing.
    pub fn created_at(&self) -> SystemTime {
        self.0.created_at
    }

    /// Whether it waits for its turn when the lock is busy.
    pub fn queues(&self) -> bool {
        self.0.queues
    }

    /// Whether it is meant to run out at the end of its lease, with no watchdog.
    ///
    /// If a store gives such a claim less than its lease, the client renews it until the lease is
    /// over, and then releases it.
    pub fn is_fixed(&self) -> bool {
        self.0.fixed
    }

    /// Whether the user gave a fixed lease, even if a shorter maximum hold has taken its place.
    pub(crate) fn was_asked_fixed(&self) -> bool {
        self.0.asked_fixed
    }

    /// Whether it stands for a [`Ticket`](crate::Ticket)'s claim, which any process may renew or
    /// release next. So its requests must rest on nothing that this process knows.
    ///
    /// Such a claim is never acquired, and its `created_at` and `min_hold` are not the stored claim's.
    pub fn is_from_ticket(&self) -> bool {
        self.0.from_ticket
    }

    /// How long the lock stays taken after the grant, whatever becomes of the holder.
    pub fn min_hold(&self) -> Duration {
        Duration::from_nanos(self.0.min_hold)
    }

    /// How long it lives after a renewal, in whole milliseconds.
    pub fn lease(&self) -> Duration {
        Duration::from_nanos(self.0.lease)
    }

    /// How long it lives after an `acquire` that finds it holding.
    pub fn granted_lease(&self) -> Duration {
        self.lease().max(self.min_hold())
    }

    /// How long it lives after an `acquire` that finds it waiting.
    pub fn waiting_lease(&self) -> Duration {
        self.lease().min(Self::MAX_WAITING_LEASE)
    }
}

/// The most is over 500 years, and far above any lease.
fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

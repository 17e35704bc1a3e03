//! Modes, and the one rule that says which claims hold.

use std::fmt;

/// Whom a claim can hold the lock with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Nobody.
    Exclusive,
    /// Any number of other shared claims.
    Shared,
    /// Other permits of the same number, up to that many in all.
    Permits(u32),
}

impl Mode {
    /// The mode as stores keep it: 0 for exclusive, -1 for shared, N for one of N permits.
    pub fn code(self) -> i64 {
        match self {
            Self::Exclusive => 0,
            Self::Shared => -1,
            Self::Permits(permits) => permits.into(),
        }
    }

    /// The reverse of [`code`](Self::code). An unknown code reads as exclusive, which is safe.
    pub fn from_code(code: i64) -> Self {
        match (code, u32::try_from(code)) {
            (-1, _) => Self::Shared,
            (1.., Ok(permits)) => Self::Permits(permits),
            _ => Self::Exclusive,
        }
    }

    /// How many claims of this mode can hold together.
    pub fn capacity(self) -> usize {
        match self {
            Self::Exclusive => 1,
            Self::Shared => usize::MAX,
            Self::Permits(permits) => permits as usize,
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exclusive => f.write_str("exclusive"),
            Self::Shared => f.write_str("shared"),
            Self::Permits(permits) => write!(f, "one of {permits} permits"),
        }
    }
}

/// The grant rule: of a lock's live claims in arrival order, how many hold it.
///
/// The holders are always the first ones: a run of one mode, up to that mode's capacity.
///
/// ```
/// use distlock_core::{Mode::*, backend::holders};
///
/// assert_eq!(holders([Exclusive, Exclusive]), 1);
/// assert_eq!(holders([Shared, Shared, Exclusive, Shared]), 2);
/// assert_eq!(holders([Permits(2), Permits(2), Permits(2)]), 2);
/// assert_eq!(holders([Permits(3), Permits(2)]), 1);
/// ```
pub fn holders(queue: impl IntoIterator<Item = Mode>) -> usize {
    let mut queue = queue.into_iter().peekable();
    let Some(&first) = queue.peek() else { return 0 };
    queue
        .take(first.capacity())
        .take_while(|&mode| mode == first)
        .count()
}

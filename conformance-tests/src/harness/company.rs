//! Which cases may share the machine. All set-ups run on its cores, so this holds across them.

use parking_lot::RwLock;

use crate::case::Need;

static MACHINE: RwLock<()> = RwLock::new(());

/// What may run beside a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Company {
    Any,
    None,
}

impl Company {
    pub(super) fn for_needs(needs: &[Need]) -> Self {
        if needs.contains(&Need::Alone) {
            Self::None
        } else {
            Self::Any
        }
    }

    /// Blocks until the case may run, which it then may until the result is dropped.
    pub(super) fn turn(self) -> impl Sized {
        match self {
            Self::Any => (Some(MACHINE.read()), None),
            Self::None => (None, Some(MACHINE.write())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_case_that_needs_the_machine_shares_it_with_nobody() {
        let ordinary = Company::for_needs(&[Need::Scratch]).turn();
        assert!(MACHINE.try_read().is_some() && MACHINE.try_write().is_none());
        drop(ordinary);
        let _alone = Company::for_needs(&[Need::Scratch, Need::Alone]).turn();
        assert!(MACHINE.try_read().is_none());
    }
}

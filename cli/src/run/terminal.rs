//! Lends the terminal to the job's process group, as a shell does.

use std::fs::File;
use std::io::{self, IsTerminal};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};

/// The controlling terminal.
pub(super) struct Terminal(File);

impl Terminal {
    pub(super) fn open() -> Option<Self> {
        File::open("/dev/tty").ok().map(Self)
    }

    pub(super) fn belongs_to(&self, group: Pid) -> bool {
        tcgetpgrp(&self.0) == Ok(group)
    }

    pub(super) fn is_ours(&self) -> bool {
        self.belongs_to(getpgrp())
    }

    /// In a pipeline, or after `&` in a script, others in our group may need the terminal. The job
    /// then gets it only when it is suspended for trying to use it.
    pub(super) fn is_ours_alone(&self) -> bool {
        self.is_ours() && io::stdin().is_terminal() && io::stdout().is_terminal()
    }

    /// Makes system calls only, so it is safe between `fork` and `exec`.
    pub(super) fn give_to(&self, group: Pid) {
        // Otherwise a process in the background would be stopped for trying.
        let Ok(mask) = SigSet::from(Signal::SIGTTOU).thread_swap_mask(SigmaskHow::SIG_BLOCK) else {
            return;
        };
        _ = tcsetpgrp(&self.0, group);
        _ = mask.thread_set_mask();
    }

    /// Whether the group had it.
    pub(super) fn take_from(&self, group: Pid) -> bool {
        let had_it = self.belongs_to(group);
        if had_it {
            self.give_to(getpgrp());
        }
        had_it
    }
}

//! Catching signals.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use nix::libc;
use nix::sys::signal::Signal::{
    self, SIGABRT, SIGALRM, SIGHUP, SIGINT, SIGIO, SIGPROF, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2,
    SIGVTALRM, SIGXCPU, SIGXFSZ,
};
use tokio::signal::unix;

/// The signals that would end this process, other than those that report a fault in it.
pub(crate) const ENDING: &[Signal] = &[
    SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF,
    SIGIO, SIGXCPU, SIGXFSZ,
];

/// Signals are numbers here, since the real-time ones have no names.
pub(crate) struct Signals(Vec<(i32, unix::Signal)>);

impl Signals {
    pub(crate) fn catch(signals: &[Signal]) -> io::Result<Self> {
        let mut caught = Self(Vec::new());
        caught.catch_too(signals)?;
        Ok(caught)
    }

    /// [`ENDING`], and those that only Linux has. Some container images stop on one of them.
    pub(crate) fn catch_all_ending() -> io::Result<Self> {
        let mut caught = Self::catch(ENDING)?;
        #[cfg(target_os = "linux")]
        caught.add((libc::SIGRTMIN()..=libc::SIGRTMAX()).chain([libc::SIGPWR]))?;
        Ok(caught)
    }

    pub(crate) fn catch_too(&mut self, signals: &[Signal]) -> io::Result<()> {
        self.add(signals.iter().map(|&signal| signal as i32))
    }

    /// A signal that is ignored, as under `nohup`, stays so, here and in the job.
    fn add(&mut self, signals: impl Iterator<Item = i32>) -> io::Result<()> {
        for signal in signals.filter(|&signal| !is_ignored(signal)) {
            self.0.push((signal, unix::signal(signal.into())?));
        }
        Ok(())
    }

    pub(crate) async fn next(&mut self) -> i32 {
        poll_fn(|cx| {
            let mut streams = self.0.iter_mut();
            let arrived = streams
                .find_map(|(signal, stream)| stream.poll_recv(cx).is_ready().then_some(*signal));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

#[allow(unsafe_code)]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Calls `send` while `signal` has its default effect on this process.
#[allow(unsafe_code)]
pub(crate) fn uncaught(signal: Signal, send: impl FnOnce()) {
    use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, sigaction};

    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: this installs the default action, and then the very one that was there before.
    let before = unsafe { sigaction(signal, &default) };
    send();
    if let Ok(before) = before {
        _ = unsafe { sigaction(signal, &before) };
    }
}
